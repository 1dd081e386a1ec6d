//! cuDNN's graph API: descriptors, their attributes, and running a plan.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

pub use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind,
};
use cudarc::cudnn::sys::{
    cudnnBackendAttributeType_t as Type, cudnnBackendHeurMode_t, cudnnConvolutionMode_t,
    cudnnDataType_t,
};
use cudarc::driver::{CudaStream, sys::CUstream};

use super::library::{api, load, message};
use super::memory::Pointer;
use crate::base::error::{Error, Result};
use crate::base::installation::Environments;

api! {
    "cuDNN 9", Cudnn, "NILAS_CUDNN_LIBRARY", ["libcudnn.so.9", "libcudnn.so"];
    fn cudnnCreate(*mut *mut c_void) -> c_int;
    fn cudnnGetVersion() -> usize;
    fn cudnnGetCudartVersion() -> usize;
    fn cudnnSetStream(*mut c_void, CUstream) -> c_int;
    fn cudnnGetErrorString(c_int) -> *const c_char;
    fn cudnnGetLastErrorString(*mut c_char, usize) -> ();
    fn cudnnBackendCreateDescriptor(Kind, *mut *mut c_void) -> c_int;
    fn cudnnBackendDestroyDescriptor(*mut c_void) -> c_int;
    fn cudnnBackendSetAttribute(*mut c_void, Name, Type, i64, *const c_void) -> c_int;
    fn cudnnBackendGetAttribute(*mut c_void, Name, Type, i64, *mut i64, *mut c_void) -> c_int;
    fn cudnnBackendFinalize(*mut c_void) -> c_int;
    fn cudnnBackendExecute(*mut c_void, *mut c_void, *mut c_void) -> c_int;
}

impl Api {
    /// Some engines ask for cuBLASLt by its name alone, and abort the process if that finds none. One in
    /// a Python environment is found so only once it is loaded.
    fn load_cublas_lt(&self) -> Result<()> {
        // SAFETY: the call takes nothing.
        let major = unsafe { (self.cudnnGetCudartVersion)() } / 1000;
        super::cublas_lt::version()?;
        let name = format!("libcublasLt.so.{major}");
        match Environments::active().library(&name) {
            Some(path) if load(name.as_ref()).is_err() => {
                load(path.as_os_str()).map(drop).map_err(|cause| {
                    Error::Unavailable(format!("cuDNN's cuBLASLt can't be loaded ({cause})"))
                })
            }
            _ => Ok(()),
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut detail = [0; 512];
        // SAFETY: the first call fills the buffer with a C string; the second returns a static one.
        let (detail, kind) = unsafe {
            (self.cudnnGetLastErrorString)(detail.as_mut_ptr(), detail.len() - 1);
            (message(detail.as_ptr()), message((self.cudnnGetErrorString)(status)))
        };
        Err(Error::Device(format!("cuDNN failed with {kind}. {detail}")))
    }
}

/// A handle on our stream, kept for the life of the process.
pub struct Cudnn(*mut c_void);

// SAFETY: a handle may move between threads, and the GPU's lock keeps its calls apart.
unsafe impl Send for Cudnn {}

impl Cudnn {
    pub fn new(stream: &CudaStream) -> Result<Self> {
        let api = Api::get()?;
        api.load_cublas_lt()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        api.check(unsafe { (api.cudnnCreate)(&mut handle) })?;
        // SAFETY: both handles are live.
        api.check(unsafe { (api.cudnnSetStream)(handle, stream.cu_stream()) })?;
        Ok(Self(handle))
    }

    pub fn version() -> Result<usize> {
        // SAFETY: the call takes nothing.
        Api::get().map(|api| unsafe { (api.cudnnGetVersion)() })
    }

    pub fn execute(&self, plan: &Descriptor, buffers: &Descriptor) -> Result<()> {
        // SAFETY: the handles are live, and the buffers fit the plan's shapes.
        plan.api
            .check(unsafe { (plan.api.cudnnBackendExecute)(self.0, plan.handle, buffers.handle) })
    }
}

/// An attribute's value.
pub enum Setting<'a> {
    Handle(&'a Cudnn),
    Descriptor(&'a Descriptor),
    Integers(&'a [i64]),
    Pointers(&'a [Pointer<'a>]),
    Float(f32),
    DataType(cudnnDataType_t),
    Mode(cudnnConvolutionMode_t),
    Heuristic(cudnnBackendHeurMode_t),
}

pub struct Descriptor {
    api: &'static Api,
    handle: *mut c_void,
}

// SAFETY: a descriptor may move between threads, and the GPU's lock keeps its calls apart.
unsafe impl Send for Descriptor {}

impl Descriptor {
    /// Creates, fills and finalizes a descriptor.
    pub fn new(kind: Kind, settings: &[(Name, Setting)]) -> Result<Self> {
        fn one<T>(value: &T) -> (usize, *const c_void) {
            (1, std::ptr::from_ref(value).cast())
        }
        let descriptor = Self::blank(kind)?;
        let api = descriptor.api;
        for (name, setting) in settings {
            let (kind, (count, values)) = match setting {
                Setting::Handle(cudnn) => (Type::CUDNN_TYPE_HANDLE, one(&cudnn.0)),
                Setting::Descriptor(other) => {
                    (Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, one(&other.handle))
                }
                Setting::Integers(values) => {
                    (Type::CUDNN_TYPE_INT64, (values.len(), values.as_ptr().cast()))
                }
                Setting::Pointers(values) => {
                    (Type::CUDNN_TYPE_VOID_PTR, (values.len(), values.as_ptr().cast()))
                }
                Setting::Float(value) => (Type::CUDNN_TYPE_FLOAT, one(value)),
                Setting::DataType(value) => (Type::CUDNN_TYPE_DATA_TYPE, one(value)),
                Setting::Mode(value) => (Type::CUDNN_TYPE_CONVOLUTION_MODE, one(value)),
                Setting::Heuristic(value) => (Type::CUDNN_TYPE_HEUR_MODE, one(value)),
            };
            // SAFETY: `values` points at `count` items of the stated type, which cuDNN copies.
            api.check(unsafe {
                (api.cudnnBackendSetAttribute)(descriptor.handle, *name, kind, count as i64, values)
            })?;
        }
        // SAFETY: the descriptor is live.
        api.check(unsafe { (api.cudnnBackendFinalize)(descriptor.handle) })?;
        Ok(descriptor)
    }

    pub fn integer(&self, name: Name) -> Result<i64> {
        let mut value = [0i64];
        self.read(name, Type::CUDNN_TYPE_INT64, &mut value)?;
        Ok(value[0])
    }

    /// An engine's numerical notes and its behaviour notes.
    pub fn notes(&self) -> Result<[Vec<u32>; 2]> {
        let read = |name, kind| {
            let mut notes = [0u32; 32];
            self.read(name, kind, &mut notes).map(|count| notes[..count].to_vec())
        };
        Ok([
            read(Name::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, Type::CUDNN_TYPE_NUMERICAL_NOTE)?,
            read(Name::CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, Type::CUDNN_TYPE_BEHAVIOR_NOTE)?,
        ])
    }

    /// Up to `most` descriptors that this one holds.
    pub fn children(&self, name: Name, kind: Kind, most: usize) -> Result<Vec<Self>> {
        let mut children = (0..most).map(|_| Self::blank(kind)).collect::<Result<Vec<_>>>()?;
        let mut handles: Vec<_> = children.iter().map(|child| child.handle).collect();
        children.truncate(self.read(name, Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut handles)?);
        Ok(children)
    }

    fn blank(kind: Kind) -> Result<Self> {
        let api = Api::get()?;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        api.check(unsafe { (api.cudnnBackendCreateDescriptor)(kind, &mut handle) })?;
        Ok(Self { api, handle })
    }

    fn read<T>(&self, name: Name, kind: Type, values: &mut [T]) -> Result<usize> {
        let (room, to) = (values.len(), values.as_mut_ptr().cast());
        let (get, mut count) = (self.api.cudnnBackendGetAttribute, 0);
        // SAFETY: the callers above pair `kind` with a `T` of its size, and cuDNN writes at most `room`.
        self.api.check(unsafe { get(self.handle, name, kind, room as i64, &mut count, to) })?;
        Ok((count as usize).min(room))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is live, and this is its only owner.
        unsafe { (self.api.cudnnBackendDestroyDescriptor)(self.handle) };
    }
}
