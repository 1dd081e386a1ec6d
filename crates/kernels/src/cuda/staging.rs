//! Page-locked host buffers, and the copies that wait in them.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, CudaStream};

use super::bridge::Lease;
use super::ffi::driver::hold_all_streams;
use super::ffi::pinned::Pinned;
use super::locks::lock;
use crate::base::error::Result;

/// Page-locking is slow and freeing waits for the device, so buffers go back to this pool.
pub(super) struct StagingPool {
    context: Arc<CudaContext>,
    spare: Mutex<Vec<Pinned>>,
}

pub(super) struct Staging {
    pool: &'static StagingPool,
    pinned: Option<Pinned>,
    bytes: usize,
}

impl StagingPool {
    pub fn new(context: Arc<CudaContext>) -> Self {
        Self { context, spare: Mutex::default() }
    }

    pub fn take(&'static self, bytes: usize) -> Result<Staging> {
        let capacity = bytes.next_power_of_two().max(4096);
        let mut spare = lock(&self.spare);
        let fits = |pinned: &Pinned| pinned.capacity() == capacity && pinned.copied.is_complete();
        let pinned = match spare.iter().position(fits) {
            Some(index) => spare.swap_remove(index),
            None => Pinned::new(&self.context, capacity)?,
        };
        Ok(Staging { pool: self, pinned: Some(pinned), bytes })
    }
}

impl Staging {
    pub fn pinned(&mut self) -> &mut Pinned {
        self.pinned.as_mut().expect("only dropping takes the buffer")
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        lock(&self.pool.spare).extend(self.pinned.take());
    }
}

pub(crate) struct PendingRead(pub(super) Staging);

impl PendingRead {
    pub fn wait(mut self) -> Result<Vec<f32>> {
        let len = self.0.bytes;
        Ok(bytemuck::pod_collect_to_vec(&self.0.pinned().bytes()?[..len]))
    }
}

/// Host values in a page-locked buffer, and the device memory that they are for.
pub(super) struct UploadJob {
    pub staging: Staging,
    pub target: Arc<Lease>,
    pub sent: bool,
}

impl UploadJob {
    pub fn send(&mut self, stream: &CudaStream) -> Result<()> {
        self.sent = true;
        self.staging.pinned().send(stream, &self.target.memory)
    }

    /// Orders all later work after the copy.
    pub fn settle(&mut self) -> Result<()> {
        let context = &self.staging.pool.context;
        context.bind_to_thread()?;
        hold_all_streams(context, &self.staging.pinned().copied)
    }
}

impl Drop for UploadJob {
    fn drop(&mut self) {
        // An abandoned copy mustn't land in memory that Burn has given to another tensor.
        if self.sent {
            let _ = self.settle();
        }
    }
}
