//! Answers questions about GPUs in a build without the `cuda` feature.

use burn::tensor::{Device, Tensor};

use crate::error::{Error, Result};
use crate::gpu::{Description, Memory};

fn unavailable<T>() -> Result<T> {
    Err(Error::Unavailable(
        "no GPU can be used: this program was built without the `cuda` feature".into(),
    ))
}

pub fn count() -> Result<usize> {
    unavailable()
}

pub fn describe(_index: usize) -> Result<Description> {
    unavailable()
}

pub fn open(_index: usize) -> Result<Device> {
    unavailable()
}

pub fn wait(_device: &Device) -> Result<()> {
    Ok(())
}

pub fn memory(_device: &Device) -> Result<Option<Memory>> {
    Ok(None)
}

pub fn reset_memory_peak(_device: &Device) -> Result<()> {
    Ok(())
}

/// One rank's end of an NCCL communicator. It takes the `cuda` feature to make one.
pub struct Nccl(std::convert::Infallible);

impl Nccl {
    /// Checks that NCCL can be loaded.
    pub fn check() -> Result<()> {
        unavailable()
    }

    /// Makes the identifier that one rank hands to all the others.
    pub fn new_id() -> Result<Vec<u8>> {
        unavailable()
    }

    /// Joins the communicator, and returns when all ranks have.
    pub fn join(_id: &[u8], _rank: usize, _ranks: usize, _device: &Device) -> Result<Self> {
        unavailable()
    }

    /// Queues the sum over all ranks, in buckets of at most `bucket` elements.
    pub fn all_reduce(&mut self, _values: Tensor<1>, _bucket: usize) -> Result<Tensor<1>> {
        match self.0 {}
    }

    /// Queues a copy of the `root` rank's values to all ranks.
    pub fn broadcast(&mut self, _values: Tensor<1>, _root: usize) -> Result<Tensor<1>> {
        match self.0 {}
    }
}
