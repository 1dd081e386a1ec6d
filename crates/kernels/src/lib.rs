//! Tuned CPU and CUDA operations for Burn.
//!
//! A [`Pass`] records a part of a model and runs it as one differentiable Burn operation: on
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

#[doc(hidden)]
pub mod autodiff;
mod base;
pub mod compile;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
#[doc(hidden)]
pub mod device;
mod doctor;
mod engine;
pub mod gpu;
#[doc(hidden)]
pub mod layers;
#[cfg(feature = "internal-lowering")]
#[doc(hidden)]
pub mod lowering;
mod ops;
mod pass;
mod program;
mod route;
#[cfg(feature = "internal-lowering")]
#[doc(hidden)]
pub mod sources;

#[doc(inline)]
pub use autodiff::backward;
pub use base::any_tensor::AnyTensor;
pub use base::autocast::{Autocast, compute_dtype};
pub use base::error::{Error, Result};
pub use base::geometry::ConvGeometry;
pub use base::installation::Finding;
#[doc(hidden)]
pub use base::notice;
pub use base::tuning::Tuning;
pub use compile::autocast::autocast;
#[doc(hidden)]
pub use compile::is_compiling;
pub use doctor::doctor;
pub use ops::{Pass, Value};
pub use route::plain;
