//! Other axes for the same elements.

use burn::tensor::Tensor;

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::error::{Result, ensure};
use crate::base::geometry::volume;
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reshape;

impl Value<'_> {
    /// The same elements in the same order, under other axes.
    pub fn reshape(self, dims: [usize; 5]) -> Self {
        self.record(|from| {
            let count = dims.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
            ensure!(count == Some(volume(&from)), "can't reshape {from:?} to {dims:?}");
            Ok((Reshape, vec![], dims))
        })
    }
}

impl Operation for Reshape {
    fn properties(&self) -> Properties {
        Properties::LINEAR
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        twin.input(0).reshape(twin.dims)
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        Ok(forward.inputs[0].clone())
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        backward.add(0, backward.dy.clone())
    }
}
