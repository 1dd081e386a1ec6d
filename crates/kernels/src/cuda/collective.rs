use std::sync::Arc;

use burn::tensor::{Device, Tensor};
use cudarc::driver::{CudaEvent, CudaStream};

use super::bridge::Lease;
use super::ffi::nccl::{self, Communicator, UniqueId};
use super::gpu::Gpu;
use super::scope::StreamScope;
use crate::base::any_tensor::{AnyTensor, check_device};
use crate::base::error::{Error, Result};

/// One rank's end of an NCCL communicator. Its transfers run on a stream of their own.
pub struct Nccl {
    communicator: Communicator,
    stream: Arc<CudaStream>,
    device: Device,
}

/// Transfers that are queued.
pub struct NcclTransfers {
    leases: Vec<Arc<Lease>>,
    progress: NcclProgress,
    device: Device,
}

/// Tells any thread whether some transfers are done.
#[derive(Clone)]
pub struct NcclProgress {
    done: Arc<CudaEvent>,
    health: nccl::Health,
}

impl Nccl {
    /// Checks that NCCL can be loaded.
    pub fn check() -> Result<()> {
        nccl::load()
    }

    /// Makes the identifier that one rank hands to all the others.
    pub fn new_id() -> Result<Vec<u8>> {
        Ok(nccl::unique_id()?.0.to_vec())
    }

    /// Joins the communicator, and returns when all ranks have.
    pub fn join(id: &[u8], rank: usize, ranks: usize, device: &Device) -> Result<Self> {
        let id = id.try_into().map_err(|_| Error::Invalid("this is no NCCL identifier".into()))?;
        // NCCL takes the GPU whose context is current. Its few blocks go ahead of the many that wait.
        let stream = Gpu::of(device)?.context.new_stream_with_priority(-1)?;
        let communicator = Communicator::join(UniqueId(id), rank, ranks)?;
        Ok(Self { communicator, stream, device: device.clone() })
    }

    /// Queues for each tensor a copy of that root rank's values, or with no root, the sum over all
    /// ranks. They run beside a pass that goes on without a switch to Burn.
    pub fn start(&mut self, transfers: Vec<(Tensor<1>, Option<usize>)>) -> Result<NcclTransfers> {
        let (tensors, roots): (Vec<_>, Vec<_>) = transfers.into_iter().unzip();
        tensors.iter().try_for_each(|tensor| check_device(&tensor.device(), &self.device))?;
        let mut scope = StreamScope::begin(&self.device)?;
        let tensors = tensors.into_iter().map(|tensor| AnyTensor::from(tensor).without_autodiff());
        let leases = scope.borrow(tensors.collect())?.into_iter();
        let leases = leases.map(|lease| scope.writable(lease)).collect::<Result<Vec<_>>>()?;
        self.stream.wait(&scope.gpu.stream.record_event(None)?)?;
        for (lease, root) in leases.iter().zip(roots) {
            let dtype = lease.tensor.dtype.into();
            match root {
                None => self.communicator.all_reduce(&self.stream, &lease.memory, dtype)?,
                Some(root) => {
                    self.communicator.broadcast(&self.stream, &lease.memory, dtype, root)?
                }
            }
        }
        let done = Arc::new(self.stream.record_event(None)?);
        let health = self.communicator.health();
        Ok(NcclTransfers {
            leases,
            progress: NcclProgress { done, health },
            device: self.device.clone(),
        })
    }

    /// All ranks' bytes, of which each has as many. It waits for the device, and calls `check`
    /// meanwhile.
    pub fn all_gather<E: From<Error>>(
        &mut self,
        own: &[u8],
        mut check: impl FnMut() -> std::result::Result<(), E>,
    ) -> std::result::Result<Vec<u8>, E> {
        let mut queue = || -> Result<_> {
            let stream = &self.stream;
            let communicator = &mut self.communicator;
            let from = stream.clone_htod(own)?;
            let mut to = stream.alloc_zeros::<u8>(own.len() * communicator.ranks)?;
            communicator.all_gather(stream, &from, &mut to)?;
            let done = Arc::new(stream.record_event(None)?);
            Ok((to, NcclProgress { done, health: communicator.health() }))
        };
        let (all, progress) = queue()?;
        while !progress.is_done()? {
            check()?;
            std::thread::yield_now();
        }
        Ok(self.stream.clone_dtoh(&all).map_err(Error::from)?)
    }
}

impl NcclTransfers {
    /// For a watchdog.
    pub fn progress(&self) -> NcclProgress {
        self.progress.clone()
    }

    /// The results. Operations on them are ordered after the transfers; the host doesn't wait.
    pub fn finish(self) -> Result<Vec<Tensor<1>>> {
        let scope = StreamScope::begin(&self.device)?;
        scope.gpu.stream.wait(&self.progress.done)?;
        drop(scope);
        Ok(self.leases.iter().map(|lease| lease.whole().0).collect())
    }
}

impl NcclProgress {
    /// Fails once NCCL has met an error, such as a lost connection, or the device a fault.
    pub fn is_done(&self) -> Result<bool> {
        self.done.context().bind_to_thread()?;
        if super::ffi::driver::is_done(&self.done)? {
            return Ok(true);
        }
        self.health.check().map(|()| false)
    }
}
