//! Nearest-neighbour upsampling by 2 in space.

use burn::tensor::Tensor;

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::error::Result;
use crate::base::geometry::{Dims, View};
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Upsample {
    input: Dims,
}

impl Value<'_> {
    /// Doubles rows and columns by repeating each pixel.
    pub fn upsample(self) -> Self {
        self.record(|input @ [batch, frames, rows, columns, channels]| {
            Ok((Upsample { input }, vec![], [batch, frames, 2 * rows, 2 * columns, channels]))
        })
    }
}

impl Operation for Upsample {
    fn properties(&self) -> Properties {
        Properties { is_cheap: true, ..Properties::LINEAR }
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        plain_upsample(twin.input(0))
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        forward.engine.gather(&forward.inputs[0], View::doubled(self.input))
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let dx = backward.engine.sum_quads(backward.dy, self.input)?;
        backward.add(0, dx)
    }
}

pub(super) fn plain_upsample(x: Tensor<5>) -> Tensor<5> {
    let dims @ [batch, frames, rows, columns, channels] = x.dims();
    x.reshape([batch * frames * rows, 1, columns, 1, channels])
        .expand(View::doubled(dims).dims)
        .reshape([batch, frames, 2 * rows, 2 * columns, channels])
}
