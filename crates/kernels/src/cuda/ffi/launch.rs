//! Compiles, loads and launches kernels.

use std::ffi::{CString, c_void};
use std::marker::PhantomData;

use cudarc::driver::{CudaStream, result, sys};
use cudarc::nvrtc;

use super::library::message;
use super::memory::{DeviceSlice, Pointer};
use crate::base::error::{Error, Result};
use crate::cuda::imitation::{Imitation, OLDER_SHARED_BYTES};

/// Compiled kernels. They stay loaded for the life of the process.
#[derive(Clone, Copy)]
pub struct Module(sys::CUmodule);

#[derive(Clone, Copy)]
pub struct Function {
    handle: sys::CUfunction,
    is_early: bool,
}

// SAFETY: the handles are valid on any thread that has the context current.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

/// A value that a kernel takes, laid out as its parameter is.
pub trait Argument {}
impl Argument for i32 {}
impl Argument for i64 {}
impl Argument for u32 {}
impl Argument for u64 {}
impl Argument for f32 {}
impl Argument for Pointer<'_> {}

/// What NVRTC makes.
#[derive(Clone, Copy, PartialEq)]
pub enum Code {
    /// The driver would translate PTX one module at a time, while NVRTC can run on many threads.
    Machine,
    Ptx,
}

/// From CUDA C++, for the architecture that `options` names.
pub fn compile(source: &str, options: &[String], kind: Code) -> Result<Vec<u8>> {
    let (get_size, get): (unsafe fn(_, _) -> _, unsafe fn(_, _) -> _) = match kind {
        Code::Machine => (nvrtc::sys::nvrtcGetCUBINSize, nvrtc::sys::nvrtcGetCUBIN),
        Code::Ptx => (nvrtc::sys::nvrtcGetPTXSize, nvrtc::sys::nvrtcGetPTX),
    };
    let failed = |cause: String| {
        Error::Device(format!("NVRTC can't compile a kernel for this GPU: {cause}"))
    };
    let source = CString::new(source).map_err(|error| failed(error.to_string()))?;
    let program =
        nvrtc::result::create_program(&source, None).map_err(|error| failed(error.to_string()))?;
    // SAFETY: the program is live until the last call, its source outlives it, and the buffer has
    // the size that NVRTC asks for.
    unsafe {
        let code = nvrtc::result::compile_program(program, options).and_then(|()| {
            let mut size = 0;
            get_size(program, &mut size).result()?;
            let mut code = vec![0u8; size];
            get(program, code.as_mut_ptr().cast()).result().map(|()| code)
        });
        let code = code.map_err(|error| match nvrtc::result::get_program_log(program) {
            Ok(log) => failed(format!("{error}. {}", message(log.as_ptr()))),
            Err(_) => failed(error.to_string()),
        });
        let _ = nvrtc::result::destroy_program(program);
        code
    }
}

impl Module {
    /// Of what [`compile`] has made.
    pub fn load(code: &[u8]) -> Result<Self> {
        // SAFETY: the image is whole, since the cache checks what it reads, and it outlives the call.
        Ok(Self(unsafe { result::module::load_data(code.as_ptr().cast()) }?))
    }

    /// `shared_bytes` is the dynamic shared memory that its launches will ask for.
    pub fn function(self, name: &str, shared_bytes: u32) -> Result<Function> {
        let name = CString::new(name).map_err(|error| Error::Device(error.to_string()))?;
        // SAFETY: the module is loaded.
        let function = unsafe { result::module::get_function(self.0, name) }?;
        if Imitation::OlderGpu.is_on() {
            let fixed = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let mut bytes = 0;
            // SAFETY: the function is loaded, and the call writes one integer.
            unsafe { sys::cuFuncGetAttribute(&mut bytes, fixed, function) }.result()?;
            let bytes = bytes as usize + shared_bytes as usize;
            if bytes > OLDER_SHARED_BYTES {
                return Err(Error::Device(format!(
                    "a kernel needs {bytes} bytes of shared memory"
                )));
            }
        }
        if shared_bytes > 0 {
            let most = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is loaded.
            unsafe { sys::cuFuncSetAttribute(function, most, shared_bytes as i32) }.result()?;
        }
        Ok(Function { handle: function, is_early: false })
    }
}

/// Tells Hopper's copy engine how to read boxes of a dense tensor of 16-bit elements.
#[repr(C, align(128))]
pub struct TensorMap<'a>([u64; 16], PhantomData<&'a DeviceSlice>);

impl Argument for TensorMap<'_> {}

impl<'a> TensorMap<'a> {
    /// A box has these rows, columns and channels of one frame, and is stored swizzled.
    pub fn new(
        tensor: &'a DeviceSlice,
        dims: [usize; 5],
        [rows, columns, channels]: [usize; 3],
    ) -> Result<Self> {
        assert!(2 * dims.iter().product::<usize>() <= tensor.bytes());
        let mut map = Self([0; 16], PhantomData);
        let lens = [4, 3, 2, 1, 0].map(|axis| dims[axis] as u64);
        let pitches = [1, 2, 3, 4].map(|axis| 2 * lens[..axis].iter().product::<u64>());
        let extent = [channels, columns, rows, 1, 1].map(|len| len as u32);
        // SAFETY: the call fills 128 aligned bytes, from arrays of the lengths that five axes take.
        unsafe {
            sys::cuTensorMapEncodeTiled(
                (&raw mut map).cast(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                5,
                tensor.address as *mut c_void,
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
    /// If it `is_early`, the kernel may start before the one ahead of it has ended. It must then wait
    /// for that by itself, which needs compute capability 9.0.
    pub fn early_if(self, is_early: bool) -> Self {
        Self { is_early, ..self }
    }

    /// The sizes are the blocks, their threads and their bytes of dynamic shared memory.
    pub fn launch(
        self,
        stream: &CudaStream,
        [blocks, threads, shared_bytes]: [u32; 3],
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
        value.programmaticStreamSerializationAllowed = 1;
        let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        let mut early = sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let pointer =
            |argument: &&dyn Argument| std::ptr::from_ref(*argument).cast::<c_void>().cast_mut();
        let mut pointers: Vec<_> = arguments.iter().map(pointer).collect();
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            hStream: stream.cu_stream(),
            attrs: &raw mut early,
            numAttrs: u32::from(self.is_early),
        };
        // SAFETY: each call site passes the parameters that its kernel declares, and the driver
        // copies them and the attributes before it returns.
        let status = unsafe {
            sys::cuLaunchKernelEx(&config, self.handle, pointers.as_mut_ptr(), std::ptr::null_mut())
        };
        Ok(status.result()?)
    }
}
