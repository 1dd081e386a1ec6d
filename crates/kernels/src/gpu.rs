//! Finds and checks NVIDIA GPUs.
//!
//! Burn panics when the driver, NVRTC or the CUDA headers are missing. [`open`] looks first.

use burn::tensor::{Device, FloatDType};

use crate::cuda;
use crate::error::{Error, Result, ensure};

/// How many GPUs this process can see: at least one, or an error that says why there is none.
pub fn count() -> Result<usize> {
    cuda::count()
}

/// Checks that GPU `index` exists and that kernels can be compiled for it. Takes no GPU memory.
pub fn describe(index: usize) -> Result<Description> {
    cuda::describe(index)
}

/// The Burn device for GPU `index`, after the checks of [`describe`].
pub fn open(index: usize) -> Result<Device> {
    cuda::open(index)
}

/// Waits until the device has done all that was queued, by Burn and by this crate.
pub fn wait(device: &Device) -> Result<()> {
    device.sync().map_err(Error::from_burn)?;
    cuda::wait(device)
}

/// The device memory that this process holds; `None` for a device that isn't a CUDA GPU.
pub fn memory(device: &Device) -> Result<Option<Memory>> {
    cuda::memory(device)
}

/// Returns unused memory to the driver and starts [`Memory::peak`] afresh.
pub fn reset_memory_peak(device: &Device) -> Result<()> {
    cuda::reset_memory_peak(device)
}

/// What a GPU is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The product name.
    pub name: String,
    /// The major and minor compute capability.
    pub capability: (u32, u32),
}

impl Description {
    /// Describes a GPU by its name and compute capability.
    pub fn new(name: impl Into<String>, capability: (u32, u32)) -> Self {
        let name = name.into();
        Self { name, capability }
    }

    /// Checks that the GPU can compute in `dtype`.
    pub fn require(&self, dtype: FloatDType) -> Result<()> {
        let (type_name, needed, remedy) = match dtype {
            FloatDType::BF16 => ("bf16", (8, 0), "16-mixed"),
            FloatDType::F16 => ("f16", (5, 3), "32-true"),
            _ => return Ok(()),
        };
        let (name, (major, minor)) = (&self.name, self.capability);
        ensure!(
            self.capability >= needed,
            "{name} (compute capability {major}.{minor}) has no {type_name} arithmetic, which \
             needs {}.{}; use the precision {remedy}",
            needed.0,
            needed.1
        );
        Ok(())
    }
}

/// Device memory in bytes, over Burn's pools and ours.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Memory {
    /// Held by live tensors and buffers.
    pub in_use: u64,
    /// The most that was in use. Burn's share is sampled where tuned operations end: for a few
    /// steps, and then whenever our own share reaches a new high.
    pub peak: u64,
    /// Taken from the driver, in use or not.
    pub reserved: u64,
}
