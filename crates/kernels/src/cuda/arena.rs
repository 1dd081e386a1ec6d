//! Memory that stays a graph's own, even while none of its buffers is using it.

use std::sync::{Arc, Mutex};

use burn::tensor::FloatDType;

use super::buffer::{Buffer, bytes};
use super::ffi::memory::DeviceSlice;
use super::gpu::Gpu;
use super::locks::lock;
use crate::base::error::Result;

/// Its clones are handles on the same memory.
#[derive(Clone)]
pub(super) struct Arena(Arc<Blocks>);

struct Blocks {
    gpu: &'static Gpu,
    all: Mutex<Vec<DeviceSlice>>,
    spare: Mutex<Vec<DeviceSlice>>,
}

/// Makes its block spare again when the last buffer on it goes.
struct Loan(Arena, DeviceSlice);

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.0.0.spare).push(self.1.clone());
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        // The blocks are freed in the order of another stream than the one that used them.
        let _ = self.gpu.stream.synchronize();
    }
}

impl Arena {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self(Arc::new(Blocks { gpu, all: Mutex::default(), spare: Mutex::default() }))
    }

    pub fn bytes(&self) -> usize {
        lock(&self.0.all).iter().map(DeviceSlice::bytes).sum()
    }

    /// Our main stream is being captured, so new memory comes in the order of the other.
    pub fn allocate(&self, len: usize, dtype: FloatDType) -> Result<Buffer> {
        let size = bytes(len, dtype).next_multiple_of(512);
        let mut spare = lock(&self.0.spare);
        let block = match spare.iter().rposition(|block| block.bytes() == size) {
            Some(index) => spare.swap_remove(index),
            None => {
                let memory = DeviceSlice::allocate(&self.0.gpu.upload_stream, size)?;
                lock(&self.0.all).push(memory.clone());
                memory
            }
        };
        let memory = block.part(0, bytes(len, dtype)).guarded(Loan(self.clone(), block));
        Ok(Buffer::new(memory, dtype))
    }

    /// Must precede the first use of new memory.
    pub fn await_memory(&self) -> Result<()> {
        Ok(self.0.gpu.upload_stream.synchronize()?)
    }
}
