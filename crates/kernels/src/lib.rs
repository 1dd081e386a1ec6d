//! Runs ordinary Burn code fast.
//!
//! On a CUDA GPU, [`compile`] records a step's operations and runs them as fused kernels and calls of
//! cuBLASLt and cuDNN. Burn's CPU backend can't be intercepted, so there the drop-in layers of
//! `nilas_precision::nn` call this crate's SIMD kernels.

#[doc(hidden)]
pub mod autodiff;
mod base;
pub mod compile;
#[doc(hidden)]
pub mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
#[doc(hidden)]
pub mod device;
mod doctor;
pub mod gpu;
mod route;
#[cfg(feature = "internal-sources")]
#[doc(hidden)]
pub mod sources;

#[doc(inline)]
pub use autodiff::backward;
pub use base::any_tensor::AnyTensor;
pub use base::autocast::{Autocast, compute_dtype};
pub use base::error::{Error, Result};
pub use base::installation::Finding;
#[doc(hidden)]
pub use base::notice;
pub use base::tuning::Tuning;
pub use compile::autocast::autocast;
#[doc(hidden)]
pub use compile::is_compiling;
pub use doctor::doctor;
pub use route::plain;
