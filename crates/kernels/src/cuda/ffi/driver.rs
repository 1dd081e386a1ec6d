//! The CUDA driver: its version, its GPUs, and order among streams.

use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, CudaEvent, DriverError, result};

use crate::base::description::Description;
use crate::base::error::{Error, Result};
use crate::base::installation::{Compiler, Version};
use crate::cuda::imitation::{Imitation, OLDER_SHARED_BYTES};

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let text = error.error_string().map(|text| text.to_string_lossy().into_owned());
        let text = format!("{:?}: {}", error.0, text.unwrap_or_default());
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Self::OutOfMemory(text),
            _ => Self::Device(format!("CUDA failed with {text}")),
        }
    }
}

pub fn has_driver() -> bool {
    // SAFETY: this only opens NVIDIA's library.
    unsafe { sys::is_culib_present() }
}

pub fn has_nvrtc() -> bool {
    // SAFETY: this only opens NVIDIA's library.
    unsafe { cudarc::nvrtc::sys::is_culib_present() }
}

/// The NVRTC that Burn's kernels and ours are compiled by, once [`has_nvrtc`].
pub fn compiler() -> Compiler {
    use cudarc::nvrtc::sys as nvrtc;
    let [mut major, mut minor, mut count] = [0; 3];
    // SAFETY: each call writes as many integers as it is given room for.
    let architectures = unsafe {
        let _ = nvrtc::nvrtcVersion(&mut major, &mut minor);
        // The list came with CUDA 11.2, and no older version can compile our kernels.
        let is_listed = (major, minor) >= (11, 2)
            && nvrtc::nvrtcGetNumSupportedArchs(&mut count).result().is_ok();
        let mut architectures = vec![0; count as usize];
        if is_listed {
            let _ = nvrtc::nvrtcGetSupportedArchs(architectures.as_mut_ptr());
        }
        architectures
    };
    Compiler {
        path: super::library::path_of("libnvrtc.so"),
        version: (major as u32, minor as u32),
        architectures: architectures.into_iter().map(|number| number as u32).collect(),
    }
}

/// The newest CUDA that the driver runs.
pub fn version() -> Result<Version> {
    let mut version = 0;
    // SAFETY: the call writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// Whether the work before `event` is done. Unlike `is_complete`, it reports a fault of the device.
pub fn is_done(event: &CudaEvent) -> Result<bool> {
    // SAFETY: the handle is live.
    match unsafe { sys::cuEventQuery(event.cu_event()) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => Ok(status.result().map(|()| true)?),
    }
}

/// Whether a GPU has `cuMemAllocAsync`, which some virtual ones lack.
pub fn has_memory_pools(index: usize) -> Result<bool> {
    let which = Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    // SAFETY: the device came from the driver.
    Ok(unsafe { result::device::get_attribute(result::device::get(index as i32)?, which) }? != 0)
}

/// The most shared memory that a block can ask for.
pub fn shared_bytes(context: &CudaContext) -> Result<usize> {
    let own = context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
        as usize;
    Ok(if Imitation::OlderGpu.is_on() { own.min(OLDER_SHARED_BYTES) } else { own })
}

/// The bytes that the memory can move in a second, and the operations that the tensor cores can do on
/// half types at the highest clock. The latter is known only for the generations of data-centre GPUs.
pub fn limits(context: &CudaContext) -> Result<(f64, Option<f64>)> {
    let ask = |which| context.attribute(which).map(f64::from);
    let transfers = 2e3 * ask(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bandwidth = transfers * ask(Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0;
    let per_cycle = match context.compute_capability()? {
        (7, 0) => 1024.0,
        (8, 0) => 2048.0,
        (9, 0) => 4096.0,
        (10, 0) => 8192.0,
        _ => return Ok((bandwidth, None)),
    };
    let cycles = 1e3 * ask(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?;
    let multiprocessors = ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    Ok((bandwidth, Some(per_cycle * cycles * multiprocessors)))
}

/// Asks about a GPU without making a context on it.
pub fn describe(index: usize) -> Result<Description> {
    let device = result::device::get(index as i32)?;
    // SAFETY: `device` came from the driver.
    let attribute =
        |which| unsafe { result::device::get_attribute(device, which) }.map(|value| value as u32);
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Description::new(result::device::get_name(device)?, (major, minor)))
}

type ContextEventCall = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> CUresult;

/// `cuCtxRecordEvent` and `cuCtxWaitEvent`, which drivers have since CUDA 12.5.
fn context_event_calls() -> Option<[ContextEventCall; 2]> {
    static CALLS: OnceLock<Option<[ContextEventCall; 2]>> = OnceLock::new();
    // SAFETY: the signature is that of `cuda.h`, and the driver is never unloaded.
    let find =
        |name: &str| unsafe { sys::culib().get::<ContextEventCall>(name) }.ok().map(|call| *call);
    *CALLS.get_or_init(|| Some([find("cuCtxRecordEvent")?, find("cuCtxWaitEvent")?]))
}

/// Makes `event` stand for all that any stream has queued so far.
pub fn record_all_streams(context: &CudaContext, event: &CudaEvent) -> Result<()> {
    match context_event_calls() {
        // SAFETY: both handles are live.
        Some([record, _]) => unsafe { record(context.cu_ctx(), event.cu_event()) }.result()?,
        None => context.synchronize()?,
    }
    Ok(())
}

/// Makes all that any stream queues from now on wait for `event`.
pub fn hold_all_streams(context: &CudaContext, event: &CudaEvent) -> Result<()> {
    match context_event_calls() {
        // SAFETY: both handles are live.
        Some([_, wait]) => unsafe { wait(context.cu_ctx(), event.cu_event()) }.result()?,
        None => event.synchronize()?,
    }
    Ok(())
}
