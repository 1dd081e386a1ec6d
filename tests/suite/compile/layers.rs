//! Stock layers give the same loss and gradients compiled as they do on the CPU.

use burn::prelude::*;
use nilas_core::{Tuning, Weights, compile, gpu};
use nilas_precision::{PrecisionMode, autocast, prepare};
use nilas_tests::{Need, Result, Suite};

use super::models::{Model, for_each_model};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], compiled_gradients_match_burns_in_f32_and_are_near_them_in_half);
}

/// The loss, then each trainable parameter's gradient.
pub fn step<M: Model>(
    model: &M,
    mode: PrecisionMode,
    device: &Device,
) -> Result<Vec<nilas_core::AnyTensor>> {
    let mut model = model.clone().fork(device);
    prepare(&mut model, mode)?;
    let weights = Weights::of(&model).trainable();
    device.seed(7);
    compile::step(device, || {
        let loss = autocast(mode.compute_dtype(), || model.loss(device));
        // Without a scale, `f16` gradients underflow.
        let mut gradients = nilas_kernels::backward(&(loss.clone() * 256.0))?;
        let gradients = weights
            .iter()
            .map(|(_, weight)| weight.take_gradient(&mut gradients).expect("all are used"));
        Ok([loss.without_autodiff().into()].into_iter().chain(gradients).collect())
    })?
}

/// Each tensor's distance from its reference, relative to that. A gradient that is 0 but for rounding,
/// such as that of a bias before a norm, is measured against a tenth of the largest value.
pub fn errors(found: &[Vec<f64>], expected: &[Vec<f64>]) -> Vec<f64> {
    let size = |values: &[f64]| {
        (values.iter().map(|value| value * value).sum::<f64>() / values.len() as f64).sqrt()
    };
    let floor = 0.1
        * expected
            .iter()
            .filter(|values| values.len() > 1)
            .map(|values| size(values))
            .fold(0.0, f64::max);
    let error = |(found, expected): (&Vec<f64>, &Vec<f64>)| {
        let differences: Vec<_> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
        size(&differences) / size(expected).max(if expected.len() > 1 { floor } else { 0.0 })
    };
    found.iter().zip(expected).map(error).collect()
}

fn compiled_gradients_match_burns_in_f32_and_are_near_them_in_half() -> Result<()> {
    fn check<M: Model>(device: &Device, failures: &mut Vec<String>) -> Result<()> {
        let cpu = Device::flex().autodiff();
        cpu.seed(0);
        let model = M::new(&cpu);
        Weights::of(&model);
        let values = |mode, device| -> Result<Vec<Vec<f64>>> {
            step(&model, mode, device)?
                .into_iter()
                .map(|tensor| Ok(tensor.into_data()?.iter().collect()))
                .collect()
        };
        // The devices draw differently, so dropout is compared between precisions alone.
        let exact = values(PrecisionMode::F32, if M::HAS_DROPOUT { device } else { &cpu })?;
        // Sixteen roundings of each type. A wrong kernel is off by far more.
        for (mode, limit) in [
            (PrecisionMode::F32, 1e-4),
            (PrecisionMode::F16Mixed, 16.0 / 2048.0),
            (PrecisionMode::Bf16Mixed, 16.0 / 256.0),
        ] {
            let errors = errors(&values(mode, device)?, &exact);
            println!("{} in {mode}: {:.2e}", M::NAME, errors.iter().copied().fold(0.0, f64::max));
            if !errors.iter().all(|&error| error <= limit) {
                failures.push(format!("{} in {mode}: {errors:.5?}", M::NAME));
            }
        }
        Ok(())
    }
    let device = gpu::open(0)?.autodiff();
    let mut tuning = Tuning::current();
    tuning.tf32 = false;
    tuning.install();
    let mut failures = Vec::new();
    for_each_model!(check(&device, &mut failures))?;
    assert!(failures.is_empty(), "{failures:#?}");
    let report = compile::report(&device);
    assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report}");
    Ok(())
}
