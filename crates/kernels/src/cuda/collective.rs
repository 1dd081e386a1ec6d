use std::collections::HashMap;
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
    /// For each size of group below all ranks, the communicator within it and the one across the groups.
    groups: HashMap<usize, [Communicator; 2]>,
    stream: Arc<CudaStream>,
    device: Device,
}

/// Transfers that are queued.
pub struct NcclTransfers {
    leases: Vec<Arc<Lease>>,
    /// What they read, where that isn't what they write.
    _inputs: Vec<Arc<Lease>>,
    progress: NcclProgress,
    device: Device,
}

/// Tells any thread whether some transfers are done.
#[derive(Clone)]
pub struct NcclProgress {
    done: Arc<CudaEvent>,
    /// Of every communicator. They share a stream, so a transfer that hangs holds up all later ones.
    healths: Vec<nccl::Health>,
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
        // NCCL takes the GPU whose context is current. Its few blocks go ahead of the many that wait.
        let stream = Gpu::of(device)?.context.new_stream_with_priority(-1)?;
        let communicator = Communicator::join(unique_id(id)?, rank, ranks, stream.clone())?;
        Ok(Self { communicator, groups: HashMap::new(), stream, device: device.clone() })
    }

    /// Queues for each tensor a copy of that root rank's values, or with no root, the sum over all
    /// ranks. They run beside a pass that goes on without a switch to Burn.
    pub fn start(&mut self, transfers: Vec<(Tensor<1>, Option<usize>)>) -> Result<NcclTransfers> {
        let (tensors, roots): (Vec<_>, Vec<_>) = transfers.into_iter().unzip();
        let (mut scope, leases) = self.borrow(tensors)?;
        let leases = leases.into_iter();
        let leases = leases.map(|lease| scope.writable(lease)).collect::<Result<Vec<_>>>()?;
        self.stream.wait(&scope.gpu.stream.record_event(None)?)?;
        for (lease, root) in leases.iter().zip(roots) {
            match root {
                None => self.communicator.all_reduce(&lease.buffer())?,
                Some(root) => self.communicator.broadcast(&lease.buffer(), root)?,
            }
        }
        let progress = self.progress()?;
        Ok(NcclTransfers { leases, _inputs: Vec::new(), progress, device: self.device.clone() })
    }

    fn borrow(&self, tensors: Vec<Tensor<1>>) -> Result<(StreamScope, Vec<Arc<Lease>>)> {
        tensors.iter().try_for_each(|tensor| check_device(&tensor.device(), &self.device))?;
        let mut scope = StreamScope::begin(&self.device)?;
        let tensors = tensors.into_iter().map(|tensor| AnyTensor::from(tensor).without_autodiff());
        scope.borrow(tensors.collect()).map(|leases| (scope, leases))
    }

    /// Follows all the transfers that have been queued so far.
    fn progress(&self) -> Result<NcclProgress> {
        let communicators = self.groups.values().flatten().chain([&self.communicator]);
        Ok(NcclProgress {
            done: Arc::new(self.stream.record_event(None)?),
            healths: communicators.map(Communicator::health).collect(),
        })
    }

    /// Whether [`start_sharded`](Self::start_sharded) can take this size of group.
    pub fn has_groups(&self, group: usize) -> bool {
        group == self.communicator.ranks || self.groups.contains_key(&group)
    }

    /// Joins this rank's run of `group` ranks, and then the ranks at its place in the other runs.
    pub fn form_groups(&mut self, group: usize, rank: usize, ids: [&[u8]; 2]) -> Result<()> {
        Gpu::of(&self.device)?;
        let join = |id, rank, ranks| Communicator::join(id, rank, ranks, self.stream.clone());
        let within = join(unique_id(ids[0])?, rank % group, group)?;
        let across = join(unique_id(ids[1])?, rank / group, self.communicator.ranks / group)?;
        self.groups.insert(group, [within, across]);
        Ok(())
    }

    /// Queues for each tensor marked `true` the gathering of its group's shards. For any other it
    /// queues the sum over all ranks, of which this one gets its shard.
    pub fn start_sharded(
        &mut self,
        group: usize,
        transfers: Vec<(Tensor<1>, bool)>,
    ) -> Result<NcclTransfers> {
        let (tensors, gathers): (Vec<_>, Vec<_>) = transfers.into_iter().unzip();
        let (mut scope, inputs) = self.borrow(tensors)?;
        let mut leases = Vec::new();
        for (input, &is_gather) in inputs.iter().zip(&gathers) {
            let len = input.buffer().len;
            let len = if is_gather { len * group } else { len / group };
            leases.push(scope.output([len].into(), input.tensor.dtype)?);
        }
        self.stream.wait(&scope.gpu.stream.record_event(None)?)?;
        let (within, mut across) = match self.groups.get_mut(&group) {
            Some([within, across]) => (within, Some(across)),
            None => (&mut self.communicator, None),
        };
        for ((input, output), is_gather) in inputs.iter().zip(&leases).zip(gathers) {
            if is_gather {
                within.gather_shards(&input.memory, &output.memory)?;
                continue;
            }
            within.reduce_scatter(&input.memory, &output.buffer())?;
            if let Some(across) = &mut across {
                across.all_reduce(&output.buffer())?;
            }
        }
        let progress = self.progress()?;
        Ok(NcclTransfers { leases, _inputs: inputs, progress, device: self.device.clone() })
    }

    /// All ranks' bytes, of which each has as many. It waits for the device, and calls `check`
    /// meanwhile.
    pub fn all_gather<E: From<Error>>(
        &mut self,
        own: &[u8],
        mut check: impl FnMut() -> std::result::Result<(), E>,
    ) -> std::result::Result<Vec<u8>, E> {
        let mut queue = || -> Result<_> {
            let from = self.stream.clone_htod(own)?;
            let mut to = self.stream.alloc_zeros::<u8>(own.len() * self.communicator.ranks)?;
            self.communicator.all_gather(&from, &mut to)?;
            Ok((to, self.progress()?))
        };
        let (all, progress) = queue()?;
        while !progress.is_done()? {
            check()?;
            std::thread::yield_now();
        }
        Ok(self.stream.clone_dtoh(&all).map_err(Error::from)?)
    }
}

fn unique_id(bytes: &[u8]) -> Result<UniqueId> {
    bytes.try_into().map(UniqueId).map_err(|_| Error::Invalid("this is no NCCL identifier".into()))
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
        self.healths.iter().try_for_each(|health| health.check()).map(|()| false)
    }
}
