//! Steps that change each time stay right, and soon share most of their kernels.

use burn::prelude::*;
use burn::tensor::Distribution;
use nilas_core::{Seed, Weights, compile, gpu};
use nilas_kernels::Tuning;
use nilas_precision::PrecisionMode;
use nilas_tests::{Need, Result, Suite};

use super::changing::{Change, Changing, SIDE};
use super::decoder::{Decoder, DecoderSizes};
use crate::compile::layers::{errors, gradients, without_tf32};
use crate::support::values;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], a_changing_step_matches_the_cpu_and_shares_its_kernels);
    suite.test_with(&[Need::Gpu], an_augmentation_that_is_planned_apart_draws_the_same_numbers);
    suite.test_with(
        &[Need::Gpu],
        a_new_order_of_losses_keeps_the_plan_while_a_crop_and_a_weight_change,
    );
    suite.test_with(&[Need::Gpu], a_mixture_of_experts_is_right_when_it_is_planned_in_parts);
    suite.test_with(&[Need::Gpu], random_numbers_follow_parameters_that_change_in_each_step);
}

const WARM_UP: u64 = 50;
const STEPS: u64 = 70;

/// The limit for all steps after the warm-up. A step has about twenty kernels.
fn most_new_kernels(change: Change) -> u64 {
    let steps = STEPS - WARM_UP;
    match change {
        Change::Nothing | Change::DropoutRate | Change::NoiseLevel => 0,
        Change::Order | Change::SameLoop => 0,
        // A rare size, such as one that no vector load divides, or a very short loop, still brings a few.
        Change::Length | Change::Box | Change::Loop => steps / 4,
    }
}

fn a_changing_step_matches_the_cpu_and_shares_its_kernels() -> Result<()> {
    let devices = [gpu::open(0)?.autodiff(), Device::flex().autodiff()];
    without_tf32();
    let mut failures = Vec::new();
    for (name, change) in Change::NAMED {
        let model = Changing::new(change, &devices[1]);
        Weights::of(&model);
        for step in 0..STEPS {
            if step == WARM_UP {
                compile::start_report(&devices[0], false);
            }
            let [found, expected] = devices.each_ref().map(|device| {
                gradients(&model, PrecisionMode::F32, device, |model| {
                    let pictures = Seed(step).rng().normal_tensor([8, 1, SIDE, SIDE], device);
                    model
                        .loss((pictures, Tensor::from_data([0, 1, 2, 3, 4, 5, 6, 7], device)), step)
                })
            });
            let errors = errors(&found?, &expected?);
            // The two devices draw different random numbers.
            let is_random = matches!(change, Change::DropoutRate | Change::NoiseLevel);
            if !is_random && !errors.iter().all(|&error| error < 1e-4) {
                failures.push(format!("{name}, step {step}: {errors:?}"));
            }
        }
        let report = compile::report(&devices[0]);
        // All orders of a sum share one plan.
        if change == Change::Order && report.plans > 0 {
            failures.push(format!("{name}: {} new plans", report.plans));
        }
        if !report.fallbacks.is_empty() || report.generated_kernels > most_new_kernels(change) {
            failures.push(format!("{name}: {} new kernels, {report}", report.generated_kernels));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

/// Runs `step` with `deterministic` set, which keeps each graph whole, and then as usual.
/// It returns the worst error of the usual results.
fn against_whole_graphs(step: impl Fn() -> Result<Vec<Vec<f64>>>) -> Result<f64> {
    let [whole, in_parts] = [true, false].map(|deterministic| {
        let mut tuning = Tuning::current();
        tuning.deterministic = deterministic;
        tuning.install();
        step()
    });
    let worst = errors(&in_parts?, &whole?).into_iter().map(f64::abs).max_by(f64::total_cmp);
    Ok(worst.unwrap_or(f64::NAN))
}

fn an_augmentation_that_is_planned_apart_draws_the_same_numbers() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let model = Changing::new(Change::Nothing, &Device::flex().autodiff());
    Weights::of(&model);
    for (mode, limit) in [(PrecisionMode::F32, 1e-5), (PrecisionMode::Bf16Mixed, 2.0 / 256.0)] {
        for step in 0..12 {
            let loss = |model: &Changing| {
                let large = Seed(0).rng().normal_tensor([8, 1, 2 * SIDE, SIDE], &device);
                let level = 0.1 * (step + 1) as f64;
                let noisy = large.random_like(Distribution::Normal(0.0, level)) + large;
                let classes = Tensor::from_data([0, 1, 2, 3, 4, 5, 6, 7], &device);
                // Only without autodiff does Burn pad in one operation.
                let padded = noisy.inner().pad([(4, 4), (0, 0)], 0.0).narrow(2, step, SIDE);
                let loss = model.loss((Tensor::from_inner(padded), classes), 0);
                loss.random_like(Distribution::Uniform(1.0, 2.0 + level)) * loss
            };
            let error = against_whole_graphs(|| gradients(&model, mode, &device, loss))?;
            assert!(error < limit, "{mode:?}, step {step}: {error}");
        }
    }
    Ok(())
}

fn a_new_order_of_losses_keeps_the_plan_while_a_crop_and_a_weight_change() -> Result<()> {
    let devices = [gpu::open(0)?.autodiff(), Device::flex().autodiff()];
    without_tf32();
    let model = Changing::new(Change::Order, &devices[1]);
    Weights::of(&model);
    for step in 0..32 {
        // All the crops have been planned by now, but most orders and all weights are still new.
        if step == 24 {
            compile::start_report(&devices[0], false);
        }
        let [found, expected] = devices.each_ref().map(|device| {
            gradients(&model, PrecisionMode::F32, device, |model| {
                let large = Seed(0).rng().normal_tensor([8, 1, 2 * SIDE, SIDE], device);
                let crop = large.narrow(2, step % 5, SIDE);
                let classes = Tensor::from_data([0, 1, 2, 3, 4, 5, 6, 7], device);
                model.loss((crop, classes), step as u64) * (0.3 + step as f64)
            })
        });
        let errors = errors(&found?, &expected?);
        assert!(errors.iter().all(|&error| error < 1e-4), "step {step}: {errors:?}");
    }
    // An order that comes a third time may still plan its crop with shared kernels.
    let plans = compile::report(&devices[0]).plans;
    assert!(plans <= 2, "{plans} plans");
    Ok(())
}

fn a_mixture_of_experts_is_right_when_it_is_planned_in_parts() -> Result<()> {
    let [device, cpu] = [gpu::open(0)?.autodiff(), Device::flex().autodiff()];
    without_tf32();
    cpu.seed(0);
    let model =
        Decoder::new(DecoderSizes::dense([2048, 256, 128, 3], [64, 2]).with_experts(8), &cpu);
    Weights::of(&model);
    let gradients_at = |mode, step, device: &Device| {
        gradients(&model, mode, device, |model| model.loss(super::tokens(Seed(step), device)))
    };
    for (mode, limit) in [(PrecisionMode::F32, 1e-4), (PrecisionMode::Bf16Mixed, 16.0 / 256.0)] {
        for step in 0..6 {
            let error = against_whole_graphs(|| gradients_at(mode, step, &device))?;
            assert!(error < limit, "{mode:?}, step {step}: {error}");
        }
    }
    let [found, expected] = [&device, &cpu].map(|at| gradients_at(PrecisionMode::F32, 6, at));
    let errors = errors(&found?, &expected?);
    assert!(errors.iter().all(|&error| error < 1e-4), "{errors:?}");
    Ok(())
}

fn random_numbers_follow_parameters_that_change_in_each_step() -> Result<()> {
    let device = gpu::open(0)?;
    // The first values come again once the later ones have become the kernels' arguments.
    for level in (1..10).chain(1..10).map(|tenths| f64::from(tenths) / 10.0) {
        let moments = compile::step(&device, || {
            let draw = |distribution| Tensor::<1>::random([1 << 18], distribution, &device);
            let noise = draw(Distribution::Normal(-level, level));
            let means = [
                draw(Distribution::Bernoulli(level)),
                draw(Distribution::Uniform(level, 1.0)),
                noise.clone(),
                noise.square(),
            ];
            Tensor::cat(means.map(Tensor::mean).into(), 0)
        })?;
        let expected = [level, (level + 1.0) / 2.0, -level, 2.0 * level * level];
        let found = values(moments);
        let is_near = |(&found, expected): (&f32, f64)| (f64::from(found) - expected).abs() < 0.02;
        assert!(found.iter().zip(expected).all(is_near), "{found:?} in place of {expected:?}");
    }
    Ok(())
}
