//! Stock layers give the same loss and gradients compiled as they do on the CPU.

use burn::prelude::*;
use nilas_core::{AnyTensor, Seed, Tuning, Weights, compile, gpu, recompute};
use nilas_precision::{PrecisionMode, autocast, loss, prepare};
use nilas_tests::{Need, Result, Suite, program, sanitized};

use super::models::{Gpt, Model, Residual, for_each_model, words};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], compiled_gradients_match_burns_in_f32_and_are_near_them_in_half);
    suite.test_with(&[Need::Gpu], gradients_match_with_a_new_length_in_each_step);
    suite.test_with(&[Need::Gpu], gradients_match_with_recomputation);
    suite.test_with(&[Need::Gpu, Need::Sanitizer], their_kernels_are_clean_under_the_sanitizer);
    suite.program(step_of_each_model);
}

pub fn without_tf32() {
    let mut tuning = Tuning::current();
    tuning.tf32 = false;
    tuning.install();
}

/// The loss of a copy of `model` on `device`, then each trainable parameter's gradient.
pub fn gradients<M: Module>(
    model: &M,
    mode: PrecisionMode,
    device: &Device,
    loss: impl Fn(&M) -> Tensor<1>,
) -> Result<Vec<Vec<f64>>> {
    let mut model = model.clone().fork(device);
    prepare(&mut model, mode)?;
    let weights = Weights::of(&model).trainable();
    device.seed(7);
    let tensors = compile::step(device, || -> Result<Vec<AnyTensor>> {
        let loss = autocast(mode.compute_dtype(), || loss(&model));
        // Without a scale, `f16` gradients underflow.
        let mut gradients = nilas_kernels::backward(&(loss.clone() * 256.0))?;
        let gradients = weights
            .iter()
            .map(|(_, weight)| weight.take_gradient(&mut gradients).expect("all are used"));
        Ok([loss.without_autodiff().into()].into_iter().chain(gradients).collect())
    })??;
    tensors.into_iter().map(|tensor| Ok(tensor.into_data()?.iter().collect())).collect()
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
        let values =
            |mode, device: &Device| gradients(&model, mode, device, |model| model.loss(device));
        // The devices draw differently, so dropout is compared between precisions alone.
        let exact = values(PrecisionMode::F32, if M::HAS_DROPOUT { device } else { &cpu })?;
        // Sixteen roundings of each type. But a rounding also turns about its own share of the ReLUs and
        // maxima the other way, which costs its root, in PyTorch too. A wrong kernel is off by far more.
        let limit =
            |rounding: f64| if M::HAS_KINKS { 2.0 * rounding.sqrt() } else { 16.0 * rounding };
        for (mode, limit) in [
            (PrecisionMode::F32, 1e-4),
            (PrecisionMode::F16Mixed, limit(1.0 / 2048.0)),
            (PrecisionMode::Bf16Mixed, limit(1.0 / 256.0)),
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
    without_tf32();
    let mut failures = Vec::new();
    for_each_model!(check(&device, &mut failures))?;
    assert!(failures.is_empty(), "{failures:#?}");
    let report = compile::report(&device);
    assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report}");
    Ok(())
}

fn assert_near(found: &[Vec<f64>], expected: &[Vec<f64>], limit: f64) {
    let errors = errors(found, expected);
    assert!(errors.iter().all(|&error| error <= limit), "{errors:.5?}");
}

fn gradients_match_with_a_new_length_in_each_step() -> Result<()> {
    let cpu = Device::flex().autodiff();
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let model = Gpt::new(&cpu);
    Weights::of(&model);
    for length in [150, 37, 129, 200, 3, 96, 37, 811] {
        let at = |mode, device: &Device| {
            gradients(&model, mode, device, |model| {
                let words = words([5, length], device);
                loss::cross_entropy(model.logits(words.clone()), words.flip([1]).flatten(0, 1))
            })
        };
        let exact = at(PrecisionMode::F32, &cpu)?;
        assert_near(&at(PrecisionMode::F32, &device)?, &exact, 1e-4);
        assert_near(&at(PrecisionMode::Bf16Mixed, &device)?, &exact, 16.0 / 256.0);
    }
    assert!(compile::report(&device).fallbacks.is_empty());
    Ok(())
}

fn gradients_match_with_recomputation() -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let model = Residual::new(&device);
    let pictures = Seed(1).rng().normal_tensor([8, 3, 28, 23], &device);
    let at = |logits: fn(&Residual, Tensor<4>) -> Tensor<2>| {
        gradients(&model, PrecisionMode::F32, &device, |model| {
            logits(model, pictures.clone()).square().mean()
        })
    };
    assert_near(
        &at(|model, x| recompute(model, x, Residual::logits).unwrap())?,
        &at(Residual::logits)?,
        1e-4,
    );
    assert!(compile::report(&device).fallbacks.is_empty());
    Ok(())
}

fn their_kernels_are_clean_under_the_sanitizer() -> Result<()> {
    sanitized(&program(step_of_each_model))
}

fn step_of_each_model() -> Result<()> {
    fn step<M: Model>(device: &Device) -> Result<()> {
        gradients(&M::new(&Device::flex().autodiff()), PrecisionMode::Bf16Mixed, device, |model| {
            model.loss(device)
        })
        .map(drop)
    }
    let device = gpu::open(0)?.autodiff();
    let mut tuning = Tuning::current();
    tuning.benchmark = false;
    tuning.install();
    for_each_model!(step(&device))
}
