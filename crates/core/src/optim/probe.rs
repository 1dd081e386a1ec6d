//! Tells optimizers and schedules that don't show their settings apart, by what they do.

use burn::optim::DynOptimizer;
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{StepValues, UpdateFunction};
use xxhash_rust::xxh3::Xxh3;

use super::schedule::Schedule;
use crate::base::panic::try_quietly;

/// Gradients from far below any epsilon to far above any clip, so that each setting shows.
const GRADIENTS: [f32; 8] = [3e-9, -2e-7, 1e-5, -4e-3, 0.06, -0.7, 1.3, -9.0];
/// Enough for the running means' decay to show.
const UPDATES: usize = 12;
const RATE: f64 = 0.5;
/// A schedule's later rates aren't looked at.
const MAX_TICKS: u64 = 1 << 18;

/// Returns a small matrix after `step` has updated it a few times, given its gradient and the step's number.
fn updated_weights(
    mut step: impl FnMut(AnyTensor, AnyTensor, u64) -> Option<AnyTensor>,
) -> Option<Vec<f32>> {
    let matrix = |values: Vec<f32>| -> AnyTensor {
        Tensor::<2>::from_data(TensorData::new(values, [2, 4]), (&Device::flex(), DType::F32))
            .into()
    };
    let mut weights = matrix(vec![0.9, -0.8, 0.7, 0.6, -0.5, 0.4, 0.3, -0.2]);
    for update in 0..UPDATES {
        // Large at first and then small, which tells a running maximum from a running mean.
        let factor = [4.0, -1.0, 0.5][update % 3] / (1 + update * update) as f32;
        let gradient = matrix(GRADIENTS.iter().map(|value| value * factor).collect());
        weights = step(weights, gradient, update as u64 + 1)?;
    }
    weights.into_vec().ok()
}

/// Returns what `attempt` does, unless it panics or draws noise.
fn if_repeatable(attempt: impl Fn() -> Option<Vec<f32>>) -> Option<Vec<f32>> {
    let first = try_quietly(&attempt)??;
    (try_quietly(&attempt)?? == first).then_some(first)
}

/// Returns what one of Burn's optimizers makes of a small matrix.
pub(super) fn probe_optimizer(optimizer: &dyn DynOptimizer) -> Option<Vec<f32>> {
    if_repeatable(|| {
        let mut state = None;
        updated_weights(|weights, gradient, _| {
            let new;
            (new, state) =
                optimizer.step_dyn(2, RATE, weights.into(), gradient.into(), state.take());
            Some(new.into())
        })
    })
}

/// Returns what an optimizer's tensor code makes of a small matrix.
pub(super) fn probe_function(function: UpdateFunction, values: StepValues) -> Option<Vec<f32>> {
    if_repeatable(|| {
        let (mut function, mut values, mut state) = (function.clone(), values, Vec::new());
        updated_weights(|weights, gradient, step| {
            (values.lr, values.step) = (RATE, step);
            let tensors = [weights, gradient].map(|x| x.flatten().reshape([1, 2, 4]));
            let (new, named) = function.run(&[2, 4], tensors, state.clone(), values).ok()?;
            (function.state_names, state) = named.into_iter().unzip();
            Some(new.into())
        })
    })
}

/// Hashes of the first 1, 2, 4 and so on of a schedule's `ticks` rates, and of all, each with that
/// count. The schedule is told that it has `length` ticks. It is spent by this.
pub(crate) fn probe_schedule(
    schedule: &mut dyn Schedule,
    lr: f64,
    length: Option<u64>,
    ticks: u64,
) -> Vec<(u64, u64)> {
    let mut hashes = Vec::new();
    try_quietly(|| {
        if schedule.prepare(length).is_err() {
            return;
        }
        let mut hash = Xxh3::new();
        let ticks = ticks.min(MAX_TICKS);
        for count in 1..=ticks {
            let rates = schedule.rates(count - 1, lr);
            // In `f32`, since the last bits of a cosine differ between machines.
            for rate in [rates.lr, rates.momentum.unwrap_or_default()] {
                hash.update(&(rate as f32).to_le_bytes());
            }
            if count.is_power_of_two() || count == ticks {
                hashes.push((count, hash.digest()));
            }
        }
    });
    hashes
}
