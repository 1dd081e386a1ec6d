//! Layers that stand in for Burn's, with the same weights under the same names.
//!
//! Make each from the stock layer, with `.into()`.
//!
//! ```
//! use burn::nn::BatchNormConfig;
//! use burn::tensor::{DType, Device, FloatDType, Tensor};
//! use nilas_precision::{autocast, cast, nn::BatchNorm};
//!
//! let device = Device::flex().autodiff();
//! let norm: BatchNorm = BatchNormConfig::new(3).init(&device).into();
//! let output = autocast(FloatDType::F16, || norm.forward(cast(Tensor::<2>::ones([4, 3], &device))));
//! assert_eq!((output.dtype(), norm.running_mean.value().dtype()), (DType::F16, DType::F32));
//! ```

mod adapted;
mod functions;
mod lstm;
mod on_cpu;
mod tuned;
mod wrapper;

pub use adapted::Adapted;
pub(crate) use functions::or_stock;
pub use functions::{attention, conv3d, gelu, linear, relu, rms_norm, silu};
pub use tuned::Tuned;
pub(crate) use wrapper::ADAPTED;

/// Computes in `f32`, and keeps its statistics in it.
pub type BatchNorm = Adapted<burn::nn::BatchNorm>;
/// Multiplies in the compute type, and keeps its cell in `f32`.
pub type Lstm = Adapted<burn::nn::Lstm>;
/// Two of [`Lstm`].
pub type BiLstm = Adapted<burn::nn::BiLstm>;
/// Computes in `f32`.
pub type Gru = Adapted<burn::nn::Gru>;
/// On cuDNN, or on our SIMD code.
pub type Conv2d = Tuned<burn::nn::conv::Conv2d>;
/// On cuDNN, or on our SIMD code.
pub type Conv3d = Tuned<burn::nn::conv::Conv3d>;
/// In one pass over the memory.
pub type RmsNorm = Tuned<burn::nn::RmsNorm>;
/// Faster on the CPU.
pub type Linear = Tuned<burn::nn::Linear>;
/// Faster on the CPU.
pub type LayerNorm = Tuned<burn::nn::LayerNorm>;
/// Faster on the CPU.
pub type GroupNorm = Tuned<burn::nn::GroupNorm>;
/// Faster on the CPU.
pub type Dropout = Tuned<burn::nn::Dropout>;
/// Faster on the CPU.
pub type TransformerEncoder = Tuned<burn::nn::transformer::TransformerEncoder>;
/// Faster on the CPU.
pub type MaxPool2d = Tuned<burn::nn::pool::MaxPool2d>;
