//! The fused AdamW update, and the norms of gradients.

use std::any::Any;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};

use super::transfer::Readback;
use crate::base::adamw::{AdamWStep, Gradient, Moments, Updated};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Result, ensure};
use crate::base::layout::Layout;
use crate::route::Route;

/// What [`adamw`] returns.
#[non_exhaustive]
pub struct AdamWUpdate {
    /// The shard's new weights, without autodiff.
    pub weights: Vec<AnyTensor>,
    /// The new moments.
    pub moments: Moments,
    /// The squared norm of each parameter's unscaled gradient, then their sum. If that last value
    /// isn't finite, weights and moments are unchanged.
    pub squared_norms: Readback,
    /// On a GPU, the one of the step's `next_scales` that the device has chosen.
    #[doc(hidden)]
    pub next_scale: Option<Tensor<1>>,
    /// While it is kept, a GPU finds the new weights' memory sooner, and doesn't free it.
    #[doc(hidden)]
    pub known_memory: Option<Arc<dyn Any + Send + Sync>>,
}

/// Unscales, checks and clips a gradient and applies PyTorch's AdamW to all `weights`.
///
/// The device itself decides whether the gradient is finite, so the host doesn't wait.
pub fn adamw(
    layout: &Layout,
    weights: Vec<AnyTensor>,
    gradient: impl Into<Gradient>,
    moments: Moments,
    step: &AdamWStep,
) -> Result<AdamWUpdate> {
    let device = moments.first.device();
    layout.check_parts(weights.iter().map(Some), &device)?;
    let rates = step.rates.len();
    let count = weights.len();
    let shard = &step.shard;
    ensure!(rates == count, "{rates} rates for {count} parameters");
    ensure!(weights.get(shard.clone()).is_some(), "the shard {shard:?} of {count} parameters");
    let gradient = match gradient.into() {
        Gradient::Flat(flat) => layout.check_flat(&flat, &device).map(|()| Gradient::Flat(flat))?,
        Gradient::Parts(parts) => Gradient::Parts(layout.fit(parts, &device)?),
    };
    let flat = |gradient| match gradient {
        Gradient::Flat(flat) => Ok(flat),
        Gradient::Parts(parts) => layout.accumulate(None, parts, 1.0, &device),
    };
    let of_shard = layout.part(shard.clone());
    for flat in [&moments.first, &moments.second] {
        of_shard.check_flat(flat, &device)?;
    }
    ensure!(step.max_value > 0.0, "gradients can't be clipped to {}", step.max_value);
    for dtype in weights.iter().map(AnyTensor::dtype).chain([layout.dtype]) {
        ensure!(dtype == DType::F32, "AdamW needs f32 weights, not {dtype:?}");
    }
    let weights = weights[shard.clone()].iter().cloned().map(AnyTensor::without_autodiff).collect();
    let arrived = |(weights, moments, norms)| AdamWUpdate {
        weights,
        moments,
        squared_norms: Readback::ready(norms),
        next_scale: None,
        known_memory: None,
    };
    Ok(match Route::of(&device) {
        Route::Cpu => arrived(crate::cpu::adamw(layout, weights, flat(gradient)?, moments, step)?),
        #[cfg(feature = "cuda")]
        Route::Cuda => {
            let (weights, moments, outcome) =
                crate::cuda::adamw(layout, weights, gradient, moments, step)?;
            AdamWUpdate {
                weights,
                moments,
                squared_norms: Readback::pending(outcome.squared_norms),
                next_scale: outcome.next_scale,
                known_memory: outcome.known.map(|known| known as _),
            }
        }
        Route::Plain => arrived(plain(layout, weights, flat(gradient)?, moments, step)?),
    })
}

/// The sum of each tensor's squared values. It waits for the device.
///
/// The sums are formed in a fixed order, so equal tensors give equal bits on every rank. Burn's own
/// `sum` on a GPU doesn't, and ranks that clip by it drift apart.
pub fn squared_norms<'a>(tensors: impl IntoIterator<Item = &'a AnyTensor>) -> Result<Vec<f64>> {
    let widen = |tensor: &AnyTensor| tensor.clone().without_autodiff().widen();
    let tensors: Vec<_> = tensors.into_iter().collect();
    #[cfg(feature = "cuda")]
    if let Some(device) = tensors.first().map(|tensor| tensor.device().without_autodiff())
        && crate::route::runs_ahead(&device)
        && tensors.iter().all(|tensor| {
            tensor.device().without_autodiff() == device && tensor.dtype() != DType::F64
        })
    {
        let tensors = tensors.into_iter().map(widen).collect();
        return Readback::pending(crate::cuda::squared_norms(tensors, &device)?).wait();
    }
    let on_host = |tensor: AnyTensor| match tensor.dtype() {
        DType::F32 => tensor.read(|values| crate::cpu::squared_norm(values, 1.0)),
        _ => Ok(tensor.into_data()?.iter::<f64>().map(|value| value * value).sum()),
    };
    tensors.into_iter().map(widen).map(on_host).collect()
}

fn plain(
    layout: &Layout,
    mut weights: Vec<AnyTensor>,
    gradient: Tensor<1>,
    mut moments: Moments,
    step: &AdamWStep,
) -> Result<Updated<Vec<f64>>> {
    let whole = |index: usize| gradient.clone().slice([layout.ranges[index].clone()]);
    let unscaled = |index| AnyTensor::from(whole(index) * step.unscale);
    let mut norms = squared_norms(&(0..step.rates.len()).map(unscaled).collect::<Vec<_>>())?;
    let layout = layout.part(step.shard.clone());
    let part = |flat: &Tensor<1>, index: usize| flat.clone().slice([layout.ranges[index].clone()]);
    let total = norms.iter().sum::<f64>() as f32;
    norms.push(total.into());
    for (index, rates) in step.rates[step.shard.clone()].iter().enumerate() {
        let Some(rates) = rates.filter(|_| total.is_finite()) else { continue };
        let most = step.max_value.min(f32::MAX);
        let gradient = (whole(step.shard.start + index) * step.factor(total)).clamp(-most, most);
        let first = part(&moments.first, index);
        let second = part(&moments.second, index);
        let first = first.clone() + (gradient.clone() - first) * rates.first_gain;
        let second = second.clone() + (gradient.square() - second) * rates.second_gain;
        let spread = second.clone().sqrt() * rates.second_correction + rates.eps;
        let weight = weights[index].clone().flatten() * rates.keep;
        let weight = weight - first.clone() * rates.step_size / spread;
        weights[index] = AnyTensor::from(weight).reshape(layout.shapes[index].clone());
        let range = [layout.ranges[index].clone()];
        moments.first = moments.first.slice_assign(range.clone(), first);
        moments.second = moments.second.slice_assign(range, second);
    }
    Ok((weights, moments, norms))
}
