//! Mixed precision for Burn: autocast over `f32` master weights, and a dynamic loss scaler.
//!
//! [`prepare`] makes the weights of Burn's stock layers follow [`autocast`]. Burn never converts
//! between float types by itself, so inputs go through [`cast`] and outputs through [`widen`] or a
//! [`loss`]. The few stock layers that can't follow have stand-ins in [`nn`].
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::tensor::{DType, Device, FloatDType, Tensor};
//! use nilas_precision::{LossScaler, PrecisionMode, autocast, backward, cast, prepare, widen};
//!
//! let device = Device::flex().autodiff();
//! let mut model = LinearConfig::new(4, 4).init(&device);
//! prepare(&mut model, PrecisionMode::F16Mixed)?;
//! let mut scaler = LossScaler::new().init_scale(1024.0);
//!
//! let input = Tensor::<2>::ones([2, 4], &device);
//! let output = autocast(FloatDType::F16, || model.forward(cast(input)));
//! assert_eq!(output.dtype(), DType::F16);
//! let gradients = backward(&(widen(output).mean() * scaler.scale()))?;
//! let gradient = model.weight.grad(&gradients).unwrap() / scaler.scale();
//! assert_eq!((gradient.dtype(), gradient.sum().into_scalar::<f32>()), (DType::F32, 4.0));
//! scaler.record(None)?;
//! # Ok::<(), nilas_precision::Error>(())
//! ```

mod cast;
mod gradients;
mod lora;
pub mod loss;
mod mixed;
pub mod nn;
mod scaler;
mod weights;

pub use cast::{cast, full_precision, widen};
pub use mixed::{MixedPrecision, PrecisionMode};
pub use nilas_core::{Error, NonFinite, Result};
pub use nilas_kernels::{autocast, backward, compute_dtype};
pub use scaler::LossScaler;
pub use weights::{prepare, release};

/// What the other Nilas crates need of this one. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::weights::{check_sync_batchnorm, warn_of_own_parameters};
}
