use burn::tensor::{DType, FloatDType};

use super::ffi::memory::{DeviceSlice, Pointer};

/// Dense elements in device memory, ours or Burn's.
#[derive(Clone)]
pub(crate) struct Buffer {
    pub(super) memory: DeviceSlice,
    pub(super) len: usize,
    pub(super) dtype: FloatDType,
}

impl Buffer {
    pub(super) fn new(memory: DeviceSlice, dtype: FloatDType) -> Self {
        Self { len: memory.bytes() / bytes(1, dtype), memory, dtype }
    }

    pub(super) fn part(&self, start: usize, len: usize) -> Self {
        Self::new(self.memory.part(bytes(start, self.dtype), bytes(len, self.dtype)), self.dtype)
    }

    pub(super) fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    pub(super) fn pointer(&self) -> Pointer<'_> {
        self.memory.pointer()
    }
}

pub(super) fn bytes(len: usize, dtype: FloatDType) -> usize {
    len * DType::from(dtype).size()
}

/// A null pointer for an operand that isn't there.
pub(super) fn pointer_or_null(buffer: Option<&Buffer>) -> Pointer<'_> {
    buffer.map(Buffer::pointer).unwrap_or_default()
}
