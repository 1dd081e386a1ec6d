//! Answers questions about GPUs in a build without the `cuda` feature.

use std::result::Result as Outcome;

use burn::tensor::kind::Autodiff;
use burn::tensor::{DType, Device, Shape, Tensor};

use crate::base::any_tensor::AnyTensor;
use crate::base::description::{Description, Memory};
use crate::base::error::{Error, Result};
use crate::base::installation::Finding;
use crate::base::layout::Layout;
use crate::base::report::Report;

/// Declares methods of a type that only the `cuda` feature can make, so that nothing can call them.
macro_rules! uncallable {
    ($(fn $name:ident $(<$generic:ident>)? ($($argument:tt)*) -> $result:ty;)*) => {
        $(#[allow(clippy::type_complexity)]
        pub fn $name $(<$generic>)? ($($argument)*) -> $result { unreachable!() })*
    };
}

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

pub fn wait(device: &Device) -> Result<()> {
    device.sync().map_err(Error::from_burn)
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
pub struct Nccl(());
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

    uncallable! {
        fn start(&mut self, _: Vec<(Tensor<1>, Option<usize>)>) -> Result<NcclTransfers>;
        fn has_groups(&self, _: usize) -> bool;
        fn form_groups(&mut self, _: usize, _: usize, _: [&[u8]; 2]) -> Result<()>;
        fn start_sharded(&mut self, _: usize, _: Vec<(Tensor<1>, bool)>) -> Result<NcclTransfers>;
        fn all_gather<E>(&mut self, _: &[u8], _: impl FnMut() -> Outcome<(), E>) -> Outcome<Vec<u8>, E>;
        fn progress(&self) -> NcclProgress;
        fn finish(self) -> Result<Vec<Tensor<1>>>;
        fn is_done(&self) -> Result<bool>;
    }
}

/// It takes the `cuda` feature to make one of these.
pub struct Recomputation(());

#[allow(missing_docs)] // Those of the real type apply.
impl Recomputation {
    pub fn new(_device: &Device) -> Option<Self> {
        None
    }

    uncallable! {
        fn first_pass<R>(&self, _: impl FnOnce() -> R) -> R;
        fn second_pass<R>(&self, _: impl FnOnce() -> R) -> R;
        fn backward<R>(&self, _: &[AnyTensor], _: impl FnOnce() -> R) -> Result<R>;
    }
}

/// What a recurrent layer computes in each time step.
#[derive(Clone, Copy)]
#[allow(missing_docs)] // Those of the real type apply.
pub enum Cell {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

/// Only a GPU runs a recurrent layer's loop as one operation.
pub fn recur(_: Cell, _is_reversed: bool, _: [AnyTensor; 5]) -> Option<Result<Vec<AnyTensor>>> {
    None
}

pub fn report(_device: &Device) -> Report {
    Report::default()
}

pub fn start_report(_device: &Device, _times_kernels: bool) {}

/// It takes the `cuda` feature to make one of these.
#[derive(Clone)]
pub struct Session(());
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

    pub fn of<const D: usize, K: Autodiff>(_tensor: &Tensor<D, K>) -> Option<Handle> {
        None
    }

    uncallable! {
        fn end(self) -> Result<()>;
        fn end_joined(self, _: &[Handle], _: &Layout) -> Result<Option<Tensor<1>>>;
        fn end_in_stages(self) -> Result<Option<Unfinished>>;
        fn record(self, _: &[Handle], _: &[Option<Handle>]) -> Result<Outcome<Recording, String>>;
        fn kind(&self) -> (Shape, DType);
        fn id(&self) -> u64;
        fn reads_held_tensor(&self) -> bool;
        fn difference(&self, _: &Recording) -> Option<&'static str>;
        fn replay(&self, _: &[Handle], _: Option<&Layout>)
            -> Result<((Vec<Option<AnyTensor>>, Option<Tensor<1>>), Unfinished)>;
        fn ready_after(&self, _: &Handle) -> usize;
        fn queue_until(&mut self, _: usize) -> Result<()>;
    }
}
