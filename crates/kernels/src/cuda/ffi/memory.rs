//! Device memory. Outside `ffi`, a [`DeviceSlice`] is the only way to name any.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use burn::backend::TensorMetadata;
use burn_cubecl::tensor::CubeTensor;
use cubecl_cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;
use cudarc::driver::sys::{self, CUmemPool_attribute as PoolAttribute, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use super::Address;
use crate::base::error::{Error, Result};

/// Bytes of device memory, which stay allocated for as long as this or a clone of it lives.
#[derive(Clone)]
pub struct DeviceSlice {
    pub(super) address: Address,
    bytes: usize,
    owner: Arc<dyn Send + Sync>,
}

/// The start of a borrowed [`DeviceSlice`], or null, laid out as a kernel's pointer is.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Pointer<'a>(pub(super) Address, PhantomData<&'a DeviceSlice>);

impl DeviceSlice {
    /// New memory from the [`Pool`], which is taken and freed in the order of `stream`.
    pub fn allocate(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        // SAFETY: the stream is live.
        match unsafe { result::malloc_async(stream.cu_stream(), bytes.max(1)) } {
            Ok(address) => {
                let owner = Arc::new(Allocation { address, stream: stream.clone() });
                Ok(Self { address, bytes, owner })
            }
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::OutOfMemory(format!("{} MiB more were needed", bytes.div_ceil(1 << 20))))
            }
            Err(other) => Err(other.into()),
        }
    }

    /// The memory under a dense tensor, which CubeCL then neither frees nor moves.
    pub fn of_tensor(tensor: &CubeTensor) -> Result<Self> {
        let handle = tensor.handle.clone();
        let guard = tensor.client.get_resource::<<CudaRuntime as Runtime>::Server>(handle.clone());
        let guard = guard.map_err(Error::from_burn)?;
        let address = guard.resource().ptr;
        let bytes = tensor.shape().num_elements() * tensor.dtype.size();
        assert!(bytes as u64 <= guard.resource().size, "a tensor is larger than its memory");
        Ok(Self { address, bytes, owner: Arc::new(Mutex::new((guard, handle))) })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn part(&self, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= self.bytes, "a part lies outside its device memory");
        Self { address: self.address + offset as Address, bytes, owner: self.owner.clone() }
    }

    /// The same memory. `guard` is dropped with the last slice that is made from the result.
    pub fn guarded(self, guard: impl Send + Sync + 'static) -> Self {
        Self { owner: Arc::new((self.owner, guard)), ..self }
    }

    pub fn pointer(&self) -> Pointer<'_> {
        Pointer(self.address, PhantomData)
    }

    pub fn pointer_at(&self, offset: usize) -> Pointer<'_> {
        assert!(offset < self.bytes, "a pointer lies outside its device memory");
        Pointer(self.address + offset as Address, PhantomData)
    }

    pub fn copy_from(&self, stream: &CudaStream, source: &Self) -> Result<()> {
        assert_eq!(self.bytes, source.bytes);
        // SAFETY: both are live device memory of this many bytes.
        Ok(unsafe {
            result::memcpy_dtod_async(self.address, source.address, self.bytes, stream.cu_stream())
        }?)
    }

    pub fn fill(&self, stream: &CudaStream, byte: u8) -> Result<()> {
        // SAFETY: this is live device memory of this many bytes.
        Ok(unsafe { result::memset_d8_async(self.address, byte, self.bytes, stream.cu_stream()) }?)
    }
}

struct Allocation {
    address: Address,
    stream: Arc<CudaStream>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // Any thread may drop a buffer. A failure here means a dead context, which the next call reports.
        let _ = self.stream.context().bind_to_thread();
        // SAFETY: only work queued earlier on this stream uses the memory.
        let _ = unsafe { result::free_async(self.address, self.stream.cu_stream()) };
    }
}

/// The driver's stream-ordered pool, from which all of our own memory comes.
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
