//! Answers questions about GPUs in a build without the `cuda` feature.

use burn::tensor::{Device, Tensor};

use crate::base::any_tensor::AnyTensor;
use crate::base::description::{Description, Memory};
use crate::base::error::{Error, Result};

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

/// Only on a GPU is there a quicker way to drop many tensors.
pub fn drop_all(_tensors: Vec<AnyTensor>) {}

/// It takes the `cuda` feature to make one of these.
#[derive(Clone)]
pub struct Nccl(std::convert::Infallible);
pub use {Nccl as NcclProgress, Nccl as NcclTransfers};

#[allow(missing_docs)] // Those of the real types apply.
impl Nccl {
    pub fn check() -> Result<()> {
        unavailable()
    }

    pub fn new_id() -> Result<Vec<u8>> {
        unavailable()
    }

    pub fn join(_id: &[u8], _rank: usize, _ranks: usize, _device: &Device) -> Result<Self> {
        unavailable()
    }

    pub fn start(&mut self, _: Vec<(Tensor<1>, Option<usize>)>) -> Result<NcclTransfers> {
        match self.0 {}
    }

    pub fn all_gather<E>(
        &mut self,
        _: &[u8],
        _: impl FnMut() -> std::result::Result<(), E>,
    ) -> std::result::Result<Vec<u8>, E> {
        match self.0 {}
    }

    pub fn progress(&self) -> NcclProgress {
        match self.0 {}
    }

    pub fn finish(self) -> Result<Vec<Tensor<1>>> {
        match self.0 {}
    }

    pub fn is_done(&self) -> Result<bool> {
        match self.0 {}
    }
}
