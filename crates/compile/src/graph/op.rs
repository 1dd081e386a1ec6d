//! The operations.

use burn_std::DType;

use super::pointwise::{Binary, Number, Unary};
use crate::calls::Fused;
use crate::calls::depthwise::Depthwise;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A dense tensor from outside.
    Input(usize),
    Constant(Number),
    /// The scalar of this number, which each run gives anew.
    Scalar(usize),
    /// The position along an axis.
    Iota(usize),
    /// Draws between 0 and 1, both excluded. They depend on the input, a key of two integers, and on
    /// their position alone, so they can be made again in place of being stored.
    Uniform,

    Unary(Unary),
    Binary(Binary),
    /// The second input where the first is true, and otherwise the third.
    Where,
    Cast,
    /// The first input, with the second laid over it from these positions on.
    Overlay(Vec<usize>),
    /// The first input, at the positions along this axis that the second gives.
    Gather(usize),

    Reshape,
    Permute(Vec<usize>),
    Expand,
    Window(Vec<Stride>),

    /// The axes keep a length of 1.
    Reduce(Reduction, Vec<usize>),
    /// Writes its input to dense memory.
    Store,

    /// The product of two inputs of this type, with the same leading axes. A third is a bias for each column.
    Matmul(DType),
    /// A convolution of channels-last tensors with five axes. The inputs are the two others of the input, the
    /// filter and the output, in that order. A forward one with aligned channels may also have an
    /// `f32` bias of one axis, and then a residual, which are added to it.
    Convolve(Direction, Convolution),
    /// The rows of the first input, plus those of the third at the row numbers in the second, which
    /// has one for each row of the third, or one for each of its elements.
    AddRows,
    /// A handwritten kernel from `calls`.
    Fused(Fused),
    /// The trace's fallback of this number, which Burn runs on operands of these types.
    Fallback(usize, Vec<DType>),
    /// One of several results.
    Result(usize),
}

impl Op {
    pub fn is_matmul(&self) -> bool {
        matches!(self, Self::Matmul(_))
    }

    pub fn is_convolution(&self) -> bool {
        matches!(self, Self::Convolve(..)) || self.as_fused::<Depthwise>().is_some()
    }

    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Permute(_) | Self::Expand | Self::Window(_))
            || *self == Self::Unary(Unary::Again)
    }

    /// Whether a generated kernel computes it at any position where it is needed.
    pub fn is_inline(&self) -> bool {
        match self {
            Self::Constant(_) | Self::Scalar(_) | Self::Iota(_) | Self::Uniform => true,
            Self::Unary(_) | Self::Binary(_) | Self::Where | Self::Cast => true,
            Self::Overlay(_) | Self::Gather(_) => true,
            Self::Reshape | Self::Permute(_) | Self::Expand | Self::Window(_) => true,
            Self::Input(_) | Self::Reduce(..) | Self::Store | Self::Result(_) => false,
            Self::Matmul(_) | Self::Convolve(..) | Self::AddRows => false,
            Self::Fused(_) | Self::Fallback(..) => false,
        }
    }
}

/// A float of one byte, by the bits of its exponent and its mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8 {
    /// Up to 448, with an error of 6%.
    E4M3,
    /// Up to 57,344, with an error of 12%.
    E5M2,
}

/// Position `i` of a window shows position `(offset + step · i) / repeats` of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stride {
    pub offset: usize,
    pub step: isize,
    pub repeats: usize,
}

impl Stride {
    pub const WHOLE: Self = Self::new(0, 1);

    pub const fn new(offset: usize, step: isize) -> Self {
        Self { offset, step, repeats: 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
    /// `Σ(x − mean x)²` in one pass, by Welford's method. Only `passes::sums` makes it.
    SquaredDeviations,
}

impl Reduction {
    /// The function that combines its values two at a time, if there is one.
    pub fn combine(self) -> Option<Binary> {
        match self {
            Self::Sum => Some(Binary::Add),
            Self::Product => Some(Binary::Mul),
            Self::Max => Some(Binary::Max),
            Self::Min => Some(Binary::Min),
            Self::SquaredDeviations => None,
        }
    }

    /// The result for no values. An infinity stands for an integer type's limit.
    pub fn identity(self) -> f64 {
        match self {
            Self::Sum | Self::SquaredDeviations => 0.0,
            Self::Product => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        }
    }
}

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// The output.
    Forward,
    /// The input's gradient.
    InputGradient,
    /// The filter's gradient.
    FilterGradient,
}

impl Direction {
    /// The index of the computed tensor among the input, the filter and the output.
    pub fn place(self) -> usize {
        match self {
            Self::InputGradient => 0,
            Self::FilterGradient => 1,
            Self::Forward => 2,
        }
    }
}

/// A convolution's settings along frames, rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// The step between outputs.
    pub stride: [usize; 3],
    /// The zeros before and after the input.
    pub padding: [(usize, usize); 3],
    /// The step between taps.
    pub dilation: [usize; 3],
    /// How many sets of channels don't mix.
    pub groups: usize,
}
