//! Rounds an input to the type that the pass computes in.

use burn::tensor::{FloatDType, Tensor};

use super::operation::{Backward, Forward, Operation, Properties, Twin};
use super::{Pass, Value};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cast {
    from: FloatDType,
}

impl Pass {
    /// Brings a tensor into the pass.
    pub fn input(&self, tensor: Tensor<5>) -> Value<'_> {
        let dims = tensor.dims();
        let mut tensor = AnyTensor::from(tensor);
        // Engines convert only between `f32` and one other type.
        if tensor.dtype() != self.dtype.into() {
            tensor = tensor.cast(self.wide());
        }
        let cast = Cast { from: tensor.dtype().into() };
        self.push(cast, vec![self.leaf(tensor, dims).id], dims)
    }
}

impl Operation for Cast {
    fn properties(&self) -> Properties {
        Properties::LINEAR
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        twin.round(twin.input(0))
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        forward.engine.cast(&forward.inputs[0], forward.dtype)
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let dx = backward.engine.cast(backward.dy, self.from)?;
        backward.add(0, dx)
    }
}
