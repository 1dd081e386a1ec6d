//! Tells optimizers and schedules that don't show their settings apart, by what they do.

use burn::optim::DynOptimizer;
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use xxhash_rust::xxh3::Xxh3;

use super::schedule::Schedule;
use crate::base::panic::try_quietly;

/// Gradients from far below any epsilon to far above any clip, so that each setting shows.
const GRADIENTS: [f32; 8] = [3e-9, -2e-7, 1e-5, -4e-3, 0.06, -0.7, 1.3, -9.0];
/// Enough for the running means' decay to show.
const UPDATES: usize = 12;
/// A schedule's later rates aren't looked at.
const MAX_TICKS: u64 = 1 << 18;

fn updated_weights(optimizer: &dyn DynOptimizer) -> Option<Vec<f32>> {
    let matrix = |values: Vec<f32>| -> AnyTensor {
        Tensor::<2>::from_data(TensorData::new(values, [2, 4]), (&Device::flex(), DType::F32))
            .into()
    };
    let mut weights = matrix(vec![0.9, -0.8, 0.7, 0.6, -0.5, 0.4, 0.3, -0.2]);
    let mut state = None;
    for update in 0..UPDATES {
        // Large at first and then small, which tells a running maximum from a running mean.
        let factor = [4.0, -1.0, 0.5][update % 3] / (1 + update * update) as f32;
        let gradient = matrix(GRADIENTS.iter().map(|value| value * factor).collect());
        let (new_weights, new_state) =
            optimizer.step_dyn(2, 0.5, weights.into(), gradient.into(), state);
        weights = new_weights.into();
        state = new_state;
    }
    weights.into_vec().ok()
}

/// What one of Burn's optimizers makes of a small matrix. `None` if it can't take one, or draws noise.
pub(crate) fn probe_optimizer(optimizer: &dyn DynOptimizer) -> Option<Vec<f32>> {
    let attempt = || try_quietly(|| updated_weights(optimizer)).flatten();
    let first = attempt()?;
    (attempt()? == first).then_some(first)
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
