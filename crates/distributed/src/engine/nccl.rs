//! NCCL, with a thread that follows its transfers for the watchdog.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::tensor::Device;
use nilas_core::internal::{PendingShards, ShardTransfer};
use nilas_core::{Pending, Result, Transfer};
use nilas_kernels::device::{Nccl, NcclProgress};

use super::frame;
use crate::lock;
use crate::watch::Watch;

pub(crate) struct WatchedNccl {
    nccl: Mutex<Nccl>,
    watch: Arc<Watch>,
    queued: Sender<NcclProgress>,
}

impl WatchedNccl {
    pub fn join(
        id: &[u8],
        [rank, ranks]: [usize; 2],
        device: &Device,
        watch: &Arc<Watch>,
    ) -> Result<Self> {
        let nccl = Nccl::join(id, rank, ranks, device)?;
        let (queued, to_follow) = channel::<NcclProgress>();
        let follower = Arc::clone(watch);
        // Not the watchdog's own thread, since a call into the driver can wait for a stuck GPU.
        crate::spawn("nccl", move || {
            for progress in to_follow {
                loop {
                    match progress.is_done() {
                        Ok(true) => break,
                        Ok(false) => std::thread::sleep(Duration::from_millis(10)),
                        Err(error) => return follower.record(error.into(), true),
                    }
                }
                let mut state = follower.state();
                state.on_device.pop_front();
                state.beats += 1;
            }
        })?;
        Ok(Self { nccl: Mutex::new(nccl), watch: Arc::clone(watch), queued })
    }

    /// It waits for all that the GPU has been given.
    pub fn exchange(&self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        // Left there after a failure, as the call is on the GPU.
        self.watch.state().on_device.push_back(purpose.to_owned());
        let all = frame::exchange(purpose, message, |own| {
            lock(&self.nccl).all_gather(own, || self.watch.check())
        })?;
        self.watch.state().on_device.pop_back();
        Ok(all)
    }

    pub fn start(&self, purpose: &str, transfers: Vec<Transfer>) -> Result<Pending> {
        self.watch.state().on_device.push_back(purpose.to_owned());
        let queued = lock(&self.nccl).start(
            transfers.into_iter().map(|transfer| (transfer.values, transfer.root)).collect(),
        )?;
        let _ = self.queued.send(queued.progress());
        Ok(Box::new(|| Ok(queued.finish()?)))
    }

    /// If runs of `group` ranks have no communicators yet: two identifiers, for all ranks to see.
    pub fn ids_for_groups(&self, group: usize) -> Result<Option<Vec<u8>>> {
        if lock(&self.nccl).has_groups(group) {
            return Ok(None);
        }
        Ok(Some([Nccl::new_id()?, Nccl::new_id()?].concat()))
    }

    /// Each communicator takes an identifier of its first rank.
    pub fn form_groups(&self, group: usize, rank: usize, ids: &[Vec<u8>]) -> Result<()> {
        let half = ids[rank].len() / 2;
        let own = [&ids[rank - rank % group][..half], &ids[rank % group][half..]];
        Ok(lock(&self.nccl).form_groups(group, rank, own)?)
    }

    pub fn start_sharded(
        &self,
        purpose: &str,
        group: usize,
        transfers: Vec<ShardTransfer>,
    ) -> Result<PendingShards> {
        self.watch.state().on_device.push_back(purpose.to_owned());
        let plain = |transfer| match transfer {
            ShardTransfer::AllGather(shard) => (shard, true),
            ShardTransfer::ReduceScatter(whole) => (whole, false),
        };
        let queued =
            lock(&self.nccl).start_sharded(group, transfers.into_iter().map(plain).collect())?;
        let _ = self.queued.send(queued.progress());
        Ok(Box::new(|| Ok(queued.finish()?)))
    }
}
