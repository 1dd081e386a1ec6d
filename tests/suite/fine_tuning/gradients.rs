use std::cell::RefCell;
use std::rc::Rc;

use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use nilas_core::{ClipAlgorithm, Context, GradientNormMonitor, Optimization, Optimizer, Seed};
use nilas_precision::PrecisionMode;
use nilas_tests::{Place, Result, Suite, assert_fails};

use crate::support::{all_weights, assert_close, device, quiet, values};
use crate::toy::{Toy, loader, script};

const STEP_HOOK: &str = "on_before_optimizer_step";

/// At a rate of 1, a step is the gradient.
fn descent() -> Optimization {
    Optimization::new(Optimizer::burn(SgdConfig::new().build(), 1.0))
}

fn step_between(before: &[f32], task: &Toy) -> Vec<f32> {
    before.iter().zip(all_weights(task)).map(|(before, after)| before - after).collect()
}

fn norm(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}

fn a_hook_reads_and_edits_what_the_update_applies(place: Place) -> Result<()> {
    let seen = Rc::new(RefCell::new(Vec::new()));
    let kept = Rc::clone(&seen);
    let edit = script(move |hook, context: &mut Context, _: &mut Toy| {
        if hook == STEP_HOOK {
            let all = context.gradients().expect("gradients");
            *kept.borrow_mut() =
                all.into_iter().flat_map(|(_, gradient)| values(gradient)).collect();
            let halve_out = |path: &str, gradient: nilas_core::AnyTensor| {
                Ok(gradient.map_flat(|values| values * if path == "out" { 0.5 } else { 1.0 }))
            };
            context.edit_gradients(halve_out).expect("an edit");
        }
    });
    let builder = quiet(place, 2).precision(PrecisionMode::F16Mixed).accumulate_grad_batches(2);
    let builder = builder.loss_scaler(nilas_precision::LossScaler::default().init_scale(256.0));
    let monitor = GradientNormMonitor::new().every_n_steps(1);
    let mut trainer = builder.callback(monitor).callback(edit).max_steps(1).build()?;
    let mut task = Toy::new(trainer.device()).optimized_by(descent);
    let before = all_weights(&task);
    let metrics = trainer.fit(&mut task, &mut loader(14, 4), ())?.metrics;

    let mut expected: Vec<f32> = seen.take();
    let logged = ["grad_2.0_norm_total", "grad_2.0_norm/out"].map(|name| metrics[name] as f32);
    assert_close("the norms", &logged, &[norm(&expected), norm(&expected[32..])], 1e-5);
    // The same four batches at once, without a scale.
    let mut plain = Toy::new(trainer.device());
    let (inputs, targets, _) =
        loader(14, 14).iter(0, trainer.device())?.next().expect("a batch")?;
    let all = plain.loss(inputs, targets).backward();
    let by_hand = [&mut plain.hidden, &mut plain.out]
        .map(|param| values(param.grad(&all).expect("a gradient")));
    // The data has noise of 1% that depends on the loader's seed.
    assert_close("the gradients", &expected, &by_hand.concat(), 3e-2);
    expected[32..].iter_mut().for_each(|value| *value *= 0.5);
    assert_close("the step", &step_between(&before, &task), &expected, 1e-5);
    Ok(())
}

fn a_clamp_doesnt_hide_an_overflow() -> Result<()> {
    let zero = script(|hook, context: &mut Context, _: &mut Toy| {
        if hook == STEP_HOOK {
            context
                .edit_gradients(|_, gradient| Ok(gradient.map_flat(|values| values.zeros_like())))
                .expect("an edit");
        }
    });
    let mut trainer = quiet(Place::Cpu, 1)
        .precision(PrecisionMode::F16Mixed)
        .callback(zero)
        .max_steps(1)
        .build()?;
    let mut task = Toy { gain: 1e4, ..Toy::new(trainer.device()) };
    assert_eq!(trainer.fit(&mut task, &mut loader(8, 4), ())?.progress.skipped_updates, 1);
    Ok(())
}

fn a_wrong_place_or_shape_is_an_error() -> Result<()> {
    let checks = Rc::new(RefCell::new(0));
    let count = Rc::clone(&checks);
    let misuse = script(move |hook, context: &mut Context, _: &mut Toy| {
        if hook == "on_step_end" {
            assert_fails(context.gradients(), &[STEP_HOOK, "on_step_end"]);
        } else if hook == STEP_HOOK {
            let outcome = context.edit_gradients(|_, gradient| Ok(gradient.flatten().into()));
            assert_fails(outcome, &["the gradient of hidden"]);
        } else {
            return;
        }
        *count.borrow_mut() += 1;
    });
    let mut trainer = quiet(Place::Cpu, 1).callback(misuse).max_steps(1).build()?;
    trainer.fit(&mut Toy::new(trainer.device()), &mut loader(8, 4), ())?;
    assert_eq!(checks.take(), 2);
    Ok(())
}

fn an_optimizers_own_clip_wins() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 1).gradient_clip_val(0.001).max_steps(1).build()?;
    let mut task =
        Toy::new(trainer.device()).optimized_by(|| descent().clip(ClipAlgorithm::Norm, 0.05));
    let before = all_weights(&task);
    trainer.fit(&mut task, &mut loader(8, 4), ())?;
    assert_close("the step's norm", &[norm(&step_between(&before, &task))], &[0.05], 1e-4);
    Ok(())
}

/// The recipe of `docs/fine-tuning.md`.
fn an_adaptive_weight_leaves_the_main_graph_whole() -> Result<()> {
    let device = device(Place::Cpu)?;
    let [body, last] = [(); 2].map(|()| LinearConfig::new(4, 4).init(&device));
    let x: Tensor<2> = Seed(1).rng().normal_tensor([3, 4], &device);
    let losses: [fn(Tensor<2>) -> Tensor<1>; 2] = [|y| y.square().mean(), |y| y.sin().mean()];
    let norm_at = |layer: &Linear, loss: Tensor<1>| {
        norm(&values(layer.weight.grad(&loss.backward()).expect("a gradient")))
    };
    let by_hand = losses.map(|loss| norm_at(&last, loss(last.forward(body.forward(x.clone())))));
    let expected = norm_at(&body, losses[0](last.forward(body.forward(x.clone()))));

    let features = body.forward(x);
    let probes = losses.map(|loss| norm_at(&last, loss(last.forward(features.clone().detach()))));
    assert_eq!(probes, by_hand);
    assert_eq!(norm_at(&body, losses[0](last.forward(features))), expected);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_hook_reads_and_edits_what_the_update_applies);
    suite.test(a_clamp_doesnt_hide_an_overflow);
    suite.test(a_wrong_place_or_shape_is_an_error);
    suite.test(an_optimizers_own_clip_wins);
    suite.test(an_adaptive_weight_leaves_the_main_graph_whole);
}
