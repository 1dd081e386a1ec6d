//! Answers questions about GPUs in a build without the `cuda` feature.

use burn::tensor::{Device, Tensor};

use crate::base::any_tensor::AnyTensor;
use crate::base::description::{Description, Memory};
use crate::base::error::{Error, Result};
use crate::base::installation::Finding;
use crate::base::report::Report;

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

pub fn installed() -> Vec<Finding> {
    vec![Finding::new("Build", unavailable())]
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

    pub fn has_groups(&self, _: usize) -> bool {
        match self.0 {}
    }

    pub fn form_groups(&mut self, _: usize, _: usize, _: [&[u8]; 2]) -> Result<()> {
        match self.0 {}
    }

    pub fn start_sharded(&mut self, _: usize, _: Vec<(Tensor<1>, bool)>) -> Result<NcclTransfers> {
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

pub fn install_fuser() {}

/// It takes the `cuda` feature to make one of these.
pub struct Recomputation(std::convert::Infallible);

#[allow(missing_docs)] // Those of the real type apply.
impl Recomputation {
    pub fn new(_device: &Device) -> Option<Self> {
        None
    }

    pub fn first_pass<R>(&self, _: impl FnOnce() -> R) -> R {
        match self.0 {}
    }

    pub fn second_pass<R>(&self, _: impl FnOnce() -> R) -> R {
        match self.0 {}
    }

    pub fn backward<R>(&self, _: &[AnyTensor], _: impl FnOnce() -> R) -> Result<R> {
        match self.0 {}
    }
}

pub fn report(_device: &Device) -> Report {
    Report::default()
}

pub fn start_report(_device: &Device, _times_kernels: bool) {}

/// It takes the `cuda` feature to make one of these.
#[derive(Clone)]
pub struct Session(std::convert::Infallible);
pub use {Session as Handle, Session as Recording, Session as Unfinished};

impl Session {
    pub fn begin(_device: &Device, _records: bool) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn begin_implicit() {}

    pub fn end_implicit(_device: &Device) -> Result<()> {
        Ok(())
    }

    pub fn mark_scope(_entered: Option<crate::base::autocast::Autocast>) {}

    pub fn note_gpu(_gpu: usize) {}

    pub fn is_open(_device: &Device) -> bool {
        false
    }

    pub fn end(self) -> Result<()> {
        match self.0 {}
    }

    pub fn record(
        self,
        _: &[Handle],
        _: &[Option<Handle>],
    ) -> Result<std::result::Result<Recording, String>> {
        match self.0 {}
    }

    pub fn of<const D: usize, K: burn::tensor::kind::Autodiff>(
        _tensor: &Tensor<D, K>,
    ) -> Option<Handle> {
        None
    }

    pub fn kind(&self) -> (burn::tensor::Shape, burn::tensor::DType) {
        match self.0 {}
    }

    pub fn id(&self) -> u64 {
        match self.0 {}
    }

    pub fn reads_held_tensor(&self) -> bool {
        match self.0 {}
    }

    pub fn difference(&self, _later: &Recording) -> Option<&'static str> {
        match self.0 {}
    }

    #[allow(clippy::type_complexity)]
    pub fn replay(
        &self,
        _: &[Handle],
        _: Option<&crate::base::layout::Layout>,
    ) -> Result<((Vec<Option<AnyTensor>>, Option<Tensor<1>>), Unfinished)> {
        match self.0 {}
    }

    pub fn end_in_stages(self) -> Result<Option<Unfinished>> {
        match self.0 {}
    }

    pub fn ready_after(&self, _: &Handle) -> usize {
        match self.0 {}
    }

    pub fn queue_until(&mut self, _end: usize) -> Result<()> {
        match self.0 {}
    }
}
