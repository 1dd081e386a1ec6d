//! The sum of two values.

use burn::tensor::Tensor;

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::error::{Result, ensure};
use crate::base::geometry::Dims;
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Add;

impl std::ops::Add for Value<'_> {
    type Output = Self;

    /// Adds two values of one shape. A convolution on the left takes the sum into its own last step.
    fn add(self, other: Self) -> Self {
        let operand = |dims: Dims| {
            ensure!(dims == other.dims(), "can't add {dims:?} and {:?}", other.dims());
            other.id_in(self.pass())
        };
        if let Ok(residual) = operand(self.dims())
            && let Some(fused) = self.conv_with_residual(residual)
        {
            return fused;
        }
        self.record(|dims| Ok((Add, vec![operand(dims)?], dims)))
    }
}

impl Operation for Add {
    fn properties(&self) -> Properties {
        Properties::LINEAR
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        twin.round(twin.input(0) + twin.input(1))
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        forward.engine.add(&forward.inputs[0], &forward.inputs[1])
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        for position in [1, 0] {
            if backward.needs(position) {
                backward.add(position, backward.dy.clone())?;
            }
        }
        Ok(())
    }
}
