//! The operations of a pass, one to a file.
//!
//! A file holds all that there is to know about its operation: the method of [`Value`] that checks
//! the shapes and records it, and its [`Operation`]. To add one, write that file, name it in the list
//! below, and give each [`Engine`] the kernels that it needs.

mod add;
mod attention;
mod cast;
mod concat;
mod conv;
mod dropout;
mod leaf;
mod norm;
pub(crate) mod operation;
pub(crate) mod recording;
mod reshape;
mod upsample;
mod upsampled_conv;
mod window;

use burn::tensor::Tensor;
use operation::{Backward, Forward, Operation, Properties, Twin};
pub use recording::{Pass, Value};

use crate::base::error::Result;
use crate::engine::Engine;

/// Declares [`Op`], with a variant for each operation, and passes each call on to that variant.
macro_rules! operations {
    ($($file:ident::$name:ident,)*) => {
        /// Any operation.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Op {
            $($name($file::$name),)*
        }

        $(impl From<$file::$name> for Op {
            fn from(operation: $file::$name) -> Self {
                Self::$name(operation)
            }
        })*

        impl Operation for Op {
            fn properties(&self) -> Properties {
                match self {
                    $(Self::$name(operation) => operation.properties(),)*
                }
            }

            fn twin(&self, twin: &Twin) -> Tensor<5> {
                match self {
                    $(Self::$name(operation) => operation.twin(twin),)*
                }
            }

            fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
                match self {
                    $(Self::$name(operation) => operation.forward(forward),)*
                }
            }

            fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
                match self {
                    $(Self::$name(operation) => operation.backward(backward),)*
                }
            }
        }
    };
}

operations! {
    add::Add,
    attention::Attention,
    cast::Cast,
    concat::Concat,
    conv::Conv,
    dropout::Dropout,
    leaf::Leaf,
    norm::Norm,
    reshape::Reshape,
    upsample::Upsample,
    upsampled_conv::UpsampledConv,
    window::Window,
}

impl Op {
    #[cfg(feature = "internal-lowering")]
    pub fn seed_mut(&mut self) -> Option<&mut u64> {
        if let Self::Dropout(dropout) = self { Some(&mut dropout.0.seed) } else { None }
    }

    /// Which of the pass's tensors this is, if it is one.
    pub fn leaf_index(&self) -> Option<usize> {
        if let Self::Leaf(leaf) = self { Some(leaf.index) } else { None }
    }
}
