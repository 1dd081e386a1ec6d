//! Mixed precision for Burn: autocast over `f32` master weights, and a dynamic loss scaler.
//!
//! Inside [`autocast`], layers ask [`compute_dtype`] or call [`cast`] on their inputs and weights.
//! The cast is differentiable, so the weights and their gradients stay `f32`.
//!
//! ```
//! use burn::tensor::{DType, Device, FloatDType, Tensor};
//! use nilas_precision::{LossScaler, autocast, cast};
//!
//! let device = Device::flex().autodiff();
//! let weight = Tensor::<2>::ones([4, 4], &device).require_grad();
//! let input = Tensor::<2>::ones([2, 4], &device);
//! let mut scaler = LossScaler::new().init_scale(1024.0);
//!
//! let output = autocast(FloatDType::F16, || cast(input).matmul(cast(weight.clone())));
//! assert_eq!(output.dtype(), DType::F16);
//! let loss = output.cast(FloatDType::F32).mean();
//! let gradients = (loss * scaler.scale()).backward();
//! let gradient = weight.grad(&gradients).unwrap() / scaler.scale();
//! assert_eq!(gradient.sum().into_scalar::<f32>(), 4.0);
//! scaler.record(None)?;
//! # Ok::<(), nilas_precision::Error>(())
//! ```

mod autocast;
mod mixed;
mod scaler;

pub use autocast::{autocast, cast, compute_dtype};
pub use mixed::{MixedPrecision, PrecisionMode};
pub use nilas_core::{Error, NonFinite, Result};
pub use scaler::LossScaler;
