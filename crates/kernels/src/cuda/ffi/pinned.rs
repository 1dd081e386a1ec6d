//! Page-locked host memory, which the GPU copies from and to while the host goes on.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};

use super::memory::DeviceSlice;
use crate::base::error::Result;

pub struct Pinned {
    pointer: *mut u8,
    capacity: usize,
    /// Follows the last copy. The host touches the memory only after it.
    pub copied: CudaEvent,
}

// SAFETY: the memory is owned, and reached only through `&mut self` or after `copied`.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &Arc<CudaContext>, capacity: usize) -> Result<Self> {
        let copied = context.new_event(None)?;
        context.bind_to_thread()?;
        // SAFETY: a context is current, and the new memory is `capacity` bytes long.
        let pointer = unsafe {
            let pointer = result::malloc_host(capacity, 0)?.cast::<u8>();
            pointer.write_bytes(0, capacity);
            pointer
        };
        Ok(Self { pointer, capacity, copied })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Waits for the last copy.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        self.copied.synchronize()?;
        // SAFETY: the memory is ours, initialized, and no copy is under way.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.pointer, self.capacity) })
    }

    /// Fills `to` from the start of this memory.
    pub fn send(&mut self, stream: &CudaStream, to: &DeviceSlice) -> Result<()> {
        let bytes = to.bytes();
        assert!(bytes <= self.capacity);
        // SAFETY: both ends hold `bytes`, and `copied` guards ours until the copy ends.
        unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.address, self.pointer.cast(), bytes, stream.cu_stream())
        }
        .result()?;
        Ok(self.copied.record(stream)?)
    }

    /// Copies all of `from` to the offset `at` in this memory.
    pub fn receive(&mut self, stream: &CudaStream, from: &DeviceSlice, at: usize) -> Result<()> {
        let (to, bytes) = (self.pointer.wrapping_add(at).cast(), from.bytes());
        assert!(at + bytes <= self.capacity);
        // SAFETY: both ends hold `bytes`, and `copied` guards ours until the copy ends.
        unsafe { sys::cuMemcpyDtoHAsync_v2(to, from.address, bytes, stream.cu_stream()) }
            .result()?;
        Ok(self.copied.record(stream)?)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.copied.synchronize().is_ok() {
            // SAFETY: the memory came from `malloc_host`, and no copy is under way.
            let _ = unsafe { result::free_host(self.pointer.cast()) };
        }
    }
}
