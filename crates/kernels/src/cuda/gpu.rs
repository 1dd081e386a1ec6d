//! What this process keeps for each GPU.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use burn::tensor::Device;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use super::conv::Convolutions;
use super::ffi::cublas::Cublas;
use super::ffi::driver::{self, Allocation, Pool};
use super::ffi::pinned::Pinned;
use super::kernel::Kernels;
use super::replay::Replays;
use super::transfer::UploadJob;
use crate::error::{Error, Result};
use crate::gpu::{Description, Memory};

pub(super) struct Gpu {
    pub description: Description,
    pub multiprocessors: usize,
    /// The primary context, which CubeCL uses too.
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub upload_stream: Arc<CudaStream>,
    pub hand_over: CudaEvent,
    pub pool: Pool,
    /// A kernel counts its tiles in it, and leaves it at 0.
    pub counter: Allocation,
    pub spare_pinned: Mutex<Vec<Pinned>>,
    /// Held for the length of a stretch.
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub kernels: Kernels,
    pub convolutions: Option<Convolutions>,
    pub cublas: Option<Cublas>,
    pub waiting_uploads: Vec<Weak<Mutex<UploadJob>>>,
    /// Followed only once someone has asked, since it takes a round trip to Burn's thread.
    pub peak_memory: Option<Peak>,
    pub replays: Replays,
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
        const STRETCHES_OF_A_FEW_STEPS: u32 = 32;
        if self.samples < STRETCHES_OF_A_FEW_STEPS || of_our_pool > self.of_our_pool {
            self.total = self.total.max(of_our_pool + burn_memory(device).0);
            self.of_our_pool = self.of_our_pool.max(of_our_pool);
            self.samples += 1;
        }
    }
}

/// Locks data that a panic can't leave half changed.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn of(device: &Device) -> Result<&'static Self> {
        let index = super::index_of(device);
        Self::get(index.ok_or_else(|| Error::Invalid(format!("{device:?} is not a CUDA GPU")))?)
    }

    pub fn get(index: usize) -> Result<&'static Self> {
        static GPUS: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.get(&index) {
            gpu.context.bind_to_thread()?;
            return Ok(gpu);
        }
        let description = super::describe(index)?;
        let context = CudaContext::new(index)?;
        let stream = context.new_stream()?;
        let counter = Allocation::new(&stream, size_of::<u32>())?;
        driver::fill(&stream, counter.address, 0, size_of::<u32>())?;
        let gpu = Self {
            description,
            multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            stream,
            counter,
            upload_stream: context.new_stream()?,
            hand_over: context.new_event(None)?,
            pool: Pool::of(&context)?,
            spare_pinned: Mutex::default(),
            state: Mutex::default(),
            context,
        };
        Ok(gpus.entry(index).or_insert(Box::leak(Box::new(gpu))))
    }
}

/// The bytes that Burn uses, and those that it has reserved.
fn burn_memory(device: &Device) -> (u64, u64) {
    let usage = device.memory_pool_usage();
    usage.map_or((0, 0), |usage| (usage.bytes_in_use, usage.bytes_reserved))
}

pub fn wait(device: &Device) -> Result<()> {
    super::index_of(device).map_or(Ok(()), |index| Ok(Gpu::get(index)?.context.synchronize()?))
}

pub fn memory(device: &Device) -> Result<Option<Memory>> {
    let Some(index) = super::index_of(device) else { return Ok(None) };
    let gpu = Gpu::get(index)?;
    device.sync().map_err(Error::from_burn)?;
    let (burn_in_use, burn_reserved) = burn_memory(device);
    let in_use = burn_in_use + gpu.pool.in_use()?;
    let peak = lock(&gpu.state).peak_memory.as_ref().map_or(0, |peak| peak.total).max(in_use);
    Ok(Some(Memory { in_use, peak, reserved: burn_reserved + gpu.pool.reserved()? }))
}

pub fn reset_memory_peak(device: &Device) -> Result<()> {
    let Some(index) = super::index_of(device) else { return Ok(()) };
    let gpu = Gpu::get(index)?;
    device.sync().map_err(Error::from_burn)?;
    gpu.stream.synchronize()?;
    gpu.pool.release_unused()?;
    gpu.pool.take_peak()?;
    lock(&gpu.state).peak_memory = Some(Peak::default());
    Ok(())
}
