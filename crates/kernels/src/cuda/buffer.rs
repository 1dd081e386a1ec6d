use std::sync::Arc;

use burn::backend::TensorMetadata;
use burn::tensor::{DType, FloatDType};

use super::bridge::Lease;
use super::ffi::Address;

/// Dense elements in device memory, ours or Burn's.
#[derive(Clone)]
pub(crate) struct Buffer {
    pub(super) address: Address,
    pub(super) len: usize,
    pub(super) dtype: FloatDType,
    _owner: Arc<dyn Send + Sync>,
}

impl Buffer {
    pub(super) fn new(
        address: Address,
        len: usize,
        dtype: FloatDType,
        owner: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { address, len, dtype, _owner: owner }
    }

    pub(super) fn leased(lease: Arc<Lease>) -> Self {
        Self::new(
            lease.address,
            lease.tensor.shape().num_elements(),
            lease.tensor.dtype.into(),
            lease,
        )
    }

    pub(super) fn part(&self, start: usize, len: usize) -> Self {
        Self { address: self.address_of(start), len, ..self.clone() }
    }

    pub(super) fn address_of(&self, element: usize) -> Address {
        self.address + bytes(element, self.dtype) as Address
    }

    pub(super) fn bytes(&self) -> usize {
        bytes(self.len, self.dtype)
    }
}

pub(super) fn bytes(len: usize, dtype: FloatDType) -> usize {
    len * DType::from(dtype).size()
}

/// A null address for an operand that isn't there.
pub(super) fn address_or_null(buffer: Option<&Buffer>) -> Address {
    buffer.map_or(0, |buffer| buffer.address)
}
