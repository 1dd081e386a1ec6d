use std::sync::{Arc, Mutex, MutexGuard, Weak};

use burn::tensor::{DType, Device, FloatDType, Shape};

use super::arena::Arena;
use super::bridge::{self, Lease};
use super::buffer::{Buffer, bytes};
use super::ffi::driver;
use super::ffi::launch::Argument;
use super::ffi::memory::DeviceSlice;
use super::gpu::{Gpu, State};
use super::known;
use super::locks::lock;
use super::upload_job::UploadJob;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::check_len;
use crate::sources::{Source, THREADS};

/// A run of work on our stream. It follows all that Burn had queued when it took Burn's memory,
/// and all that Burn queues after it is dropped follows it.
pub(crate) struct StreamScope {
    pub(super) gpu: &'static Gpu,
    pub(super) state: MutexGuard<'static, State>,
    /// Where memory comes from while a graph is captured.
    pub(super) arena: Option<Arena>,
    device: Device,
    /// Burn mustn't reuse this memory before it is ordered after our kernels.
    leases: Vec<Arc<Lease>>,
    uploads: Vec<Arc<Mutex<UploadJob>>>,
}

impl StreamScope {
    pub(super) fn begin(device: &Device) -> Result<Self> {
        Ok(Self::on(Gpu::of(device)?, device))
    }

    pub(super) fn on(gpu: &'static Gpu, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        Self {
            gpu,
            state: lock(&gpu.state),
            device,
            leases: Vec::new(),
            uploads: Vec::new(),
            arena: None,
        }
    }

    /// Burn's tensors, to read.
    pub(super) fn borrow(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<Arc<Lease>>> {
        let leases = known::lease(tensors)?;
        self.hold(&leases)?;
        Ok(leases)
    }

    /// Keeps Burn from reusing this memory before it is ordered after our kernels.
    pub(super) fn hold(&mut self, leases: &[Arc<Lease>]) -> Result<()> {
        self.leases.extend(leases.iter().cloned());
        self.follow_burn()
    }

    /// The leased values in memory that may be written: their own unless others can see that.
    pub(super) fn writable(&mut self, lease: Arc<Lease>) -> Result<Arc<Lease>> {
        if lease.exclusive {
            return Ok(lease);
        }
        let copy = self.output(lease.tensor.meta.shape().clone(), lease.tensor.dtype)?;
        copy.memory.copy_from(&self.gpu.stream, &lease.memory)?;
        Ok(copy)
    }

    /// New memory from Burn's pool, for a result.
    pub(super) fn output(&mut self, shape: Shape, dtype: DType) -> Result<Arc<Lease>> {
        let lease = bridge::allocate(&self.device, shape, dtype)?;
        self.leases.push(lease.clone());
        // Work that Burn has queued may still read what was there.
        self.follow_burn()?;
        Ok(lease)
    }

    /// New memory from our pool.
    pub(super) fn allocate(&self, len: usize, dtype: FloatDType) -> Result<Buffer> {
        check_len(len)?;
        self.allocate_unchecked(len, dtype)
    }

    /// For memory of which kernels see only parts.
    pub(super) fn allocate_unchecked(&self, len: usize, dtype: FloatDType) -> Result<Buffer> {
        if let Some(arena) = &self.arena {
            return arena.allocate(len, dtype);
        }
        Ok(Buffer::new(DeviceSlice::allocate(&self.gpu.stream, bytes(len, dtype))?, dtype))
    }

    pub(super) fn launch(
        &mut self,
        source: Source,
        name: &'static str,
        blocks: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        self.launch_as(source, name, [blocks, THREADS, 0], arguments)
    }

    /// Launches a thread for each of `count` items. The kernel takes that count before the `arguments`.
    pub(super) fn launch_each(
        &mut self,
        source: Source,
        name: &'static str,
        count: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let first = count as u32;
        let arguments = [&[&first as &dyn Argument], arguments].concat();
        self.launch(source, name, count.div_ceil(THREADS), &arguments)
    }

    /// The `sizes` are the blocks, their threads and their bytes of dynamic shared memory.
    pub(super) fn launch_as(
        &mut self,
        source: Source,
        name: &'static str,
        sizes: [usize; 3],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let sizes @ [blocks, _, shared_bytes] = sizes.map(|count| count as u32);
        let function = self.state.kernels.get(source, name, shared_bytes, &self.gpu.description)?;
        if blocks == 0 {
            return Ok(());
        }
        function.early_if(source.waits_by_itself()).launch(&self.gpu.stream, sizes, arguments)
    }

    /// Keeps the stream busy while the host queues what is to be timed.
    pub(super) fn spin(&mut self, cycles: u32) -> Result<()> {
        self.launch(Source::Spot { dtype: FloatDType::F32 }, "spin", 1, &[&cycles])
    }

    pub(super) fn follow_burn(&mut self) -> Result<()> {
        let gpu = self.gpu;
        driver::record_all_streams(&gpu.context, &gpu.switch)?;
        gpu.stream.wait(&gpu.switch)?;
        // The event above would have waited for an earlier copy. One that starts now runs beside us.
        let waiting = std::mem::take(&mut *lock(&gpu.waiting_uploads));
        waiting.iter().filter_map(Weak::upgrade).try_for_each(|job| self.take_upload(job))
    }

    /// Has the copy run beside this scope's work, after what Burn had queued at `follow_burn`.
    pub(super) fn take_upload(&mut self, job: Arc<Mutex<UploadJob>>) -> Result<()> {
        self.gpu.upload_stream.wait(&self.gpu.switch)?;
        self.uploads.push(job);
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        let gpu = self.gpu;
        // Only now, so that the device has work while the host waits for their buffers.
        self.uploads.iter().for_each(|job| lock(job).send());
        gpu.switch.record(&gpu.stream)?;
        driver::hold_all_streams(&gpu.context, &gpu.switch)?;
        if let Some(peak) = &mut self.state.peak_memory {
            peak.sample(gpu.pool.take_peak()?, &self.device);
        }
        Ok(())
    }
}

impl Drop for StreamScope {
    fn drop(&mut self) {
        // Only a dead context fails here, and the next call on it reports that.
        let _ = self.end();
    }
}
