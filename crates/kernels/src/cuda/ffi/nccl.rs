//! NCCL's collectives.

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, Mutex};

use burn::tensor::FloatDType;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, sys::CUstream};
use cudarc::nccl::sys::ncclDataType_t::{self, ncclUint8};
use cudarc::nccl::sys::ncclRedOp_t::{self, ncclSum};

use super::Address;
use super::library::{api, message};
use super::memory::DeviceSlice;
use crate::base::error::{Error, Result};
use crate::cuda::buffer::Buffer;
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
        let [kind, detail] = unsafe {
            let detail = (self.ncclGetLastError)(std::ptr::null_mut());
            [message((self.ncclGetErrorString)(status)), message(detail)]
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
    stream: Arc<CudaStream>,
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
    pub fn join(id: UniqueId, rank: usize, ranks: usize, stream: Arc<CudaStream>) -> Result<Self> {
        let api = Api::get()?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the call writes one handle.
        let status =
            unsafe { (api.ncclCommInitRank)(&mut handle, ranks as c_int, id, rank as c_int) };
        Health(api, handle).settle("start-up", status)?;
        Ok(Self { api, handle, stream, ranks })
    }

    pub fn health(&self) -> Health {
        Health(self.api, self.handle)
    }

    /// Queues a collective. `call` gets the library, the communicator and the stream.
    fn queue(&self, name: &str, call: impl Fn(&Api, *mut c_void, CUstream) -> c_int) -> Result<()> {
        self.health().settle(name, call(self.api, self.handle, self.stream.cu_stream()))
    }

    pub fn all_gather(&mut self, from: &CudaSlice<u8>, to: &mut CudaSlice<u8>) -> Result<()> {
        let lens = [from.len(), to.len()];
        let (from, _read) = from.device_ptr(&self.stream);
        let (to, _written) = to.device_ptr_mut(&self.stream);
        self.gather_bytes([from, to], lens)
    }

    pub fn gather_shards(&mut self, shard: &DeviceSlice, whole: &DeviceSlice) -> Result<()> {
        self.gather_bytes([shard.address, whole.address], [shard.bytes(), whole.bytes()])
    }

    fn gather_bytes(&self, [from, to]: [Address; 2], [own, all]: [usize; 2]) -> Result<()> {
        assert_eq!(all, own * self.ranks);
        // SAFETY: the handles are live, and both callers give the lengths of the two buffers.
        self.queue("all-gather", |api, handle, stream| unsafe {
            (api.ncclAllGather)(from, to, own, ncclUint8, handle, stream)
        })
    }

    pub fn reduce_scatter(&mut self, whole: &DeviceSlice, shard: &Buffer) -> Result<()> {
        assert_eq!(whole.bytes(), shard.bytes() * self.ranks);
        let (at, count, kind) = describe(shard);
        // SAFETY: the handles are live, `shard` holds `count` floats, and `whole` as many for each rank.
        self.queue("reduce-scatter", |api, handle, stream| unsafe {
            (api.ncclReduceScatter)(whole.address, at, count, kind, ncclSum, handle, stream)
        })
    }

    pub fn all_reduce(&mut self, buffer: &Buffer) -> Result<()> {
        let (at, count, kind) = describe(buffer);
        // SAFETY: the handles are live, and the buffer holds `count` floats.
        self.queue("all-reduce", |api, handle, stream| unsafe {
            (api.ncclAllReduce)(at, at, count, kind, ncclSum, handle, stream)
        })
    }

    pub fn broadcast(&mut self, buffer: &Buffer, root: usize) -> Result<()> {
        let (at, count, kind) = describe(buffer);
        // SAFETY: the handles are live, and the buffer holds `count` floats.
        self.queue("broadcast", |api, handle, stream| unsafe {
            (api.ncclBroadcast)(at, at, count, kind, root as c_int, handle, stream)
        })
    }
}

fn describe(buffer: &Buffer) -> (Address, usize, ncclDataType_t) {
    let kind = match buffer.dtype {
        FloatDType::F64 => ncclDataType_t::ncclFloat64,
        FloatDType::F16 => ncclDataType_t::ncclFloat16,
        FloatDType::BF16 => ncclDataType_t::ncclBfloat16,
        _ => ncclDataType_t::ncclFloat32,
    };
    (buffer.memory.address, buffer.len, kind)
}
