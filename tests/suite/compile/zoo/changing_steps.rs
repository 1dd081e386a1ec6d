//! Steps that change each time stay right, and soon share most of their kernels.

use burn::prelude::*;
use burn::tensor::Distribution;
use nilas_core::{Seed, Weights, compile, gpu};
use nilas_precision::PrecisionMode;
use nilas_tests::{Need, Result, Suite};

use super::changing::{Change, Changing, SIDE};
use crate::compile::layers::{errors, gradients, without_tf32};
use crate::support::values;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], a_changing_step_matches_the_cpu_and_shares_its_kernels);
    suite.test_with(&[Need::Gpu], random_numbers_follow_parameters_that_change_in_each_step);
}

const WARM_UP: u64 = 50;
const STEPS: u64 = 70;

/// The limit for all steps after the warm-up. A step has about twenty kernels.
fn most_new_kernels(change: Change) -> u64 {
    let steps = STEPS - WARM_UP;
    match change {
        Change::Nothing | Change::DropoutRate | Change::NoiseLevel => 0,
        // A rare size, such as one that no vector load divides, still brings a few.
        Change::Length | Change::Box => steps / 4,
        // Each form of a sum has a kernel of its own: the loss, or the three gradients of the loop.
        Change::Order => steps,
        Change::Loop => 3 * steps,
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
        if !report.fallbacks.is_empty() || report.generated_kernels > most_new_kernels(change) {
            failures.push(format!("{name}: {} new kernels, {report}", report.generated_kernels));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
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
