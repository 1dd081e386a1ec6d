//! What identifies a convolution to those who compute it.

use burn::tensor::FloatDType;
pub(super) use nilas_compile::Direction;

use super::buffer::Buffer;
use crate::base::geometry::ConvShape;
use crate::base::tuning::Tuning;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub direction: Direction,
    pub shape: ConvShape,
    /// Whether a forward one has [`Addends`], which cost cuDNN a pass of their own.
    pub has_addends: bool,
    pub dtype: FloatDType,
    pub tuning: Tuning,
}

/// The input, the filter and the output, or their gradients.
pub(super) type Operands<'a> = [&'a Buffer; 3];

/// What is to be added to the result.
#[derive(Clone, Copy, Default)]
pub(super) struct Addends<'a> {
    pub bias: Option<&'a Buffer>,
    pub residual: Option<&'a Buffer>,
}
