//! Burn's usual layers as single operations on the CPU, in Burn's own order of axes.
//!
//! Each gives `None` unless its tensors are `f32`, on the CPU, not empty and of shapes that fit. The
//! caller then takes Burn's own code. Work is divided by shape alone, so the number of threads never
//! changes a result.

mod activation;
mod allocator;
mod attention;
mod conv;
mod cross_entropy;
mod dropout;
mod linear;
mod max_pool;
mod norm;
mod operand;
mod sums;
mod window;

pub use activation::{gelu, relu, silu};
pub use attention::{Attention, attention};
pub use conv::conv2d;
pub use cross_entropy::cross_entropy;
pub use dropout::dropout;
pub use linear::linear;
pub use max_pool::max_pool2d;
pub use norm::{batch_norm, group_norm, layer_norm};
pub use operand::{Outcome, serves};
pub use window::Window;
