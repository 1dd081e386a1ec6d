//! Nilas's optimizers against PyTorch's, on each device and under each way to train, and one's own.

use burn::optim::{AdamConfig, SgdConfig};
use burn::tensor::{Device, Tensor};
use nilas_core::{
    Adam, AdamW, AdjustLrFn, ClipAlgorithm, Compile, Cosine, Lion, Muon, OneCycle, Optimization,
    Optimizer, Resume, Sgd, UpdateContext, UpdateRule, Weights, compile,
};
use nilas_kernels::plain;
use nilas_precision::{LossScaler, PrecisionMode};
use nilas_tests::{Need, Place, Result, Suite, assert_fails, python};
use serde_json::json;

use super::bowl::{Bowl, OVERFLOWING, assert_moved_alike, batches, counting, directions, train};
use crate::support::{quiet, values};
use crate::toy::watch;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], each_optimizer_matches_pytorch);
    suite.test_with(&[Need::Gpu], each_optimizer_on_a_gpu_matches_the_cpu);
    suite.also_sanitized(|suite| {
        suite.on_each_device(many_parameters_are_updated_as_they_are_one_by_one);
    });
    suite.on_each_device(a_skipped_update_changes_no_weight_state_or_step);
    suite.on_each_device(weights_in_bf16_and_f64_follow_those_in_f32);
    suite.on_each_device(sharded_state_and_parameters_give_the_same_weights);
    suite.test(mixed_groups_resume_to_the_bit);
    #[cfg(target_env = "gnu")]
    suite.test(an_update_on_a_cpu_reuses_its_memory);
    suite.test(another_optimizers_state_starts_afresh);
    suite.test_with(&[Need::Gpu], changing_rates_compile_nothing_and_work_with_replay);
    suite.on_each_device(an_update_that_cant_be_compiled_still_works);
    suite.test(bad_settings_and_bad_tensor_code_are_errors);
    suite.test(mistakes_that_one_update_would_hide_are_errors);
}

const STEPS: usize = 40;

type Make = fn() -> Optimization;

fn with_adamw_for_vectors(muon: Muon) -> Optimization {
    Optimization::new(muon).group_by(|_, shape| shape.len() < 2, AdamW::new(0.02))
}

fn mixed() -> Optimization {
    Optimization::new(AdamW::new(0.02))
        .group(|path| path.starts_with("matrices") || path == "rare", Muon::new(0.05))
        .group(|path| path == "filter", Sgd::new(0.05).momentum(0.9))
        .schedule(Cosine::new())
}

fn mixed_with_burns() -> Optimization {
    Optimization::new(AdamW::new(0.02))
        .group(|path| path == "filter", Optimizer::burn(AdamConfig::new().build(), 0.02))
        .group(|path| path == "matrices.0" || path == "rare", Muon::new(0.05))
        .group(|path| path == "matrices.1", Lion::new(0.01))
        .clip(ClipAlgorithm::Norm, 50.0)
}

/// `test_optimizers.py` has a twin of each, under the same name.
const CASES: [(&str, Make); 14] = [
    ("adamw", || Optimization::new(AdamW::new(0.02))),
    ("adamw amsgrad", || Optimization::new(AdamW::new(0.02).betas(0.8, 0.9).amsgrad(true))),
    ("adam", || Optimization::new(Adam::new(0.02).weight_decay(0.3).eps(1e-3))),
    ("adam one cycle", || Optimization::new(Adam::new(0.02)).schedule(OneCycle::new(0.05))),
    ("sgd", || Optimization::new(Sgd::new(0.05))),
    ("sgd dampening", || {
        Optimization::new(Sgd::new(0.05).momentum(0.9).dampening(0.3).weight_decay(0.1))
    }),
    ("sgd nesterov", || {
        let sgd = Sgd::new(0.05).momentum(0.8).nesterov(true);
        Optimization::new(sgd).clip(ClipAlgorithm::Value, 0.5)
    }),
    ("sgd one cycle", || Optimization::new(Sgd::new(0.05)).schedule(OneCycle::new(0.05))),
    ("lion", || Optimization::new(Lion::new(0.0123).weight_decay(0.2))),
    ("lamb", || Optimization::new(Lamb { axes: &[1, 2], is_elementwise: false })),
    ("muon", || with_adamw_for_vectors(Muon::new(0.05))),
    ("muon rms", || {
        let muon = Muon::new(0.02).nesterov(false).ns_steps(3).momentum(0.8);
        with_adamw_for_vectors(muon.adjust_lr_fn(AdjustLrFn::MatchRmsAdamW))
    }),
    ("muon unclamped", || {
        with_adamw_for_vectors(Muon::new(0.05).adjust_lr_fn(AdjustLrFn::SpectralUnclamped))
    }),
    ("muon among others", || mixed().clip(ClipAlgorithm::Norm, 20.0)),
];

/// An optimizer of a user's, which needs each parameter's norm.
struct Lamb {
    axes: &'static [usize],
    is_elementwise: bool,
}

impl UpdateRule for Lamb {
    fn lr(&self) -> f64 {
        0.02
    }

    fn is_elementwise(&self) -> bool {
        self.is_elementwise
    }

    fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        let mean = context.state("mean") * 0.9 + gradient.clone() * 0.1;
        let square = context.state("square") * 0.99 + gradient.square() * 0.01;
        context.set_state("mean", mean.clone());
        context.set_state("square", square.clone());
        let correction = |beta: f64| context.scalar(move |now| 1.0 - beta.powi(now.step as i32));
        let change = mean / correction(0.9) / ((square / correction(0.99)).sqrt() + 1e-6);
        let norm = |x: &Tensor<3>| x.clone().square().sum_dims(self.axes).sqrt();
        let rate = norm(&weight) / norm(&change) * context.scalar(|now| now.lr);
        weight - change * rate
    }
}

fn start() -> Bowl {
    Bowl::new(mixed, &Device::flex())
}

fn after_steps(place: Place, optimization: Make) -> Result<Vec<Vec<f32>>> {
    train(quiet(place, 1), |device| Bowl::new(optimization, device), counting(STEPS))
}

fn each_optimizer_matches_pytorch() -> Result<()> {
    let start = start();
    let describe = |(place, (path, weight)): (usize, (&str, &nilas_core::AnyTensor))| {
        let (shape, values) = (weight.shape().to_vec(), values(weight.clone()));
        let directions = directions(place, values.len());
        json!({ "path": path, "shape": shape, "values": values, "directions": directions })
    };
    let parameters: Vec<_> = Weights::of(&start).iter().enumerate().map(describe).collect();
    std::fs::write("parameters.json", serde_json::to_vec(&parameters)?)?;
    python(include_str!("../../python/test_optimizers.py"), &[&STEPS.to_string()])?;
    let expected: std::collections::HashMap<String, Vec<Vec<f32>>> =
        serde_json::from_slice(&std::fs::read("expected.json")?)?;
    for (name, optimization) in CASES {
        let found = after_steps(Place::Cpu, optimization)?;
        assert_moved_alike(name, &start, [&found, &expected[name]], 1e-4);
        if name.starts_with("muon") {
            // PyTorch iterates in bf16 on a CPU too. The script has done both.
            assert_moved_alike(name, &start, [&found, &expected[&format!("{name} in bf16")]], 3e-2);
        }
    }
    Ok(())
}

fn each_optimizer_on_a_gpu_matches_the_cpu() -> Result<()> {
    for (name, optimization) in CASES {
        let [on_gpu, on_cpu] = [Place::Gpu, Place::Cpu].map(|at| after_steps(at, optimization));
        let limit = if name.starts_with("muon") { 3e-2 } else { 1e-4 };
        assert_moved_alike(name, &start(), [&on_gpu?, &on_cpu?], limit);
    }
    Ok(())
}

fn many_parameters_are_updated_as_they_are_one_by_one(place: Place) -> Result<()> {
    let optimization = || Optimization::new(AdamW::new(0.02)).clip(ClipAlgorithm::Norm, 30.0);
    let task = |device: &Device| Bowl::new(optimization, device).with_many_vectors(device);
    for accumulation in [1, 2] {
        let run = |at| train(quiet(at, 1).accumulate_grad_batches(accumulation), task, counting(6));
        let [found, expected] = [run(place)?, plain(|| run(Place::Cpu))?];
        assert_moved_alike("AdamW", &task(&Device::flex()), [&found, &expected], 1e-4);
    }
    Ok(())
}

fn a_skipped_update_changes_no_weight_state_or_step(place: Place) -> Result<()> {
    let run = |numbers: &[f32]| {
        let scaler = LossScaler::new().init_scale(16.0);
        let builder = quiet(place, 1).precision(PrecisionMode::F16Mixed).loss_scaler(scaler);
        train(builder, |device| Bowl::new(mixed_with_burns, device), batches(numbers.to_vec()))
    };
    let clean = run(&[0.0, 1.0, 2.0, 3.0, 4.0])?;
    assert_ne!(clean, start().values());
    assert_eq!(run(&[OVERFLOWING, 0.0, 1.0, OVERFLOWING, 2.0, 3.0, 4.0])?, clean);
    Ok(())
}

fn weights_in_bf16_and_f64_follow_those_in_f32(place: Place) -> Result<()> {
    let run = |precision| {
        let optimization = || with_adamw_for_vectors(Muon::new(0.3));
        let task = |device: &Device| Bowl::new(optimization, device);
        train(quiet(place, 1).precision(precision), task, counting(9))
    };
    let expected = run(PrecisionMode::F32)?;
    let limit = if place == Place::Cpu { 1e-4 } else { 3e-2 };
    assert_moved_alike("f64", &start(), [&run(PrecisionMode::F64)?, &expected], limit);
    assert_moved_alike("bf16", &start(), [&run(PrecisionMode::Bf16True)?, &expected], 0.1);
    Ok(())
}

fn sharded_state_and_parameters_give_the_same_weights(place: Place) -> Result<()> {
    let run = |[state, parameters]: [bool; 2]| -> Result<_> {
        let (watcher, whole) = watch("on_train_end", |context, task: &mut Bowl| {
            context.with_whole_weights(task, Bowl::values).unwrap()
        });
        let builder = quiet(place, 3).shard_optimizer(state).shard_parameters(parameters);
        let builder = builder.gradient_clip_val(20.0).callback(watcher);
        train(builder, |device| Bowl::new(mixed, device), counting(18))?;
        Ok(whole.take().remove(0))
    };
    let expected = run([false, false])?;
    let limit = if place == Place::Cpu { 1e-4 } else { 3e-2 };
    assert_moved_alike("sharded state", &start(), [&run([true, false])?, &expected], limit);
    assert_moved_alike("sharded parameters", &start(), [&run([false, true])?, &expected], limit);
    Ok(())
}

/// Faulting fresh pages in takes longer than the arithmetic of a small model's update does.
#[cfg(target_env = "gnu")]
fn an_update_on_a_cpu_reuses_its_memory() -> Result<()> {
    fn minor_page_faults() -> u64 {
        let status = std::fs::read_to_string("/proc/self/stat").unwrap();
        status.rsplit_once(") ").unwrap().1.split(' ').nth(7).unwrap().parse().unwrap()
    }
    let (first, before) = watch("on_before_optimizer_step", |_, _| minor_page_faults());
    let (second, after) = watch("on_step_end", |_, _| minor_page_faults());
    let task = |device: &Device| Bowl::new(|| Optimization::new(AdamW::new(0.02)), device);
    train(quiet(Place::Cpu, 1).callback(first).callback(second), task, counting(STEPS))?;
    let mut faults: Vec<_> = after.take().iter().zip(before.take()).map(|(a, b)| a - b).collect();
    faults.sort();
    assert!(faults[STEPS / 2] < 8, "page faults in each update: {faults:?}");
    Ok(())
}

/// Trains up to the end of an epoch, from the checkpoint if there is one. Returns the new checkpoint.
fn resume(
    optimization: Make,
    epochs: u64,
    from: Option<std::path::PathBuf>,
) -> Result<(Vec<Vec<f32>>, Option<std::path::PathBuf>)> {
    let folder = tempfile::tempdir_in(".")?.keep();
    let builder = quiet(Place::Cpu, 1).enable_checkpointing(true).default_root_dir(folder);
    let resume = from.map_or(Resume::Never, Resume::From);
    let mut trainer = builder.max_epochs(epochs).resume(resume).build()?;
    let mut task = Bowl::new(optimization, trainer.device());
    let report = trainer.fit(&mut task, &mut *counting(4), ())?;
    Ok((task.values(), report.best_model_path))
}

fn mixed_groups_resume_to_the_bit() -> Result<()> {
    let own: Make = || {
        Optimization::new(Lamb { axes: &[1, 2], is_elementwise: false })
            .group(|path| path == "rare", Sgd::new(0.1).momentum(0.9).dampening(0.5))
    };
    for optimization in [mixed_with_burns, own] {
        let (_, checkpoint) = resume(optimization, 1, None)?;
        assert!(checkpoint.is_some());
        assert_eq!(resume(optimization, 2, checkpoint)?.0, resume(optimization, 2, None)?.0);
    }
    Ok(())
}

/// Lion's state has one of Adam's two names. With a mean but no mean square, Adam's steps would be too long.
fn another_optimizers_state_starts_afresh() -> Result<()> {
    let (before, checkpoint) = resume(|| Optimization::new(Lion::new(0.01)), 1, None)?;
    let (after, _) = resume(|| Optimization::new(Adam::new(0.01)), 2, checkpoint)?;
    let changes = after.concat().into_iter().zip(before.concat()).map(|(a, b)| (a - b).abs());
    let longest = changes.fold(0.0, f32::max);
    assert!((0.03..0.0405).contains(&longest), "four steps of 0.01 moved a weight by {longest}");
    Ok(())
}

fn changing_rates_compile_nothing_and_work_with_replay() -> Result<()> {
    let task = |device: &Device| {
        let optimization = || mixed_with_burns().schedule(OneCycle::new(0.02));
        Bowl { is_steady: true, ..Bowl::new(optimization, device) }
    };
    let (watcher, reports) = watch("on_train_end", |context, _| compile::report(context.device()));
    let (early, first) = watch("on_step_end", |context, _| compile::report(context.device()).plans);
    let builder = quiet(Place::Gpu, 1).callback(watcher).callback(early);
    let traced = train(builder, task, counting(STEPS))?;
    assert_eq!(first.take()[2], reports.take()[0].plans);

    let replayed = train(quiet(Place::Gpu, 1).compile(Compile::Replay), task, counting(STEPS))?;
    assert!(compile::report(&nilas_core::gpu::open(0)?).replays > 20);
    assert_eq!(replayed, traced);
    Ok(())
}

/// Gradient descent, with `change` applied to the gradient.
struct Descent(fn(Tensor<3>, &UpdateContext) -> Tensor<3>);

impl UpdateRule for Descent {
    fn lr(&self) -> f64 {
        0.05
    }

    fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        weight - self.0(gradient, context) * context.scalar(|now| now.lr)
    }
}

fn an_update_that_cant_be_compiled_still_works(place: Place) -> Result<()> {
    let reads: Make = || {
        let read = |x: Tensor<3>, _: &UpdateContext| Tensor::from_data(x.to_data(), &x.device());
        Optimization::new(Descent(read))
    };
    let uploads: Make =
        || Optimization::new(Descent(|x, _| Tensor::<3>::from_floats([[[1.0]]], &x.device()) * x));
    let burns: Make = || Optimization::new(Optimizer::burn(SgdConfig::new().build(), 0.05));
    let run = |make| train(quiet(place, 1), |device| Bowl::new(make, device), counting(4));
    let expected = run(burns)?;
    for make in [reads, uploads] {
        assert_moved_alike("descent", &start(), [&run(make)?, &expected], 1e-5);
    }
    Ok(())
}

fn bad_settings_and_bad_tensor_code_are_errors() -> Result<()> {
    fn keep(name: &'static str, state: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        context.set_state(name, state.clone());
        state
    }
    let cases: [(Make, &[&str]); 12] = [
        (|| Optimization::new(Muon::new(0.1)), &["vectors.0", "[7]", "group_by"]),
        (|| Optimization::new(Muon::new(0.1).ns_steps(100)), &["Muon's ns_steps"]),
        (|| Optimization::new(Sgd::new(0.1).nesterov(true)), &["nesterov needs a momentum"]),
        (|| Optimization::new(Sgd::new(0.1).momentum(-0.5)), &["Sgd's momentum", "-0.5"]),
        (|| Optimization::new(Adam::new(f64::NAN)), &["Adam's learning rate"]),
        (|| Optimization::new(AdamW::new(0.1).eps(0.0)), &["AdamW's eps"]),
        (|| Optimization::new(Lion::new(0.1).betas(0.9, 1.0)), &["Lion's betas"]),
        (
            || Optimization::new(Lamb { axes: &[0, 1, 2], is_elementwise: false }),
            &["Lamb", "mixes the parameters"],
        ),
        (
            || Optimization::new(Lamb { axes: &[1, 2], is_elementwise: true }),
            &["Lamb", "is_elementwise"],
        ),
        (
            || Optimization::new(Descent(|x, context| keep("rows", x.sum_dim(1), context))),
            &["Descent", "new rows"],
        ),
        (
            || Optimization::new(Descent(|x, context| keep("step", x, context))),
            &["Descent", "named \"step\""],
        ),
        (|| Optimization::new(Descent(|_, _| panic!("unfinished"))), &["Descent", "unfinished"]),
    ];
    for (optimization, words) in cases {
        assert_fails(after_steps(Place::Cpu, optimization), words);
    }
    Ok(())
}

/// An optimizer that is a function.
struct Own {
    is_elementwise: bool,
    update: fn(Tensor<3>, Tensor<3>, &UpdateContext) -> Tensor<3>,
}

impl UpdateRule for Own {
    fn lr(&self) -> f64 {
        0.05
    }

    fn is_elementwise(&self) -> bool {
        self.is_elementwise
    }

    fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        (self.update)(weight, gradient, context)
    }
}

fn mistakes_that_one_update_would_hide_are_errors() -> Result<()> {
    /// The mask's mean is over the whole stack. It is 1 in the first update.
    fn cautious(weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        let mean = context.state("mean") * 0.9 + gradient.clone() * 0.1;
        context.set_state("mean", mean.clone());
        let mask = (mean.clone() * gradient).greater_elem(0.0).float();
        let share = mask.clone().mean().clamp_min(1e-3).reshape([1; 3]);
        weight - mean * mask / share * context.scalar(|now| now.lr)
    }
    /// The norms are over the whole stack, and the steps are tiny beside the weights.
    fn lars(weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        let norm = |x: &Tensor<3>| x.clone().square().sum().sqrt().reshape([1; 3]);
        let trust = norm(&weight) / norm(&gradient) * 1e-4;
        weight - gradient * trust * context.scalar(|now| now.lr)
    }
    fn constant() -> Optimization {
        let update = |weight, gradient: Tensor<3>, _: &UpdateContext| weight - gradient * 0.05;
        Optimization::new(Own { is_elementwise: true, update })
    }
    let cases: [(Make, &str); 5] = [
        (|| Optimization::new(Own { is_elementwise: false, update: cautious }), "mixes"),
        (|| Optimization::new(Own { is_elementwise: true, update: cautious }), "is_elementwise"),
        (|| Optimization::new(Own { is_elementwise: false, update: lars }), "mixes"),
        (|| Optimization::new(Own { is_elementwise: true, update: lars }), "is_elementwise"),
        (|| constant().schedule(Cosine::new()), "ignores the schedule"),
    ];
    for (optimization, words) in cases {
        assert_fails(after_steps(Place::Cpu, optimization), &[words]);
    }
    after_steps(Place::Cpu, constant).map(drop)
}
