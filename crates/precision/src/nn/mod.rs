//! Drop-in replacements for Burn's layers and functions, with the same weights under the same names.
//!
//! No model needs them for mixed precision. They are for speed on a CPU, where Burn fuses nothing, and
//! for `sync_batchnorm`. On a GPU they run the stock code, except for the recurrent layers and
//! [`zero_pad`], which are faster there. Make each layer from the stock one, with `.into()`.
//!
//! [`one_hot`], [`sort_with_indices`] and [`topk_with_indices`] replace functions of Burn's that read a
//! tensor on the host, and so break a compiled step's graph.
//!
//! ```
//! use burn::nn::conv::Conv2dConfig;
//! use burn::tensor::{Device, Tensor};
//! use nilas_precision::nn::{Conv2d, relu};
//!
//! let device = Device::flex().autodiff();
//! let conv: Conv2d = Conv2dConfig::new([3, 8], [3, 3]).init(&device).into();
//! let output = relu(conv.forward(Tensor::ones([1, 3, 10, 10], &device)));
//! assert_eq!(output.dims(), [1, 8, 8, 8]);
//! ```
//!
//! On a CPU, a convolution whose kernel has three rows may use Winograd's method. Its rounding then
//! depends on up to three more rows of the input.

mod batch_norm;
mod functions;
mod layers;
mod recurrent;
mod transformer;
mod without_reads;
mod wrapper;

pub(crate) use functions::or_stock;
pub use functions::{attention, conv3d, gelu, linear, relu, rms_norm, silu, zero_pad};
pub use without_reads::{one_hot, sort_with_indices, topk_with_indices};
pub(crate) use wrapper::SYNCHRONIZED;
pub use wrapper::Tuned;

/// Faster on the CPU. Under `sync_batchnorm`, it pools its statistics over the ranks.
pub type BatchNorm = Tuned<burn::nn::BatchNorm>;
/// Faster on any device, and far faster in a compiled step. It also runs in `64-true`.
pub type Lstm = Tuned<burn::nn::Lstm>;
/// Two of [`Lstm`].
pub type BiLstm = Tuned<burn::nn::BiLstm>;
/// Far faster in a compiled step. It also runs in `64-true`, where it computes in `f32`.
pub type Gru = Tuned<burn::nn::Gru>;
/// Two of [`Gru`].
pub type BiGru = Tuned<burn::nn::BiGru>;
/// Far faster in a compiled step. It also runs in `64-true`, where it computes in `f32`.
pub type Rnn = Tuned<burn::nn::Rnn>;
/// Faster on the CPU.
pub type Conv2d = Tuned<burn::nn::conv::Conv2d>;
/// Faster on the CPU.
pub type Conv3d = Tuned<burn::nn::conv::Conv3d>;
/// Faster on the CPU.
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
