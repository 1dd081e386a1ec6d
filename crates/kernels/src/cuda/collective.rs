use burn::tensor::{DType, Device, Tensor};

use super::Stretch;
use super::buffer::Buffer;
use super::ffi::nccl::{self, Communicator, UniqueId};
use super::gpu::Gpu;
use crate::error::{Error, Result, ensure};
use crate::layout::check_device;

/// One rank's end of an NCCL communicator.
pub struct Nccl {
    communicator: Communicator,
    device: Device,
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
        // NCCL takes the GPU whose context is current.
        Gpu::of(device)?;
        Ok(Self {
            communicator: Communicator::join(UniqueId(id), rank, ranks)?,
            device: device.clone(),
        })
    }

    /// Queues the sum over all ranks, in buckets of at most `bucket` elements.
    pub fn all_reduce(&mut self, values: Tensor<1>, bucket: usize) -> Result<Tensor<1>> {
        self.in_place(values, |communicator, gpu, buffer| {
            (0..buffer.len).step_by(bucket.max(1)).try_for_each(|start| {
                communicator.all_reduce(
                    &gpu.stream,
                    buffer.address_of(start),
                    bucket.clamp(1, buffer.len - start),
                    buffer.dtype,
                )
            })
        })
    }

    /// Queues a copy of the `root` rank's values to all ranks.
    pub fn broadcast(&mut self, values: Tensor<1>, root: usize) -> Result<Tensor<1>> {
        self.in_place(values, |communicator, gpu, buffer| {
            communicator.broadcast(&gpu.stream, buffer.address, buffer.len, buffer.dtype, root)
        })
    }

    fn in_place(
        &mut self,
        values: Tensor<1>,
        operation: impl FnOnce(&mut Communicator, &Gpu, Buffer) -> Result<()>,
    ) -> Result<Tensor<1>> {
        let dtype = values.dtype();
        ensure!(
            matches!(dtype, DType::F32 | DType::F64),
            "collectives take f32 or f64, not {dtype:?}"
        );
        check_device(&values.device(), &self.device)?;
        let mut stretch = Stretch::begin(&self.device)?;
        let lease = stretch.borrow(vec![values.without_autodiff().into()])?.remove(0);
        let lease = stretch.writable(lease)?;
        operation(&mut self.communicator, stretch.gpu, Buffer::leased(lease.clone()))?;
        Ok(lease.whole().0)
    }
}
