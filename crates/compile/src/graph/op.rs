//! The operations.

use burn_std::DType;

use super::pointwise::{Binary, Number, Unary};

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

    /// Of two inputs of this type, with the same leading axes. A third is a bias for each column.
    Matmul(DType),
    /// A matrix in FP8, given its largest magnitude. Only matrix products read it, and they take it for
    /// one of their own type.
    Quantize(Fp8),
    /// Of dense, channels-last tensors of five axes. The inputs are the two others of the input, the
    /// filter and the output, in that order. A forward one with aligned channels may also have an
    /// `f32` bias of one axis, and then a residual, which are added to it.
    Convolve(Direction, Convolution),
    /// The same for tensors of this type whose channels don't mix. The filter is the second input, and
    /// is `f32` with its channels last. Its gradient comes as partial sums along the first axis.
    Depthwise(Direction, Convolution, DType),
    /// The rows of the first input, plus those of the third at the row numbers in the second, which
    /// has one for each row of the third, or one for each of its elements.
    AddRows,
    /// Of queries, keys and values, then [`Attention::extras`]. Its results are the output as
    /// `[batch, queries, heads, width]`, and each query's softmax statistics.
    Attention(Attention),
    /// Of the same, then the two results and the output's gradient. It gives three gradients, laid
    /// out as the output is.
    AttentionGradient(Attention),
    /// The trace's fallback of this number, which Burn runs on operands of these types.
    Fallback(usize, Vec<DType>),
    /// One of several results.
    Result(usize),
}

/// A pattern for the operations that [are inline](Op::is_inline). With it, a match on an operation
/// needs no wildcard, and so doesn't compile until it handles a new kind of call.
macro_rules! inline_ops {
    () => {
        Op::Constant(_)
            | Op::Scalar(_)
            | Op::Iota(_)
            | Op::Uniform
            | Op::Unary(_)
            | Op::Binary(_)
            | Op::Where
            | Op::Cast
            | Op::Overlay(_)
            | Op::Gather(_)
            | Op::Reshape
            | Op::Permute(_)
            | Op::Expand
            | Op::Window(_)
    };
}
pub(crate) use inline_ops;

impl Op {
    pub fn is_matmul(&self) -> bool {
        matches!(self, Self::Matmul(_))
    }

    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Permute(_) | Self::Expand | Self::Window(_))
    }

    /// Whether a generated kernel computes it at any position where it is needed.
    pub fn is_inline(&self) -> bool {
        match self {
            inline_ops!() => true,
            Self::Input(_) | Self::Reduce(..) | Self::Store | Self::Result(_) => false,
            Self::Quantize(_) => false,
            Self::Matmul(_) | Self::Convolve(..) | Self::AddRows | Self::Fallback(..) => false,
            Self::Depthwise(..) | Self::Attention(_) | Self::AttentionGradient(_) => false,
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
            Self::Max => Some(Binary::Max),
            Self::Min => Some(Binary::Min),
            Self::SquaredDeviations => None,
        }
    }

    /// The result for no values. An infinity stands for an integer type's limit.
    pub fn identity(self) -> f64 {
        match self {
            Self::Sum | Self::SquaredDeviations => 0.0,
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
    /// Of what is computed, among the input, the filter and the output.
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

/// `dropout(softmax(fill(scale · q · kᵀ) + bias)) · v`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub dtype: DType,
    /// Above 0.
    pub scale: Number,
    /// What a mask's true places score, if there is a mask.
    pub fill: Option<Number>,
    pub has_bias: bool,
    /// The chance that a weight is kept, if any are dropped.
    pub keep: Option<Number>,
    /// What the weights are multiplied by.
    pub gain: Number,
    /// The output of a query whose scores are all minus infinity: 0 or NaN.
    pub empty: Number,
}

impl Attention {
    /// Whether there is an input for the mask, the bias and the dropout's key.
    pub fn extras(&self) -> [bool; 3] {
        [self.fill.is_some(), self.has_bias, self.keep.is_some()]
    }
}
