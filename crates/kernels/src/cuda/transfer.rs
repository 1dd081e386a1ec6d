//! Copies through page-locked buffers.

use std::sync::{Arc, Mutex};

use burn::tensor::{DType, Device, Shape, TensorData};

use super::bridge::{self, Lease};
use super::buffer::Buffer;
use super::gpu::Gpu;
use super::locks::lock;
use super::scope::StreamScope;
use super::staging::Staging;
use super::upload_job::UploadJob;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;

pub(crate) struct PendingUpload {
    job: Arc<Mutex<UploadJob>>,
    device: Device,
}

/// The copy starts with the next scope, which it then runs beside.
pub(crate) fn start_upload(data: TensorData, device: &Device) -> Result<PendingUpload> {
    let gpu = Gpu::of(device)?;
    let target = bridge::allocate(device, data.shape().clone(), data.dtype())?;
    let staging = gpu.staging.take(data.as_bytes().len())?;
    let job = UploadJob::start(data, staging, gpu.upload_stream.clone(), target)?;
    let job = Arc::new(Mutex::new(job));
    lock(&gpu.waiting_uploads).push(Arc::downgrade(&job));
    Ok(PendingUpload { job, device: device.clone() })
}

impl PendingUpload {
    pub fn finish(self) -> Result<Arc<Lease>> {
        if lock(&self.job).is_waiting() {
            let mut scope = StreamScope::begin(&self.device)?;
            scope.follow_burn()?;
            scope.take_upload(self.job.clone())?;
        }
        let mut job = lock(&self.job);
        job.settle()?;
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

/// Calls `visit` with a piece, a place in it, a place in the tensor and a length, for each part of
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
    (0..bytes.div_ceil(PIECE)).map(|_| gpu.staging.take(bytes.min(PIECE))).collect()
}

pub(crate) fn reserve_for_copy(bytes: usize, device: &Device) -> Result<()> {
    pieces(Gpu::of(device)?, bytes).map(drop)
}

impl StreamScope {
    /// Queues a copy of the buffers to the host.
    pub(super) fn read(&mut self, buffers: &[Buffer]) -> Result<PendingCopy> {
        let mut end = 0;
        let mut pieces = pieces(self.gpu, buffers.iter().map(Buffer::bytes).sum())?;
        for buffer in buffers {
            each_piece(&mut end, buffer.bytes(), |[piece, place, done, len]| {
                let part = buffer.memory.part(done, len);
                pieces[piece].pinned().receive(&self.gpu.stream, &part, place)
            })?;
        }
        let tensors = buffers.iter().map(|own| ([own.len].into(), own.dtype.into())).collect();
        Ok(PendingCopy { tensors, pieces })
    }
}

/// There is at least one tensor, and all are on one GPU.
pub(crate) fn start_copy(tensors: Vec<AnyTensor>) -> Result<PendingCopy> {
    let mut scope = StreamScope::begin(&tensors[0].device())?;
    let kinds = tensors.iter().map(|tensor| (tensor.shape(), tensor.dtype())).collect();
    let buffers: Vec<_> = scope.borrow(tensors)?.iter().map(|lease| lease.buffer()).collect();
    Ok(PendingCopy { tensors: kinds, ..scope.read(&buffers)? })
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

    /// Waits for the values of tensors that are all `f32`, and joins them.
    pub fn wait(self) -> Result<Vec<f32>> {
        let values = |data: &TensorData| bytemuck::pod_collect_to_vec::<_, f32>(data.as_bytes());
        Ok(self.finish()?.iter().flat_map(values).collect())
    }
}
