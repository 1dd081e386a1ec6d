use std::ops::Range;

use burn::tensor::{DType, Tensor};

use crate::AnyTensor;
use crate::device::{Layout, Readback};
use crate::error::{Result, ensure};
use crate::route::Route;

/// AdamW's running means of the gradient and of its square, as flat tensors.
#[derive(Clone, Debug)]
pub struct Moments {
    /// The mean of the gradient.
    pub first: Tensor<1>,
    /// The mean of its square.
    pub second: Tensor<1>,
}

/// The coefficients of one parameter's update.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)] // `update.cu` declares the same fields.
pub struct AdamWRates {
    keep: f32,
    first_gain: f32,
    second_gain: f32,
    step_size: f32,
    second_correction: f32,
    eps: f32,
}

impl AdamWRates {
    /// The coefficients for a parameter's `step`-th update, counted from 1.
    pub fn new(lr: f64, betas: (f64, f64), eps: f64, weight_decay: f64, step: u64) -> Self {
        let correction = |beta: f64| 1.0 - beta.powf(step as f64);
        Self {
            keep: (1.0 - lr * weight_decay) as f32,
            first_gain: (1.0 - betas.0) as f32,
            second_gain: (1.0 - betas.1) as f32,
            step_size: (lr / correction(betas.0)) as f32,
            second_correction: correction(betas.1).sqrt().recip() as f32,
            eps: eps as f32,
        }
    }

    #[inline(always)]
    pub(crate) fn apply(&self, weight: &mut f32, gradient: f32, first: &mut f32, second: &mut f32) {
        *first += (gradient - *first) * self.first_gain;
        *second += (gradient * gradient - *second) * self.second_gain;
        let spread = second.sqrt() * self.second_correction + self.eps;
        *weight = *weight * self.keep - self.step_size * *first / spread;
    }
}

/// What [`adamw`] does to the gradient, and with it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdamWStep {
    /// Each parameter's coefficients. `None` leaves a parameter and its moments as they are.
    pub rates: Vec<Option<AdamWRates>>,
    /// Multiplies the gradient first: one over the loss scale and the number of samples.
    pub unscale: f32,
    /// The gradient is shrunk to this global norm if it is longer.
    pub max_norm: f32,
    /// Each of its values is then kept within this distance of 0.
    pub max_value: f32,
    /// The parameters to update, which are those that the moments are laid out for. The whole
    /// gradient is checked and clipped all the same.
    pub shard: Range<usize>,
}

impl AdamWStep {
    /// A step that neither unscales nor clips.
    pub fn new(rates: Vec<Option<AdamWRates>>) -> Self {
        Self {
            shard: 0..rates.len(),
            rates,
            unscale: 1.0,
            max_norm: f32::INFINITY,
            max_value: f32::INFINITY,
        }
    }

    /// The gradient's factor, given its squared norm after unscaling. Clips as PyTorch does.
    pub(crate) fn factor(&self, squared_norm: f32) -> f32 {
        self.unscale * (self.max_norm / (squared_norm.sqrt() + 1e-6)).min(1.0)
    }
}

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
}

/// Unscales, checks and clips a flat gradient and applies PyTorch's AdamW to all `weights`.
///
/// The device itself decides whether the gradient is finite, so the host doesn't wait.
pub fn adamw(
    layout: &Layout,
    weights: Vec<AnyTensor>,
    gradient: Tensor<1>,
    moments: Moments,
    step: &AdamWStep,
) -> Result<AdamWUpdate> {
    let device = gradient.device();
    layout.check_parts(weights.iter().map(Some), &device)?;
    let (rates, count, shard) = (step.rates.len(), weights.len(), &step.shard);
    ensure!(rates == count, "{rates} rates for {count} parameters");
    ensure!(weights.get(shard.clone()).is_some(), "the shard {shard:?} of {count} parameters");
    layout.check_flat(&gradient, &device)?;
    let of_shard = layout.part(shard.clone());
    for flat in [&moments.first, &moments.second] {
        of_shard.check_flat(flat, &device)?;
    }
    ensure!(step.max_value > 0.0, "gradients can't be clipped to {}", step.max_value);
    for dtype in weights.iter().map(AnyTensor::dtype).chain([layout.dtype]) {
        ensure!(dtype == DType::F32, "AdamW needs f32 weights, not {dtype:?}");
    }
    let weights = weights[shard.clone()].iter().cloned().map(AnyTensor::without_autodiff).collect();
    match Route::of(&device) {
        Route::Cpu => crate::cpu::adamw(layout, weights, gradient, moments, step),
        #[cfg(feature = "cuda")]
        Route::Cuda => crate::cuda::adamw(layout, weights, gradient, moments, step),
        Route::Plain => plain(layout, weights, gradient, moments, step),
    }
}

/// The sum of each tensor's squared values. It waits for the device.
pub fn squared_norms<'a>(tensors: impl IntoIterator<Item = &'a AnyTensor>) -> Result<Vec<f64>> {
    let tensors: Vec<_> = tensors.into_iter().cloned().map(AnyTensor::widen).collect();
    let on_cpu = |tensor: &AnyTensor| {
        tensor.dtype() == DType::F32 && Route::of(&tensor.device()) == Route::Cpu
    };
    if tensors.iter().all(on_cpu) {
        return tensors
            .into_iter()
            .map(|tensor| tensor.read(|values| crate::cpu::squared_norm(values, 1.0)))
            .collect();
    }
    Readback::start(tensors.into_iter().map(|tensor| tensor.flatten().square().sum()).collect())?
        .wait()
}

fn plain(
    layout: &Layout,
    mut weights: Vec<AnyTensor>,
    gradient: Tensor<1>,
    mut moments: Moments,
    step: &AdamWStep,
) -> Result<AdamWUpdate> {
    let whole = |index: usize| gradient.clone().slice([layout.ranges[index].clone()]);
    let norm = |index| (whole(index) * step.unscale).square().sum();
    let mut norms = Readback::start((0..step.rates.len()).map(norm).collect())?.wait()?;
    let layout = layout.part(step.shard.clone());
    let part = |flat: &Tensor<1>, index: usize| flat.clone().slice([layout.ranges[index].clone()]);
    let total = norms.iter().sum::<f64>() as f32;
    norms.push(total.into());
    for (index, rates) in step.rates[step.shard.clone()].iter().enumerate() {
        let Some(rates) = rates.filter(|_| total.is_finite()) else { continue };
        let most = step.max_value.min(f32::MAX);
        let gradient = (whole(step.shard.start + index) * step.factor(total)).clamp(-most, most);
        let (first, second) = (part(&moments.first, index), part(&moments.second, index));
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
    Ok(AdamWUpdate { weights, moments, squared_norms: Readback::ready(norms) })
}
