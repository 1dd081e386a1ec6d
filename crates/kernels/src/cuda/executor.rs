//! Takes Burn's tensors into a pass on the GPU, and gives its results back.

use burn::tensor::{DType, Device, Shape};

use super::buffer::Buffer;
use super::engine::Cuda;
use super::scope::check_len;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::ALIGNMENT;
use crate::program::executor::{Executor, Outcome};
use crate::program::graph::Program;

impl Executor for Cuda {
    fn open(device: &Device) -> Result<Self> {
        Self::new(device)
    }

    fn import(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<Buffer>> {
        tensors.iter().try_for_each(|tensor| check_len(tensor.len()))?;
        Ok(self.scope.borrow(tensors)?.iter().map(|lease| lease.buffer()).collect())
    }

    /// All results share one of Burn's allocations, since each costs a round trip to its thread.
    fn export(&mut self, buffers: Vec<(Buffer, Shape)>) -> Result<Vec<AnyTensor>> {
        let room = |buffer: &Buffer| buffer.bytes().next_multiple_of(ALIGNMENT * size_of::<f32>());
        let bytes: usize = buffers.iter().map(|(buffer, _)| room(buffer)).sum();
        let whole = self.scope.output([bytes].into(), DType::U8)?;
        let mut targets = Vec::new();
        let mut parts = Vec::new();
        let mut offset = 0;
        for (buffer, shape) in &buffers {
            targets.push(whole.memory.part(offset, buffer.bytes()));
            parts.push((offset, shape.clone(), buffer.dtype.into()));
            offset += room(buffer);
        }
        self.scope.copy_all(buffers.iter().map(|(buffer, _)| &buffer.memory).zip(&targets))?;
        Ok(whole.parts(parts.into_iter()))
    }

    fn shortcut(
        &mut self,
        program: &Program,
        leaves: &[Buffer],
        tracked: &[bool],
    ) -> Result<Option<Outcome<Self>>> {
        self.replay(program, leaves, tracked)
    }
}
