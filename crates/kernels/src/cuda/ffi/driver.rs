//! The CUDA driver and NVRTC.

use std::ffi::{CString, c_void};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUmemPool_attribute as PoolAttribute, CUresult,
};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, result};
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};

use super::Address;
use crate::error::{Error, Result};
use crate::gpu::Description;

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

/// The newest CUDA that the driver runs, as 1000 · major + 10 · minor.
pub fn version() -> Result<u32> {
    let mut version = 0;
    // SAFETY: the call writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok(version as u32)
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

/// The driver's stream-ordered pool, from which every [`Allocation`] comes.
pub struct Pool(sys::CUmemoryPool);

// SAFETY: the driver's calls on a pool are thread-safe.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    pub fn of(context: &CudaContext) -> Result<Self> {
        // SAFETY: the device is that of a live context.
        let pool = Self(unsafe { result::device::get_mem_pool(context.cu_device()) }?);
        // Otherwise each synchronization returns the pool's memory to the system.
        pool.set(PoolAttribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
        Ok(pool)
    }

    pub fn in_use(&self) -> Result<u64> {
        self.get(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
    }

    pub fn reserved(&self) -> Result<u64> {
        self.get(PoolAttribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    /// The most in use since the last call.
    pub fn take_peak(&self) -> Result<u64> {
        let peak = self.get(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?;
        self.set(PoolAttribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
        Ok(peak.max(self.in_use()?))
    }

    pub fn release_unused(&self) -> Result<()> {
        // SAFETY: the pool lives as long as the device.
        Ok(unsafe { result::mem_pool::trim_to(self.0, 0) }?)
    }

    fn get(&self, attribute: PoolAttribute) -> Result<u64> {
        let mut value = 0u64;
        // SAFETY: every attribute that we ask for is a 64-bit integer.
        unsafe { sys::cuMemPoolGetAttribute(self.0, attribute, (&raw mut value).cast()) }
            .result()?;
        Ok(value)
    }

    fn set(&self, attribute: PoolAttribute, mut value: u64) -> Result<()> {
        // SAFETY: every attribute that we set is a 64-bit integer.
        Ok(unsafe { sys::cuMemPoolSetAttribute(self.0, attribute, (&raw mut value).cast()) }
            .result()?)
    }
}

/// Device memory that is taken and freed in the order of one stream.
pub struct Allocation {
    pub address: Address,
    stream: Arc<CudaStream>,
}

impl Allocation {
    pub fn new(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        // SAFETY: the stream is live.
        match unsafe { result::malloc_async(stream.cu_stream(), bytes.max(1)) } {
            Ok(address) => Ok(Self { address, stream: stream.clone() }),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::OutOfMemory(format!("{} MiB more were needed", bytes.div_ceil(1 << 20))))
            }
            Err(other) => Err(other.into()),
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Any thread may drop a tape. A failure here means a dead context, which the next call reports.
        let _ = self.stream.context().bind_to_thread();
        // SAFETY: only work queued earlier on this stream uses the memory.
        let _ = unsafe { result::free_async(self.address, self.stream.cu_stream()) };
    }
}

pub fn copy(stream: &CudaStream, from: Address, to: Address, bytes: usize) -> Result<()> {
    // SAFETY: both are device addresses of at least `bytes`.
    Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, stream.cu_stream()) }?)
}

pub fn fill(stream: &CudaStream, address: Address, byte: u8, bytes: usize) -> Result<()> {
    // SAFETY: this is a device address of at least `bytes`.
    Ok(unsafe { result::memset_d8_async(address, byte, bytes, stream.cu_stream()) }?)
}

/// Compiled kernels. They stay loaded for the life of the process.
#[derive(Clone, Copy)]
pub struct Module(sys::CUmodule);

#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

// SAFETY: the handles are valid on any thread that has the context current.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}

/// A value that a kernel takes, laid out as its parameter is.
pub trait Argument {}
impl Argument for u32 {}
impl Argument for u64 {}
impl Argument for f32 {}

/// NVRTC's major and minor version.
pub fn compiler_version() -> String {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call writes two integers.
    let _ = unsafe { cudarc::nvrtc::sys::nvrtcVersion(&mut major, &mut minor) };
    format!("{major}.{minor}")
}

/// From CUDA C++ to PTX.
pub fn compile(source: &str, options: Vec<String>) -> Result<String> {
    let ptx = compile_ptx_with_opts(source, CompileOptions { options, ..Default::default() });
    ptx.map(|ptx| ptx.to_src()).map_err(|error| {
        let cause = match error {
            CompileError::CompileError { log, .. } => log.to_string_lossy().into_owned(),
            other => other.to_string(),
        };
        Error::Device(format!("NVRTC can't compile a kernel for this GPU: {cause}"))
    })
}

impl Module {
    pub fn load(ptx: String) -> Result<Self> {
        let ptx = CString::new(ptx).map_err(|error| Error::Device(error.to_string()))?;
        // SAFETY: the image is a C string of PTX, which outlives the call.
        Ok(Self(unsafe { result::module::load_data(ptx.as_ptr().cast()) }?))
    }

    /// `shared_bytes` is the dynamic shared memory that its launches will ask for.
    pub fn function(self, name: &str, shared_bytes: u32) -> Result<Function> {
        let name = CString::new(name).map_err(|error| Error::Device(error.to_string()))?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.0, name) }?;
        if shared_bytes > 0 {
            let most = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is loaded.
            unsafe { sys::cuFuncSetAttribute(function, most, shared_bytes as i32) }.result()?;
        }
        Ok(Function(function))
    }
}

/// Tells Hopper's copy engine how to read boxes of a dense tensor of 16-bit elements.
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

impl Argument for TensorMap {}

impl TensorMap {
    /// A box has these rows, columns and channels of one frame, and is stored swizzled.
    pub fn new(
        address: Address,
        dims: [usize; 5],
        [rows, columns, channels]: [usize; 3],
    ) -> Result<Self> {
        let (mut map, lens) = (Self([0; 16]), [4, 3, 2, 1, 0].map(|axis| dims[axis] as u64));
        let pitches = [1, 2, 3, 4].map(|axis| 2 * lens[..axis].iter().product::<u64>());
        let extent = [channels, columns, rows, 1, 1].map(|len| len as u32);
        // SAFETY: the call fills 128 aligned bytes, from arrays of the lengths that five axes take.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                5,
                address as *mut c_void,
                lens.as_ptr(),
                pitches.as_ptr(),
                extent.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_64B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }
        .result()?;
        Ok(map)
    }
}

impl Function {
    pub fn launch(
        self,
        stream: &CudaStream,
        [blocks, threads, shared_bytes]: [u32; 3],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let pointer =
            |argument: &&dyn Argument| std::ptr::from_ref(*argument).cast::<c_void>().cast_mut();
        let mut pointers: Vec<_> = arguments.iter().map(pointer).collect();
        // SAFETY: each call site passes the parameters that its kernel in `source/` declares, and
        // the driver copies them before it returns.
        Ok(unsafe {
            result::launch_kernel(
                self.0,
                (blocks, 1, 1),
                (threads, 1, 1),
                shared_bytes,
                stream.cu_stream(),
                &mut pointers,
            )
        }?)
    }
}
