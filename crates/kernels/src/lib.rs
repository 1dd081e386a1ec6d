//! Tuned CPU and CUDA operations for Burn.
//!
//! A [`Pass`] records a stretch of a model and runs it as one differentiable Burn operation: on
//! cuDNN and our own kernels for CUDA tensors, on SIMD code for CPU tensors. Each operation has a
//! twin in plain Burn, which serves other backends and which [`plain`] selects.
//!
//! ```
//! use burn::tensor::{Device, FloatDType, Tensor};
//! use nilas_kernels::{ConvGeometry, Pass};
//!
//! let device = Device::flex().autodiff();
//! let clip = Tensor::<5>::ones([1, 4, 8, 8, 2], &device); // channels last
//! let weight = Tensor::<5>::ones([6, 2, 3, 3, 3], &device).require_grad();
//!
//! let pass = Pass::new(FloatDType::F32);
//! let hidden = pass.input(clip).conv(weight.clone(), None, ConvGeometry::causal([3, 3, 3]));
//! let [output] = pass.run([hidden])?;
//! assert_eq!(output.dims(), [1, 4, 8, 8, 6]);
//!
//! let gradients = nilas_kernels::backward(&output.mean())?;
//! assert!(weight.grad(&gradients).is_some());
//! # Ok::<(), nilas_kernels::Error>(())
//! ```

mod adamw;
mod any_tensor;
mod autocast;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
mod error;
pub mod gpu;
mod host_copy;
mod layout;
mod pass;
mod route;
mod transfer;
mod tuning;

pub use any_tensor::AnyTensor;
pub use autocast::{autocast, compute_dtype};
pub use error::{Error, Result};
pub use pass::{ConvGeometry, Pass, Value, backward};
pub use route::plain;
pub use tuning::Tuning;

/// What the other Nilas crates need of this one. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod device {
    pub use crate::adamw::{AdamWRates, AdamWStep, AdamWUpdate, Moments, adamw, squared_norms};
    pub use crate::cuda::{Nccl, NcclProgress, NcclTransfers, drop_all};
    pub use crate::host_copy::HostCopy;
    pub use crate::layout::Layout;
    pub use crate::pass::{GradientSink, backward_into, with_backward};
    pub use crate::route::runs_ahead;
    pub use crate::transfer::{Readback, Upload};
}
