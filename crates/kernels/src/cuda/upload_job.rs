//! Host values on their way through a page-locked buffer to the device.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use burn::tensor::TensorData;
use cudarc::driver::CudaStream;

use super::bridge::Lease;
use super::ffi::driver::hold_all_streams;
use super::staging::Staging;
use crate::base::error::{Error, Result};

/// Fewer bytes than this aren't worth a thread.
const LEAST_SHARE: usize = 1 << 20;
const MOST_THREADS: usize = 4;

pub(super) struct UploadJob {
    stream: Arc<CudaStream>,
    pub target: Arc<Lease>,
    stage: Stage,
}

enum Stage {
    Filling(Receiver<Result<Staging>>),
    Sent(Staging),
    Failed(Error),
    Settled,
}

impl UploadJob {
    /// Copying and freeing a batch of pictures takes as long as a compiled step, so other threads do it.
    pub fn start(
        data: TensorData,
        mut staging: Staging,
        stream: Arc<CudaStream>,
        target: Arc<Lease>,
    ) -> Result<Self> {
        let len = data.as_bytes().len();
        let (sender, receiver) = channel();
        let work = move || {
            let filled = staging.pinned().bytes().map(|to| copy(&mut to[..len], data.as_bytes()));
            // The batch may have been abandoned.
            let _ = sender.send(filled.map(|()| staging));
        };
        if len <= LEAST_SHARE {
            work();
        } else {
            let thread = thread::Builder::new().name("nilas-upload".into()).spawn(work);
            thread.map_err(|error| Error::Device(format!("no thread can start: {error}")))?;
        }
        Ok(Self { stream, target, stage: Stage::Filling(receiver) })
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.stage, Stage::Filling(_))
    }

    /// Queues the copy, once the buffer is full. [`settle`](Self::settle) reports a failure.
    pub fn send(&mut self) {
        let Stage::Filling(receiver) = &self.stage else { return };
        let send = || {
            let died = |_| Error::Device("the thread that staged a batch died".into());
            let mut staging = receiver.recv().map_err(died)??;
            staging.pinned().send(&self.stream, &self.target.memory)?;
            Ok(staging)
        };
        self.stage = send().map_or_else(Stage::Failed, Stage::Sent);
    }

    /// Orders all later work after the copy.
    pub fn settle(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.stage, Stage::Settled) {
            Stage::Sent(mut staging) => {
                self.stream.context().bind_to_thread()?;
                hold_all_streams(self.stream.context(), &staging.pinned().copied)
            }
            Stage::Failed(error) => Err(error),
            Stage::Filling(_) | Stage::Settled => Ok(()),
        }
    }
}

impl Drop for UploadJob {
    fn drop(&mut self) {
        // An abandoned copy mustn't land in memory that Burn has given to another tensor.
        let _ = self.settle();
    }
}

fn copy(to: &mut [u8], from: &[u8]) {
    let share = from.len().div_ceil(MOST_THREADS).max(LEAST_SHARE);
    let mut shares = to.chunks_mut(share).zip(from.chunks(share));
    thread::scope(|scope| {
        let own = shares.next();
        for (to, from) in shares {
            scope.spawn(|| to.copy_from_slice(from));
        }
        own.into_iter().for_each(|(to, from)| to.copy_from_slice(from));
    });
}
