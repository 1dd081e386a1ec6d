//! Finds and checks NVIDIA GPUs.
//!
//! Burn panics when the driver, NVRTC or the CUDA headers are missing. [`open`] looks first.

use burn::tensor::Device;

pub use crate::base::description::{Description, Memory};
use crate::base::error::Result;
use crate::cuda;

/// How many GPUs this process can see: at least one, or an error that says why there is none.
pub fn count() -> Result<usize> {
    cuda::count()
}

/// Checks that GPU `index` exists and that kernels can be compiled for it. Takes no GPU memory.
pub fn describe(index: usize) -> Result<Description> {
    cuda::describe(index)
}

/// Returns the Burn device for GPU `index`, after the checks of [`describe`].
pub fn open(index: usize) -> Result<Device> {
    cuda::open(index).inspect(|_| cuda::Session::note_gpu(index))
}

/// Waits until the device has done all that was queued, by Burn and by this crate.
pub fn wait(device: &Device) -> Result<()> {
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
