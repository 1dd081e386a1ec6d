//! A tensor that a pass reads: an input or a parameter.

use burn::tensor::{FloatDType, Tensor};

use super::operation::{Backward, Forward, Operation, Properties, Twin};
use super::{Pass, Value};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::Dims;
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Leaf {
    /// Among the pass's tensors.
    pub index: usize,
    dtype: FloatDType,
}

impl Pass {
    /// Records a tensor that stays `f32`, or `f64` in a pass of that type.
    pub(super) fn parameter(&self, tensor: AnyTensor, dims: Dims) -> Value<'_> {
        self.leaf(tensor.cast(self.wide()), dims)
    }

    pub(super) fn leaf(&self, tensor: AnyTensor, dims: Dims) -> Value<'_> {
        let index = self.recording.borrow().leaves.len();
        let leaf = Leaf { index, dtype: tensor.dtype().into() };
        self.recording.borrow_mut().leaves.push(tensor);
        self.push(leaf, Vec::new(), dims)
    }
}

impl Operation for Leaf {
    fn properties(&self) -> Properties {
        Properties { work_per_value: 0, ..Properties::LINEAR }
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        twin.leaves[self.index].clone().cast(twin.wide).with_dims(twin.dims)
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        Ok(forward.leaves[self.index].clone())
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        backward.gradients.of_leaves[self.index] = Some(backward.dy.clone());
        Ok(())
    }
}
