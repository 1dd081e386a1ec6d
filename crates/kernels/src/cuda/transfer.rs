//! Copies through page-locked buffers.

use std::sync::{Arc, Mutex};

use burn::tensor::{Device, TensorData};

use super::Stretch;
use super::bridge::{self, Lease};
use super::buffer::Buffer;
use super::ffi::driver::hold_all_streams;
use super::ffi::pinned::Pinned;
use super::gpu::{Gpu, lock};
use crate::AnyTensor;
use crate::error::Result;

/// Page-locking is slow and freeing waits for the device, so buffers go back to a pool.
struct Staging {
    gpu: &'static Gpu,
    pinned: Option<Pinned>,
    bytes: usize,
}

impl Staging {
    fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let capacity = bytes.next_power_of_two().max(4096);
        let mut spare = lock(&gpu.spare_pinned);
        let pinned = match spare
            .iter()
            .position(|pinned| pinned.capacity() == capacity && pinned.copied.is_complete())
        {
            Some(index) => spare.swap_remove(index),
            None => Pinned::new(&gpu.context, capacity)?,
        };
        Ok(Self { gpu, pinned: Some(pinned), bytes })
    }

    fn pinned(&mut self) -> &mut Pinned {
        self.pinned.as_mut().expect("only dropping takes the buffer")
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        lock(&self.gpu.spare_pinned).extend(self.pinned.take());
    }
}

pub(crate) struct PendingRead(Staging);

impl PendingRead {
    pub fn wait(mut self) -> Result<Vec<f32>> {
        let len = self.0.bytes;
        Ok(bytemuck::pod_collect_to_vec(&self.0.pinned().bytes()?[..len]))
    }
}

impl Stretch {
    /// Queues a copy of `f32` buffers to the host.
    pub(super) fn read(&mut self, buffers: &[Buffer]) -> Result<PendingRead> {
        let mut staging = Staging::new(self.gpu, buffers.iter().map(Buffer::bytes).sum())?;
        let mut offset = 0;
        for buffer in buffers {
            staging.pinned().receive(&self.gpu.stream, buffer.address, offset, buffer.bytes())?;
            offset += buffer.bytes();
        }
        Ok(PendingRead(staging))
    }
}

pub(crate) fn start_read(tensors: Vec<AnyTensor>, device: &Device) -> Result<PendingRead> {
    let mut stretch = Stretch::begin(device)?;
    let buffers: Vec<_> = stretch.borrow(tensors)?.into_iter().map(Buffer::leased).collect();
    stretch.read(&buffers)
}

/// Host values in a page-locked buffer, and the device memory that they are for.
pub(super) struct UploadJob {
    staging: Staging,
    target: Arc<Lease>,
    sent: bool,
}

impl UploadJob {
    pub fn send(&mut self) -> Result<()> {
        let (gpu, bytes) = (self.staging.gpu, self.staging.bytes);
        self.sent = true;
        self.staging.pinned().send(&gpu.upload_stream, self.target.address, bytes)
    }

    /// Orders all later work after the copy.
    fn settle(&mut self) -> Result<()> {
        let gpu = self.staging.gpu;
        gpu.context.bind_to_thread()?;
        hold_all_streams(&gpu.context, &self.staging.pinned().copied)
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

pub(crate) struct PendingUpload {
    job: Arc<Mutex<UploadJob>>,
    device: Device,
}

/// The copy starts with the next stretch, which it then runs beside.
pub(crate) fn start_upload(data: &TensorData, device: &Device) -> Result<PendingUpload> {
    let (gpu, bytes) = (Gpu::of(device)?, data.as_bytes());
    let mut staging = Staging::new(gpu, bytes.len())?;
    staging.pinned().bytes()?[..bytes.len()].copy_from_slice(bytes);
    let target = bridge::allocate(device, data.shape().clone(), data.dtype())?;
    let job = Arc::new(Mutex::new(UploadJob { staging, target, sent: false }));
    lock(&gpu.state).waiting_uploads.push(Arc::downgrade(&job));
    Ok(PendingUpload { job, device: device.clone() })
}

impl PendingUpload {
    pub fn finish(self) -> Result<Arc<Lease>> {
        if !lock(&self.job).sent {
            Stretch::begin(&self.device)?.follow_burn()?;
        }
        let mut job = lock(&self.job);
        job.settle()?;
        job.sent = false;
        Ok(Arc::clone(&job.target))
    }
}
