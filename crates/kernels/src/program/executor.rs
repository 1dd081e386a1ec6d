//! How Burn's tensors get to an engine and back.

use burn::tensor::{Device, Shape};

use super::graph::Program;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::engine::Engine;

/// Gradients, of which `None` is one that nothing fed.
pub(crate) type Slots<T> = Vec<Option<T>>;

/// A backward pass: from the outputs' gradients to the leaves'.
pub(crate) type Differentiate<E> = Box<
    dyn FnMut(&mut E, Slots<<E as Engine>::Buffer>) -> Result<Slots<<E as Engine>::Buffer>> + Send,
>;

/// A forward pass's outputs, and its backward pass.
pub(crate) type Outcome<E> = (Vec<<E as Engine>::Buffer>, Differentiate<E>);

pub(crate) trait Executor: Engine {
    /// Takes the device. Burn's later work on it is ordered after ours when the engine is dropped.
    fn open(device: &Device) -> Result<Self>;
    fn import(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<Self::Buffer>>;
    fn export(&mut self, buffers: Vec<(Self::Buffer, Shape)>) -> Result<Vec<AnyTensor>>;

    /// Runs a whole program, if the engine has a quicker way than operation by operation.
    fn shortcut(
        &mut self,
        _: &Program,
        _leaves: &[Self::Buffer],
        _tracked: &[bool],
    ) -> Result<Option<Outcome<Self>>> {
        Ok(None)
    }
}
