//! A rank's engines, under its watchdog.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use burn::tensor::{Tensor, TensorData};
use nilas_core::internal::{PendingShards, ShardTransfer};
use nilas_core::{Activity, Collective, Error, Pending, Result, Transfer};

use crate::engine::comm_thread::CommThread;
use crate::engine::nccl::WatchedNccl;
use crate::watch::Watch;

/// A job of one has no engine.
pub(crate) struct Links {
    pub ranks: usize,
    pub local_rank: usize,
    pub watch: Arc<Watch>,
    /// For messages, and for tensors unless there is NCCL.
    pub comm_thread: Option<Arc<CommThread>>,
    pub nccl: Option<WatchedNccl>,
}

impl Watch {
    /// Does `work`, which waits for peers. Its failure is the job's.
    pub fn attend<T>(
        &self,
        purpose: &str,
        calls: usize,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut state = self.state();
        state.awaited = Some(purpose.to_owned());
        state.calls += calls as u64;
        state.beats += 1;
        drop(state);
        let outcome = self.check().and_then(|()| work()).or_else(|error| {
            self.record(error.clone(), false);
            self.check().and(Err(error))
        });
        let mut state = self.state();
        state.awaited = None;
        state.beats += 1;
        outcome
    }

    /// What a communication thread brings, unless the job fails first.
    pub fn receive<T>(&self, arrival: &Receiver<T>) -> Result<T> {
        loop {
            match arrival.recv_timeout(Duration::from_millis(50)) {
                Ok(value) => return Ok(value),
                Err(RecvTimeoutError::Timeout) => self.check()?,
                Err(RecvTimeoutError::Disconnected) => {
                    return self.check().and(Err(Error::failed("the engine has stopped")));
                }
            }
        }
    }
}

impl Collective for Links {
    fn rank(&self) -> usize {
        self.watch.rank
    }

    fn world_size(&self) -> usize {
        self.ranks
    }

    fn local_rank(&self) -> usize {
        self.local_rank
    }

    fn exchange(&self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.watch.attend(purpose, 1, || match (&self.comm_thread, &self.nccl) {
            (Some(comm_thread), _) => {
                let purpose = purpose.to_owned();
                let message = message.to_vec();
                self.watch
                    .receive(&comm_thread.send(move |engine| engine.exchange(&purpose, &message)))
            }
            (None, Some(nccl)) => nccl.exchange(purpose, message),
            (None, None) => Ok(vec![message.to_vec()]),
        })
    }

    fn start(&self, purpose: &str, transfers: Vec<Transfer>) -> Result<Pending> {
        self.watch.attend(purpose, transfers.len(), || match (&self.comm_thread, &self.nccl) {
            (_, Some(nccl)) if !transfers.is_empty() => nccl.start(purpose, transfers),
            (Some(comm_thread), _) => {
                let sent =
                    transfers.into_iter().map(|transfer| comm_thread.transfer(purpose, transfer));
                let sent = sent.collect::<Result<Vec<_>>>()?;
                let watch = Arc::clone(&self.watch);
                let purpose = purpose.to_owned();
                Ok(Box::new(move || {
                    watch.attend(&purpose, 0, || {
                        sent.into_iter()
                            .map(|(arrival, place)| watch.receive(&arrival).map(place))
                            .collect()
                    })
                }))
            }
            (None, _) => {
                Ok(Box::new(|| Ok(transfers.into_iter().map(|transfer| transfer.values).collect())))
            }
        })
    }

    fn start_sharded(
        &self,
        purpose: &str,
        group: usize,
        transfers: Vec<ShardTransfer>,
    ) -> Result<PendingShards> {
        if let Some(nccl) = &self.nccl {
            if let Some(ids) = nccl.ids_for_groups(group)? {
                let ids = self.exchange("NCCL's groups", &ids)?;
                self.watch
                    .attend("NCCL's groups", 1, || nccl.form_groups(group, self.rank(), &ids))?;
            }
            return self.watch.attend(purpose, transfers.len(), || {
                nccl.start_sharded(purpose, group, transfers)
            });
        }
        let comm_thread = self
            .comm_thread
            .as_ref()
            .ok_or_else(|| Error::failed("one rank has nobody to share with"))?;
        let sent = self.watch.attend(purpose, transfers.len(), || {
            transfers
                .into_iter()
                .map(|transfer| comm_thread.transfer_shards(purpose, group, transfer))
                .collect::<Result<Vec<_>>>()
        })?;
        let (watch, purpose) = (Arc::clone(&self.watch), purpose.to_owned());
        Ok(Box::new(move || {
            let receive = |(arrival, device): (Receiver<TensorData>, _)| {
                let data = watch.receive(&arrival)?;
                let dtype = data.dtype();
                Ok(Tensor::from_data(data, (&device, dtype)))
            };
            watch.attend(&purpose, 0, || sent.into_iter().map(receive).collect())
        }))
    }

    fn note(&self, activity: Option<Activity>) {
        let mut state = self.watch.state();
        state.activity = activity;
        state.beats += 1;
    }

    fn abort(&self, error: Error) -> Error {
        self.watch.fail(error)
    }
}
