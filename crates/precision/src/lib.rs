//! Mixed precision for Burn: autocast over `f32` weights, and a dynamic loss scaler.
//!
//! Write the model as ordinary `f32` Burn code, and run it inside [`autocast`]. On a CUDA GPU the
//! compiler then computes its matrix products, convolutions and attention in half precision, in the
//! forward and the backward pass. The tensors that your code sees stay `f32`.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::tensor::{DType, Device, FloatDType, Tensor};
//! use nilas_precision::{LossScaler, autocast};
//!
//! let device = Device::flex().autodiff();
//! let model = LinearConfig::new(4, 4).init(&device);
//! let mut scaler = LossScaler::new();
//!
//! let input = Tensor::<2>::ones([2, 4], &device);
//! let loss = autocast(FloatDType::F16, || model.forward(input).mean());
//! assert_eq!(loss.dtype(), DType::F32);
//! // There are no gradients if one of them has overflowed. Skip the update then.
//! let gradients = scaler.backward(&model, loss)?;
//! assert_eq!(gradients.map(|gradients| gradients.len()), Some(2));
//! # Ok::<(), nilas_precision::Error>(())
//! ```

mod cast;
mod gradients;
pub mod loss;
mod mixed;
pub mod nn;
mod release;
mod scaler;
mod sync_check;
mod weights;

pub use cast::{cast, full_precision, widen};
pub use mixed::{MixedPrecision, PrecisionMode};
pub use nilas_core::{Error, NonFinite, Result};
pub use nilas_kernels::{autocast, backward, compute_dtype};
pub use release::release;
pub use scaler::LossScaler;
pub use weights::prepare;

/// What the other Nilas crates need of this one. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::sync_check::check_sync_batchnorm;
    pub use crate::weights::{has_only_f32_weights, round_factor};
}
