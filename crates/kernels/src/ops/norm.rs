//! An RMS norm over each pixel's channels, with or without SiLU after it.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::error::{Result, ensure};
use crate::engine::{Engine, NormForm};

/// Takes the input and gamma.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Norm {
    silu: bool,
    /// The bits of [`NormForm::added_to_squares`], so that nodes can be hashed.
    added_to_squares: u32,
}

impl Value<'_> {
    /// `x / max(|x|, 1e-12) · √channels · gamma` over each pixel's channels.
    pub fn norm<const D: usize>(self, gamma: Tensor<D>) -> Self {
        self.normalize(gamma, 0.0, false)
    }

    /// [`norm`](Self::norm), then SiLU, in one pass over the memory.
    pub fn norm_silu<const D: usize>(self, gamma: Tensor<D>) -> Self {
        self.normalize(gamma, 0.0, true)
    }

    /// `x / √(mean(x²) + epsilon) · gamma` over each pixel's channels, as Burn's `RmsNorm`.
    pub fn rms_norm<const D: usize>(self, gamma: Tensor<D>, epsilon: f64) -> Self {
        self.normalize(gamma, epsilon, false)
    }

    fn normalize<const D: usize>(self, gamma: Tensor<D>, epsilon: f64, silu: bool) -> Self {
        self.record(|dims| {
            ensure!(epsilon >= 0.0, "a norm's epsilon must be at least 0, not {epsilon}");
            let added_to_squares = ((epsilon * dims[4] as f64) as f32).to_bits();
            let gamma = self.per_channel("gamma", gamma, dims[4])?;
            Ok((Norm { silu, added_to_squares }, vec![gamma], dims))
        })
    }
}

impl Norm {
    fn form(&self) -> NormForm {
        NormForm { added_to_squares: f32::from_bits(self.added_to_squares), silu: self.silu }
    }
}

impl Operation for Norm {
    fn properties(&self) -> Properties {
        Properties { needs_first_input: true, is_cheap: true, ..Properties::LINEAR }
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        let squares = twin.input(0).square().sum_dim(4) + self.form().added_to_squares;
        let length = squares.clamp_min(1e-24).sqrt();
        let normed = twin.input(0) / length * twin.input(1) * (twin.dims[4] as f64).sqrt();
        twin.round(if self.silu { silu(normed) } else { normed })
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        let gamma = &forward.inputs[1];
        forward.saved.push(gamma.clone());
        forward.engine.norm(&forward.inputs[0], gamma, self.form())
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let x = backward.first_input()?;
        let gamma = &backward.saved[0];
        let earlier = backward.take_earlier(0);
        let (dx, d_gamma, channel_sums) = backward.engine.norm_gradients(
            backward.dy,
            &x,
            gamma,
            earlier.as_ref(),
            self.form(),
        )?;
        backward.add(0, dx)?;
        backward.offer_channel_sums(0, channel_sums);
        backward.add(1, d_gamma)
    }
}
