//! What this process keeps for each GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use burn::tensor::Device;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use super::bridge::{enqueue, index_of};
use super::ffi::memory::{DeviceSlice, Pool};
use super::kernel::Kernels;
use super::locks::lock;
use super::preflight::describe;
use super::staging::StagingPool;
use super::upload_job::UploadJob;
use crate::base::description::{Description, Memory};
use crate::base::error::{Error, Result};

type Registry = Mutex<BTreeMap<usize, &'static Gpu>>;
type WaitingUploads = Arc<Mutex<Vec<Weak<Mutex<UploadJob>>>>>;

pub(super) struct Gpu {
    pub index: usize,
    pub description: Description,
    pub multiprocessors: usize,
    /// The primary context, which CubeCL uses too.
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub upload_stream: Arc<CudaStream>,
    /// Orders our stream after Burn's, and Burn's after ours.
    pub switch: CudaEvent,
    pub pool: Pool,
    /// A kernel counts its tiles in it, and leaves it at 0.
    pub counter: DeviceSlice,
    pub staging: StagingPool,
    /// The copies that start with the next scope, on either stream.
    pub waiting_uploads: WaitingUploads,
    /// Held for the length of a scope.
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub kernels: Kernels,

    /// Followed only once someone has asked, since it takes a round trip to Burn's thread.
    pub peak_memory: Option<Peak>,
}

#[derive(Default)]
pub(super) struct Peak {
    total: u64,
    of_our_pool: u64,
    samples: u32,
}

impl Peak {
    /// After a few steps, Burn is asked only when our own pool has grown.
    pub fn sample(&mut self, of_our_pool: u64, device: &Device) {
        const SCOPES_OF_A_FEW_STEPS: u32 = 32;
        if self.samples < SCOPES_OF_A_FEW_STEPS || of_our_pool > self.of_our_pool {
            self.total = self.total.max(of_our_pool + burn_memory(device).0);
            self.of_our_pool = self.of_our_pool.max(of_our_pool);
            self.samples += 1;
        }
    }
}

impl Gpu {
    pub fn of(device: &Device) -> Result<&'static Self> {
        let index = index_of(device);
        Self::get(index.ok_or_else(|| Error::Invalid(format!("{device:?} is not a CUDA GPU")))?)
    }

    pub fn get(index: usize) -> Result<&'static Self> {
        static GPUS: Registry = Mutex::new(BTreeMap::new());
        Self::kept_in(&GPUS, index, Arc::default)
    }

    /// The same GPU with another stream and another lock. Compiled steps run on Burn's fusion thread,
    /// for which a holder of the first lock may be waiting.
    pub fn for_compiled_steps(index: usize) -> Result<&'static Self> {
        static GPUS: Registry = Mutex::new(BTreeMap::new());
        let first = Self::get(index)?;
        Self::kept_in(&GPUS, index, || first.waiting_uploads.clone())
    }

    fn kept_in(
        registry: &Registry,
        index: usize,
        waiting_uploads: impl FnOnce() -> WaitingUploads,
    ) -> Result<&'static Self> {
        let mut gpus = lock(registry);
        if let Some(gpu) = gpus.get(&index) {
            gpu.context.bind_to_thread()?;
            return Ok(gpu);
        }
        let description = describe(index)?;
        let context = CudaContext::new(index)?;
        let stream = context.new_stream()?;
        let counter = DeviceSlice::allocate(&stream, size_of::<u32>())?;
        counter.fill(&stream, 0)?;
        let gpu = Self {
            index,
            description,
            multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            stream,
            counter,
            upload_stream: context.new_stream()?,
            switch: context.new_event(None)?,
            pool: Pool::of(&context)?,
            staging: StagingPool::new(context.clone()),
            waiting_uploads: waiting_uploads(),
            state: Mutex::default(),
            context,
        };
        Ok(gpus.entry(index).or_insert(Box::leak(Box::new(gpu))))
    }
}

/// Precedes a wait for Burn. If its queue were empty, an open step would widen its narrowed tensors.
fn keep_narrowed(device: &Device) {
    let _ = index_of(device).map(|gpu| enqueue(gpu, "nilas_wait", [&[]; 2], |_| {}));
}

/// The bytes that Burn uses, and those that it has reserved.
fn burn_memory(device: &Device) -> (u64, u64) {
    keep_narrowed(device);
    let usage = device.memory_pool_usage();
    usage.map_or((0, 0), |usage| (usage.bytes_in_use, usage.bytes_reserved))
}

pub fn open(index: usize) -> Result<Device> {
    // Making the context first turns a GPU that is full or taken into an error.
    Gpu::get(index)?;
    Ok(Device::cuda(index))
}

pub fn wait(device: &Device) -> Result<()> {
    keep_narrowed(device);
    device.sync().map_err(Error::from_burn)?;
    index_of(device).map_or(Ok(()), |index| Ok(Gpu::get(index)?.context.synchronize()?))
}

pub fn memory(device: &Device) -> Result<Option<Memory>> {
    let Some(index) = index_of(device) else { return Ok(None) };
    let gpu = Gpu::get(index)?;
    let (burn_in_use, burn_reserved) = burn_memory(device);
    gpu.context.synchronize()?;
    let in_use = burn_in_use + gpu.pool.in_use()?;
    let peak = lock(&gpu.state).peak_memory.as_ref().map_or(0, |peak| peak.total).max(in_use);
    Ok(Some(Memory { in_use, peak, reserved: burn_reserved + gpu.pool.reserved()? }))
}

pub fn reset_memory_peak(device: &Device) -> Result<()> {
    let Some(index) = index_of(device) else { return Ok(()) };
    let gpu = Gpu::get(index)?;
    device.sync().map_err(Error::from_burn)?;
    gpu.context.synchronize()?;
    gpu.pool.release_unused()?;
    gpu.pool.take_peak()?;
    lock(&gpu.state).peak_memory = Some(Peak::default());
    Ok(())
}
