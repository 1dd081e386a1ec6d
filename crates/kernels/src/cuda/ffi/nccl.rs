//! NCCL's collectives.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Mutex;

use burn::tensor::{DType, FloatDType};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, sys::CUstream};
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t};

use super::Address;
use super::library::{api, message};
use super::memory::DeviceSlice;
use crate::base::error::{Error, Result};
use crate::cuda::locks::lock;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

api! {
    "NCCL", Nccl, "NILAS_NCCL_LIBRARY", ["libnccl.so.2", "libnccl.so"];
    fn ncclGetVersion(*mut c_int) -> c_int;
    fn ncclGetUniqueId(*mut UniqueId) -> c_int;
    fn ncclCommInitRank(*mut *mut c_void, c_int, UniqueId, c_int) -> c_int;
    fn ncclAllReduce(Address, Address, usize, ncclDataType_t, ncclRedOp_t, *mut c_void, CUstream) -> c_int;
    fn ncclBroadcast(Address, Address, usize, ncclDataType_t, c_int, *mut c_void, CUstream) -> c_int;
    fn ncclAllGather(Address, Address, usize, ncclDataType_t, *mut c_void, CUstream) -> c_int;
    fn ncclReduceScatter(Address, Address, usize, ncclDataType_t, ncclRedOp_t, *mut c_void, CUstream) -> c_int;
    fn ncclCommGetAsyncError(*mut c_void, *mut c_int) -> c_int;
    fn ncclGetErrorString(c_int) -> *const c_char;
    fn ncclGetLastError(*mut c_void) -> *const c_char;
}

/// `ncclInProgress`, which calls return under `NCCL_COMM_BLOCKING=0`.
const IN_PROGRESS: c_int = 7;

impl Api {
    fn check(&self, operation: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both return C strings that the library owns; the second ignores its argument.
        let (kind, detail) = unsafe {
            (
                message((self.ncclGetErrorString)(status)),
                message((self.ncclGetLastError)(std::ptr::null_mut())),
            )
        };
        Err(Error::Device(format!("NCCL failed in {operation}: {kind}. {detail}")))
    }
}

pub fn load() -> Result<()> {
    Api::get().map(drop)
}

/// As 10,000 · major + 100 · minor + patch.
pub fn version() -> Result<usize> {
    let api = Api::get()?;
    let mut version = 0;
    // SAFETY: the call writes one integer.
    api.check("start-up", unsafe { (api.ncclGetVersion)(&mut version) })?;
    Ok(version as usize)
}

pub fn unique_id() -> Result<UniqueId> {
    let api = Api::get()?;
    let mut id = UniqueId([0; 128]);
    // SAFETY: the call writes one identifier.
    api.check("start-up", unsafe { (api.ncclGetUniqueId)(&mut id) })?;
    Ok(id)
}

/// Kept for the life of the process: destroying one can wait for a peer that has died.
pub struct Communicator {
    api: &'static Api,
    handle: *mut c_void,
    pub ranks: usize,
}

/// Asks a communicator for errors that its own threads have met.
#[derive(Clone, Copy)]
pub struct Health(&'static Api, *mut c_void);

// SAFETY: NCCL lets any one thread at a time ask for a communicator's error, which is never destroyed.
unsafe impl Send for Health {}

impl Health {
    pub fn check(self) -> Result<()> {
        match self.status()? {
            IN_PROGRESS => Ok(()),
            status => self.0.check("a transfer", status),
        }
    }

    fn status(self) -> Result<c_int> {
        let Self(api, handle) = self;
        // Under `NCCL_COMM_BLOCKING=0` the query may finish a job, which two threads mustn't do at once.
        static QUERY: Mutex<()> = Mutex::new(());
        let _alone = lock(&QUERY);
        let mut status = 0;
        // SAFETY: the call writes one integer.
        api.check("a query", unsafe { (api.ncclCommGetAsyncError)(handle, &mut status) })?;
        Ok(status)
    }

    /// Sees a call through, as NCCL demands before the next. The watchdog bounds the wait.
    fn settle(self, operation: &str, mut status: c_int) -> Result<()> {
        while status == IN_PROGRESS {
            std::thread::yield_now();
            status = self.status()?;
        }
        self.0.check(operation, status)
    }
}

// SAFETY: a communicator may move between threads, and `&mut self` keeps its calls apart.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Joins on the GPU whose context is current.
    pub fn join(id: UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        let api = Api::get()?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        let status =
            unsafe { (api.ncclCommInitRank)(&mut handle, ranks as c_int, id, rank as c_int) };
        Health(api, handle).settle("start-up", status)?;
        Ok(Self { api, handle, ranks })
    }

    pub fn health(&self) -> Health {
        Health(self.api, self.handle)
    }

    pub fn all_gather(
        &mut self,
        stream: &CudaStream,
        from: &CudaSlice<u8>,
        to: &mut CudaSlice<u8>,
    ) -> Result<()> {
        let bytes = from.len();
        assert_eq!(to.len(), bytes * self.ranks);
        let (from, _read) = from.device_ptr(stream);
        let (to, _written) = to.device_ptr_mut(stream);
        let byte = ncclDataType_t::ncclUint8;
        // SAFETY: the handles are live, `from` holds `bytes`, and `to` as many for each rank.
        let status = unsafe {
            (self.api.ncclAllGather)(from, to, bytes, byte, self.handle, stream.cu_stream())
        };
        self.health().settle("all-gather", status)
    }

    pub fn gather_shards(
        &mut self,
        stream: &CudaStream,
        shard: &DeviceSlice,
        whole: &DeviceSlice,
    ) -> Result<()> {
        assert_eq!(whole.bytes(), shard.bytes() * self.ranks);
        let byte = ncclDataType_t::ncclUint8;
        // SAFETY: the handles are live, and `whole` holds a shard for each rank.
        let status = unsafe {
            (self.api.ncclAllGather)(
                shard.address,
                whole.address,
                shard.bytes(),
                byte,
                self.handle,
                stream.cu_stream(),
            )
        };
        self.health().settle("all-gather", status)
    }

    pub fn reduce_scatter(
        &mut self,
        stream: &CudaStream,
        whole: &DeviceSlice,
        shard: &DeviceSlice,
        dtype: FloatDType,
    ) -> Result<()> {
        assert_eq!(whole.bytes(), shard.bytes() * self.ranks);
        let count = shard.bytes() / DType::from(dtype).size();
        // SAFETY: the handles are live, `shard` holds `count` floats, and `whole` as many for each rank.
        let status = unsafe {
            (self.api.ncclReduceScatter)(
                whole.address,
                shard.address,
                count,
                data_type(dtype),
                ncclRedOp_t::ncclSum,
                self.handle,
                stream.cu_stream(),
            )
        };
        self.health().settle("reduce-scatter", status)
    }

    pub fn all_reduce(
        &mut self,
        stream: &CudaStream,
        memory: &DeviceSlice,
        dtype: FloatDType,
    ) -> Result<()> {
        let count = memory.bytes() / DType::from(dtype).size();
        // SAFETY: the handles are live, and the buffer holds `count` floats.
        let status = unsafe {
            (self.api.ncclAllReduce)(
                memory.address,
                memory.address,
                count,
                data_type(dtype),
                ncclRedOp_t::ncclSum,
                self.handle,
                stream.cu_stream(),
            )
        };
        self.health().settle("all-reduce", status)
    }

    pub fn broadcast(
        &mut self,
        stream: &CudaStream,
        memory: &DeviceSlice,
        dtype: FloatDType,
        root: usize,
    ) -> Result<()> {
        let count = memory.bytes() / DType::from(dtype).size();
        // SAFETY: the handles are live, and the buffer holds `count` floats.
        let status = unsafe {
            (self.api.ncclBroadcast)(
                memory.address,
                memory.address,
                count,
                data_type(dtype),
                root as c_int,
                self.handle,
                stream.cu_stream(),
            )
        };
        self.health().settle("broadcast", status)
    }
}

fn data_type(dtype: FloatDType) -> ncclDataType_t {
    match dtype {
        FloatDType::F64 => ncclDataType_t::ncclFloat64,
        FloatDType::F16 => ncclDataType_t::ncclFloat16,
        FloatDType::BF16 => ncclDataType_t::ncclBfloat16,
        _ => ncclDataType_t::ncclFloat32,
    }
}
