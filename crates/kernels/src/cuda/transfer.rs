//! Copies through page-locked buffers.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, Shape, TensorData};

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

/// A large copy goes through buffers of this size, since a pool of one size wastes little.
const PIECE: usize = 16 << 20;

/// Tensors' bytes, one after the other, in page-locked pieces.
pub(crate) struct PendingCopy {
    tensors: Vec<(Shape, DType)>,
    pieces: Vec<Staging>,
}

/// Calls `visit` with a piece, a place in it, a place in the tensor and a length, for each stretch of
/// a tensor's `bytes` that start at `end`, which it advances.
fn each_piece(
    end: &mut usize,
    bytes: usize,
    mut visit: impl FnMut([usize; 4]) -> Result<()>,
) -> Result<()> {
    let start = std::mem::replace(end, *end + bytes);
    let mut at = start;
    while at < *end {
        let len = (*end - at).min(PIECE - at % PIECE);
        visit([at / PIECE, at % PIECE, at - start, len])?;
        at += len;
    }
    Ok(())
}

fn pieces(gpu: &'static Gpu, bytes: usize) -> Result<Vec<Staging>> {
    (0..bytes.div_ceil(PIECE)).map(|_| Staging::new(gpu, PIECE)).collect()
}

pub(crate) fn reserve_for_copy(bytes: usize, device: &Device) -> Result<()> {
    pieces(Gpu::of(device)?, bytes).map(drop)
}

/// There is at least one tensor, and all are on one GPU.
pub(crate) fn start_copy(tensors: Vec<AnyTensor>) -> Result<PendingCopy> {
    let mut stretch = Stretch::begin(&tensors[0].device())?;
    let kinds = tensors.iter().map(|tensor| (tensor.shape(), tensor.dtype())).collect();
    let buffers: Vec<_> = stretch.borrow(tensors)?.into_iter().map(Buffer::leased).collect();
    let (gpu, mut end) = (stretch.gpu, 0);
    let mut pieces = pieces(gpu, buffers.iter().map(Buffer::bytes).sum())?;
    for buffer in buffers {
        each_piece(&mut end, buffer.bytes(), |[piece, place, done, len]| {
            pieces[piece].pinned().receive(&gpu.stream, buffer.address + done as u64, place, len)
        })?;
    }
    Ok(PendingCopy { tensors: kinds, pieces })
}

impl PendingCopy {
    pub fn finish(mut self) -> Result<Vec<TensorData>> {
        let mut end = 0;
        let collect = |(shape, dtype): (Shape, DType)| {
            let mut bytes = Vec::with_capacity(shape.num_elements() * dtype.size());
            each_piece(&mut end, shape.num_elements() * dtype.size(), |[piece, place, _, len]| {
                bytes.extend_from_slice(&self.pieces[piece].pinned().bytes()?[place..][..len]);
                Ok(())
            })?;
            Ok(TensorData::from_bytes_vec(bytes, shape, dtype))
        };
        self.tensors.into_iter().map(collect).collect()
    }
}
