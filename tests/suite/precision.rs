//! Overflow, and the schedule under it.

use std::collections::HashMap;

use burn::tensor::{FloatDType, Tensor};
use nilas_core::{OneCycle, Schedule, Seed, Weights, files};
use nilas_models::{IceVaeConfig, Losses};
use nilas_precision::{LossScaler, PrecisionMode, autocast, loss};
use nilas_tests::{Place, Result, Suite, assert_fails};
use nilas_trainer::TrainerBuilder;

use crate::support::{all_weights, device, quiet, values};
use crate::toy::{RATE, Toy, loader, script, watch};

pub fn register(suite: &mut Suite) {
    suite.on_each_device(an_overflow_on_one_rank_skips_the_update_on_all);
    suite.test(one_cycle_ticks_once_for_each_applied_update);
    suite.test(a_wrong_schedule_length_is_flagged_before_step_0);
    suite.test(endless_overflow_ends_at_a_floor_and_none_keeps_the_scale_finite);
    suite.test(a_loss_that_isnt_finite_is_reported_as_such);
    suite.test(a_loss_refuses_a_target_of_another_shape);
    suite.on_each_device(large_variances_sums_and_means_survive_16_mixed);
}

/// In 16-mixed, with gradients that overflow on the last rank at these steps.
pub fn overflowing(place: Place, ranks: usize, steps: &'static [u64]) -> TrainerBuilder<Toy> {
    // A GPU computes products as small as the toy's in f32, so there the scaled gradient must leave
    // the range of f32. The loss itself stays within it.
    let gain = if place == Place::Gpu { 1e37 } else { 1e12 };
    let saboteur = script(move |hook, context, task: &mut Toy| {
        if hook == "on_train_batch_start" {
            let hit =
                context.rank() == ranks - 1 && steps.contains(&context.progress().global_step);
            task.gain = if hit { gain } else { 1.0 };
        }
    });
    let scaler = LossScaler::new().init_scale(256.0);
    quiet(place, ranks).precision(PrecisionMode::F16Mixed).loss_scaler(scaler).callback(saboteur)
}

fn an_overflow_on_one_rank_skips_the_update_on_all(place: Place) -> Result<()> {
    let (watcher, steps) = watch("on_step_end", |context, task| {
        context.request_checkpoint(format!("{}.ckpt", context.progress().global_step));
        (all_weights(task), context.rates(), context.loss_scale())
    });
    let mut trainer = overflowing(place, 2, &[2]).max_steps(5).callback(watcher).build()?;
    let mut task = Toy { schedule: Some(OneCycle::new(RATE)), ..Toy::new(trainer.device()) };
    let progress = trainer.fit(&mut task, &mut loader(40, 4), ())?.progress;
    assert_eq!(
        (progress.global_step, progress.applied_updates, progress.skipped_updates),
        (5, 4, 1)
    );

    let steps = steps.borrow();
    let moved: Vec<_> = steps.windows(2).map(|pair| pair[0].0 != pair[1].0).collect();
    assert_eq!(moved, [true, false, true, true]);
    assert_eq!(steps[3].1, steps[2].1, "the schedule waits");
    assert_eq!(
        steps.iter().map(|step| step.2).collect::<Vec<_>>(),
        [256.0, 256.0, 256.0, 128.0, 128.0]
    );
    let state =
        |step: u64| files::read_tensors(format!("{step}.ckpt").as_ref()).map(|file| file.tensors);
    assert!(state(2)?.keys().any(|name| name.contains("exp_avg_sq")));
    assert!(state(3)? == state(2)? && state(4)? != state(3)?, "the moments are untouched");
    Ok(())
}

fn one_cycle_ticks_once_for_each_applied_update() -> Result<()> {
    let cases = [
        (1, 99usize, None, &[][..], 18),
        (2, 99, None, &[], 9),
        (2, 3, Some(5), &[], 5),
        (1, 4, None, &[1, 6], 12),
    ];
    for (accumulation, limit, max_steps, overflows, updates) in cases {
        let (watcher, rates) = watch("on_step_end", |context, _| context.rates().unwrap());
        let mut trainer = overflowing(Place::Cpu, 2, overflows)
            .max_epochs(3)
            .max_steps(max_steps)
            .accumulate_grad_batches(accumulation)
            .limit_train_batches(limit)
            .callback(watcher)
            .build()?;
        let mut task = Toy { schedule: Some(OneCycle::new(RATE)), ..Toy::new(trainer.device()) };
        trainer.fit(&mut task, &mut loader(43, 4), ())?;

        let mut expected = OneCycle::new(RATE);
        let mut rates = rates.take();
        expected.prepare(Some(updates))?;
        assert_eq!(rates.len() as u64, updates);
        rates.dedup();
        let ticks = updates - overflows.len() as u64;
        assert_eq!(rates, (0..ticks).map(|tick| expected.rates(tick, RATE)).collect::<Vec<_>>());
        let ends_at_the_final_rate = (rates[rates.len() - 1].lr / (RATE / 25e4) - 1.0).abs() < 1e-9;
        assert_eq!(ends_at_the_final_rate, overflows.is_empty());
    }
    Ok(())
}

fn a_wrong_schedule_length_is_flagged_before_step_0() -> Result<()> {
    let (watcher, steps) = watch("on_train_batch_start", |_, _| ());
    let mut trainer =
        quiet(Place::Cpu, 1).max_epochs(3).accumulate_grad_batches(2).callback(watcher).build()?;
    let mut task =
        Toy { schedule: Some(OneCycle::new(RATE).total_steps(33)), ..Toy::new(trainer.device()) };
    assert_fails(
        trainer.fit(&mut task, &mut loader(43, 4), ()),
        &["total_steps is 33", "18 updates"],
    );
    assert!(steps.borrow().is_empty());
    Ok(())
}

fn endless_overflow_ends_at_a_floor_and_none_keeps_the_scale_finite() -> Result<()> {
    // The loss stays finite in f32, while its gradient leaves f16 at any scale.
    let mut trainer =
        quiet(Place::Cpu, 1).precision(PrecisionMode::F16Mixed).max_steps(99).build()?;
    let mut task = Toy { gain: 1e20, ..Toy::new(trainer.device()) };
    let before = all_weights(&task);
    let words = ["update 26", "the gradient of hidden is not finite", "lowest loss scale"];
    assert_fails(trainer.fit(&mut task, &mut loader(8, 2), ()), &words);
    assert_eq!(all_weights(&task), before);

    let (watcher, scales) = watch("on_step_end", |context, _| context.loss_scale());
    let builder =
        quiet(Place::Cpu, 1).precision(PrecisionMode::F16Mixed).max_steps(200).callback(watcher);
    let mut trainer = builder.loss_scaler(LossScaler::new().growth_interval(1)).build()?;
    let report =
        trainer.fit(&mut Toy { gain: 0.0, ..Toy::new(trainer.device()) }, &mut loader(8, 2), ())?;
    assert_eq!((report.progress.applied_updates, scales.borrow()[199]), (200, 2f32.powi(40)));
    Ok(())
}

fn a_loss_that_isnt_finite_is_reported_as_such() -> Result<()> {
    for precision in [PrecisionMode::F32, PrecisionMode::F16Mixed] {
        let mut trainer = quiet(Place::Cpu, 1).precision(precision).max_steps(99).build()?;
        let mut task = Toy { gain: f32::INFINITY, ..Toy::new(trainer.device()) };
        assert_fails(
            trainer.fit(&mut task, &mut loader(8, 2), ()),
            &["the loss is not finite on rank 0"],
        );
    }
    Ok(())
}

fn a_loss_refuses_a_target_of_another_shape() -> Result<()> {
    let ones = |dims: [usize; 2]| Tensor::<2>::ones(dims, &burn::tensor::Device::flex());
    for criterion in [loss::mse::<2>, loss::l1, loss::binary_cross_entropy_with_logits] {
        for (output, target) in [([8, 1], [1, 8]), ([8, 3], [8, 1]), ([1, 3], [8, 3])] {
            let outcome =
                nilas_core::internal::guarded(|| Ok(criterion(ones(output), ones(target))));
            assert_fails(outcome, &[&format!("{output:?}"), &format!("{target:?}")]);
        }
    }
    Ok(())
}

fn large_variances_sums_and_means_survive_16_mixed(place: Place) -> Result<()> {
    let device = device(place)?;
    let mut config = IceVaeConfig::default();
    config.in_channels = 1;
    config.out_channels = 1;
    config.dim = 8;
    config.z_dim = 4;
    config.num_res_blocks = 1;
    let mut model = config.init(Seed(0), &device)?;
    let mut stored: HashMap<_, _> = Weights::of(&model).to_data()?.into_iter().collect();
    stored.insert("quant_conv.bias".into(), [0.0, 0.0, 0.0, 0.0, 20.0, 20.0, 20.0, 20.0f32].into());
    Weights::load(&mut model, stored)?;
    let clip = Seed(1).rng().normal_tensor([1, 1, 5, 16, 16], &device);
    let output = autocast(FloatDType::F16, || model.forward(clip.clone(), Seed(2)))?;
    let losses = Losses::new(clip, output.recon, &output.posterior, 1e-8)?;
    assert!(
        (65504.0..f32::MAX).contains(&values(losses.kl_loss)[0])
            && values(losses.l1_loss)[0].is_finite()
    );
    let mut gradients = nilas_kernels::backward(&(losses.loss * 256.0))?;
    for (path, weight) in Weights::of(&model).iter().filter(|(path, _)| path.contains("conv_out")) {
        let gradient = values(weight.take_gradient(&mut gradients).unwrap());
        assert!(
            gradient.iter().all(|x| x.is_finite()) && gradient.iter().any(|x| *x != 0.0),
            "{path}"
        );
    }

    let many = Tensor::<2>::full([5_000, 10_000], 2.0, &device)
        .cast(FloatDType::F16)
        .detach()
        .require_grad();
    let mean = loss::l1(many.clone(), many.zeros_like());
    assert!((values(mean.clone())[0] - 2.0).abs() < 1e-3, "{mean}");
    let gradient = many.grad(&(mean * 65536.0).backward()).unwrap();
    assert!((values(gradient.narrow(0, 4999, 1))[0] / (65536.0 / 5e7) - 1.0).abs() < 1e-2);
    Ok(())
}
