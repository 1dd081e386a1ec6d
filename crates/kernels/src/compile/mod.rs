//! Compiles a step of ordinary Burn code for a CUDA GPU.
//!
//! The code runs as always, but its operations are only recorded. They then run together, as fused
//! kernels and calls of cuBLASLt and cuDNN. A trainer does this by itself; a hand-written loop uses
//! [`step`], or a [`Replayer`].
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::tensor::{Device, Tensor};
//! use nilas_kernels::{compile, gpu};
//!
//! let device = gpu::open(0).unwrap_or_else(|_| Device::flex()).autodiff();
//! let model = LinearConfig::new(4, 2).init(&device);
//! let batch = Tensor::<2>::ones([8, 4], &device);
//! let gradients = compile::step(&device, || model.forward(batch).tanh().sum().backward())?;
//! assert!(model.weight.grad(&gradients).is_some());
//! # Ok::<(), nilas_kernels::Error>(())
//! ```

pub(crate) mod autocast;
mod recordings;
#[cfg(feature = "cuda")]
mod recurrence;
mod replayer;
mod scope;
mod stages;

use burn::tensor::Device;
#[doc(hidden)]
pub use recordings::{Access, Given, Learning, Recorded, Recordings, fingerprint};
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use recurrence::recur;
pub use replayer::{Input, Replayer};
#[doc(hidden)]
pub use {replayer::Replayed, scope::Scope, stages::Unfinished};

use crate::base::error::Result;
pub use crate::base::report::Report;
use crate::cuda;
#[cfg(not(feature = "cuda"))]
#[doc(hidden)]
pub use crate::cuda::recur;
#[doc(hidden)]
pub use crate::cuda::{Cell, Recomputation};

/// Runs `work`, and compiles the operations that it queues on `device`. On anything but a CUDA GPU
/// it only runs it.
///
/// Only the tensors that outlive `work` are stored, so it should hold the backward pass too.
pub fn step<R>(device: &Device, work: impl FnOnce() -> R) -> Result<R> {
    let scope = Scope::begin(device)?;
    let result = work();
    scope.end().map(|()| result)
}

/// Whether this thread's operations on `device` go to the compiler now.
#[doc(hidden)]
pub fn is_compiling(device: &Device) -> bool {
    cuda::Session::is_open(device)
}

/// What the compiler has done on `device` since [`start_report`], or since the process began.
pub fn report(device: &Device) -> Report {
    cuda::report(device)
}

/// Starts the report afresh. If it `times_kernels`, each step waits for the GPU.
pub fn start_report(device: &Device, times_kernels: bool) {
    cuda::start_report(device, times_kernels);
}
