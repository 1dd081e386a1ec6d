//! The CPU kernels behind the drop-in layers and the optimizers. They are no part of the API.
//!
//! A layer is one operation of autodiff, and keeps Burn's order of axes. It returns `None` unless its
//! tensors are `f32`, on the CPU, not empty and of shapes that fit. The caller then runs Burn's own
//! code. Work is divided by shape alone, so the number of threads never changes a result.
//!
//! No kernel is generic over the rank. It would then be compiled with its caller's crate, which may
//! not be optimized.

mod activation;
mod allocator;
mod attention;
mod conv;
mod cross_entropy;
mod dropout;
mod gemm;
mod linear;
mod math;
mod max_pool;
mod norm;
mod operand;
mod parallel;
mod rms_norm;
mod transpose;
mod update;
mod window;

pub use activation::{gelu, relu, silu};
pub use attention::{Attention, attention};
pub use conv::convolution;
pub use cross_entropy::cross_entropy;
pub use dropout::dropout;
pub use linear::linear;
pub use max_pool::max_pool2d;
pub use norm::{batch_norm, group_norm, layer_norm};
pub use operand::{Outcome, serves};
pub use rms_norm::rms_norm;
pub(crate) use update::{accumulate, make_contiguous, squared_norms, update_in_chunks};
pub use window::Window;
