//! The state and the settings of a fused AdamW update.

use std::ops::Range;

use burn::tensor::Tensor;

use super::any_tensor::AnyTensor;

/// AdamW's running means of the gradient and of its square, as flat tensors.
#[derive(Clone, Debug)]
pub struct Moments {
    /// The mean of the gradient.
    pub first: Tensor<1>,
    /// The mean of its square.
    pub second: Tensor<1>,
}

/// The gradient of all of an update's parameters.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // There is one for each update.
pub enum Gradient {
    /// In one tensor.
    Flat(Tensor<1>),
    /// Each parameter's, where `None` counts as zeros. A GPU reads them where they are.
    Parts(Vec<Option<AnyTensor>>),
}

impl From<Tensor<1>> for Gradient {
    fn from(flat: Tensor<1>) -> Self {
        Self::Flat(flat)
    }
}

/// The coefficients of one parameter's update.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)] // `update.cu` declares the same fields.
pub struct AdamWRates {
    pub(crate) keep: f32,
    pub(crate) first_gain: f32,
    pub(crate) second_gain: f32,
    pub(crate) step_size: f32,
    pub(crate) second_correction: f32,
    pub(crate) eps: f32,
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

/// What an update does to the gradient, and with it.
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
    /// The loss scales that follow if the update is applied, and if it is skipped.
    #[doc(hidden)]
    pub next_scales: Option<[f32; 2]>,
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
            next_scales: None,
        }
    }

    /// The gradient's factor, given its squared norm after unscaling. Clips as PyTorch does.
    pub(crate) fn factor(&self, squared_norm: f32) -> f32 {
        self.unscale * (self.max_norm / (squared_norm.sqrt() + 1e-6)).min(1.0)
    }
}

/// From an engine: the new weights and moments, and the squared norms in its own form.
pub(crate) type Updated<Norms> = (Vec<AnyTensor>, Moments, Norms);
