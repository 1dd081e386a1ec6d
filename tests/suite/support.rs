//! Devices, jobs and comparisons.

use burn::module::Module;
use burn::tensor::{Device, FloatDType};
use nilas_core::{AnyTensor, Task, Weights, gpu};
use nilas_tests::{Place, Result};
use nilas_trainer::{Accelerator, Trainer, TrainerBuilder};
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub const FLOATS: [FloatDType; 3] = [FloatDType::F32, FloatDType::F16, FloatDType::BF16];

/// With autodiff.
pub fn device(place: Place) -> Result<Device> {
    Ok(match place {
        Place::Cpu => Device::flex(),
        Place::Gpu => gpu::open(0)?,
    }
    .autodiff())
}

/// A trainer that writes and prints nothing. Ranks on a GPU share it.
pub fn quiet<T: Task>(place: Place, ranks: usize) -> TrainerBuilder<T> {
    let builder = match place {
        Place::Cpu => Trainer::builder().accelerator(Accelerator::Cpu).devices(ranks),
        Place::Gpu => Trainer::builder().gpus(vec![0; ranks]),
    };
    builder
        .enable_logging(false)
        .enable_checkpointing(false)
        .enable_progress_bar(false)
        .enable_model_summary(false)
}

pub fn properties(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    let max_shrink_iters = 32;
    TestRunner::new(Config {
        cases,
        rng_seed,
        max_shrink_iters,
        failure_persistence: None,
        ..Config::default()
    })
}

pub fn values(tensor: impl Into<AnyTensor>) -> Vec<f32> {
    tensor.into().into_vec().expect("a readable tensor")
}

pub fn all_weights(module: &impl Module) -> Vec<f32> {
    Weights::of(module).iter().flat_map(|(_, tensor)| values(tensor.clone())).collect()
}

/// In the L2 norm.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    let length = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    };
    let distance = length(&mut found.iter().zip(expected).map(|(a, b)| a - b));
    if distance == 0.0 { 0.0 } else { distance / length(&mut expected.iter().copied()) }
}

/// Asserts that the relative error is at most `tolerance`.
#[track_caller]
pub fn assert_close(what: &str, found: &[f32], expected: &[f32], tolerance: f64) {
    assert_eq!(found.len(), expected.len(), "{what}: the lengths differ");
    let error = relative_error(found, expected);
    assert!(
        error <= tolerance,
        "{what} is off by {error:.2e}, above {tolerance:.2e}: {:?} against {:?}",
        &found[..found.len().min(6)],
        &expected[..found.len().min(6)]
    );
}

/// The rounding of one product, which on a GPU is TF32's in `f32`.
pub fn rounding(place: Place, dtype: FloatDType) -> f64 {
    match (dtype, place) {
        (FloatDType::BF16, _) => 8e-3,
        (FloatDType::F16, _) | (_, Place::Gpu) => 1e-3,
        _ => 2e-6,
    }
}

/// How a test has set a program up.
pub fn variable<T: std::str::FromStr>(name: &str, default: T) -> T {
    std::env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(default)
}
