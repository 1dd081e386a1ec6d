//! What a device is to do, step by step.

// It is public only for `nilas-kernels`, and most of its names say all there is to say.
#![allow(missing_docs)]

mod arena;
mod cost;
mod in_place;
mod lower;
mod order;
mod print;
mod schedule;

use std::sync::Arc;

use burn_ir::ScalarIr;
use burn_std::DType;
pub(crate) use lower::{Lowering, build};
pub(crate) use schedule::{Kernel, Kind};

use crate::{Convolution, Direction, Fp8};

/// A buffer's place in [`Plan::buffers`].
pub type BufferId = usize;

/// The steps that compute a graph, and the memory that they use.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub buffers: Vec<Buffer>,
    /// The buffer of each of the graph's outputs. Several may have the same, which may be an input's.
    pub outputs: Vec<BufferId>,
    /// For each output, how many steps must have run for it to be there.
    pub ready_after: Vec<usize>,
    /// The size of the one allocation that holds every [`Place::Arena`].
    pub arena_bytes: usize,
    /// The CUDA source of each kernel, which [`INTRINSICS`](crate::INTRINSICS) and
    /// [`PRELUDE`](crate::PRELUDE) must precede. Each defines one, named `kernel`. From compute
    /// capability 9.0 on, it waits by itself for the kernels before it.
    pub sources: Vec<Arc<str>>,
}

/// Dense memory, aligned to at least 16 bytes.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub place: Place,
    pub dtype: DType,
    pub len: usize,
    /// The last step that uses it.
    pub last_use: usize,
}

/// Who owns a buffer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// It is the graph's input of this number.
    Input(usize),
    /// It starts at this byte of the arena.
    Arena(usize),
    /// It starts at this byte of an output that isn't written yet, or of an input that is no longer
    /// needed. If another tensor shares that input's memory, new memory must stand in for it.
    Within(BufferId, usize),
    /// Burn will see it, so it must come from Burn's pool.
    Tensor,
    /// A fallback makes it.
    Result,
}

/// A kernel's launch, a call of cuBLASLt or cuDNN, or an operation that Burn runs.
#[derive(Clone, Debug)]
pub enum Step {
    Launch(Launch),
    Matmul(Matmul),
    Convolve(Convolve),
    Fallback(Fallback),
}

/// A kernel's launch.
#[derive(Clone, Debug)]
pub struct Launch {
    pub label: String,
    /// Its place in [`Plan::sources`].
    pub source: usize,
    pub blocks: usize,
    pub threads: usize,
    /// Every launch of one source has the same dynamic shared memory.
    pub shared_bytes: usize,
    pub arguments: Vec<Argument>,
    /// How much it reads and writes, if that is known to be less than its whole buffers.
    pub moved_bytes: Option<usize>,
}

/// What a kernel is given.
#[derive(Clone, Copy, Debug)]
pub enum Argument {
    /// The address of this element of a buffer.
    Memory(BufferId, usize),
    Null,
    Int(i32),
    Float(f32),
    /// The run's scalar of this number, as a `float`.
    FloatScalar(usize),
    /// The run's scalar of this number, as a `long long`.
    IntegerScalar(usize),
}

/// The value of an [`Argument::IntegerScalar`]. A `u64` keeps its bits, even if an `i64` can't hold it.
pub fn integer_bits(scalar: ScalarIr) -> i64 {
    match scalar {
        ScalarIr::UInt(value) => value as i64,
        _ => scalar.elem(),
    }
}

/// Strided matrices in a buffer, counted in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    pub offset: usize,
    /// The distance from one matrix to the next.
    pub stride: usize,
    /// The distance between rows, or between columns if it `is_transposed`.
    pub pitch: usize,
    /// Whether the elements of a column are neighbours, and not those of a row.
    pub is_transposed: bool,
}

/// All that tells one matrix product from another, apart from its memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    /// The length of each sum.
    pub depth: usize,
    pub factors: [Matrices; 2],
    /// The type of the bias, and of the factors unless they are in FP8.
    pub dtype: DType,
    /// The factors' formats, if they are. Each sum then runs along memory in both.
    pub fp8: Option<[Fp8; 2]>,
    pub result_dtype: DType,
    pub has_bias: bool,
}

/// A batch of matrix products.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    pub product: Product,
    pub factors: [BufferId; 2],
    /// For factors in FP8, the `f32` that each is multiplied by.
    pub scales: Option<[BufferId; 2]>,
    /// A value for each column.
    pub bias: Option<BufferId>,
    pub result: BufferId,
}

/// A convolution, or one of its gradients.
#[derive(Clone, Copy, Debug)]
pub struct Convolve {
    pub direction: Direction,
    pub convolution: Convolution,
    /// The input, the filter and the output, or their gradients.
    pub operands: [BufferId; 3],
    /// The operands' shapes, with the channels last.
    pub shapes: [[usize; 5]; 3],
    /// An `f32` for each channel, which is added to the output.
    pub bias: Option<BufferId>,
    /// A tensor like the output, which is added to it.
    pub residual: Option<BufferId>,
}

/// An operation that Burn runs.
#[derive(Clone, Debug)]
pub struct Fallback {
    /// Its place in [`Trace::fallbacks`](crate::Trace::fallbacks).
    pub number: usize,
    pub inputs: Vec<BufferId>,
    /// Those of its outputs that are needed, each with its place among them.
    pub results: Vec<(usize, BufferId)>,
}

impl Matrices {
    /// One matrix at the start of its buffer.
    pub(crate) fn single(pitch: usize, is_transposed: bool) -> Self {
        Self { offset: 0, stride: 0, pitch, is_transposed }
    }
}

impl Place {
    /// Whether only the plan's own steps see the buffer.
    pub fn is_temporary(self) -> bool {
        matches!(self, Self::Arena(_) | Self::Within(..))
    }
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }
}

impl Step {
    pub fn label(&self) -> String {
        let by = |lens: &[usize]| lens.iter().map(usize::to_string).collect::<Vec<_>>().join("×");
        match self {
            Self::Launch(launch) => launch.label.clone(),
            Self::Matmul(Matmul { product, .. }) => {
                let [a, b] =
                    product.factors.map(|factor| if factor.is_transposed { "ᵀ" } else { "" });
                let Product { batch, rows, depth, columns, .. } = *product;
                let kind = if product.fp8.is_some() { "FP8 matmul" } else { "matmul" };
                format!("{kind} {} A{a}B{b}", by(&[batch, rows, depth, columns]))
            }
            Self::Convolve(step) => {
                let kind = match step.direction {
                    Direction::Forward => "convolution",
                    Direction::InputGradient => "convolution's input gradient",
                    Direction::FilterGradient => "convolution's filter gradient",
                };
                format!("{kind} {} by {}", by(&step.shapes[0]), by(&step.shapes[1]))
            }
            Self::Fallback(_) => "fallback".into(),
        }
    }

    /// All that it reads or writes.
    pub fn buffers(&self) -> Vec<BufferId> {
        match self {
            Self::Launch(launch) => (launch.arguments.iter())
                .filter_map(|argument| match argument {
                    Argument::Memory(buffer, _) => Some(*buffer),
                    _ => None,
                })
                .collect(),
            Self::Matmul(step) => {
                let extras = step.scales.into_iter().flatten().chain(step.bias);
                step.factors.into_iter().chain(extras).chain([step.result]).collect()
            }
            Self::Convolve(step) => {
                step.operands.into_iter().chain(step.bias).chain(step.residual).collect()
            }
            Self::Fallback(step) => step
                .inputs
                .iter()
                .copied()
                .chain(step.results.iter().map(|result| result.1))
                .collect(),
        }
    }
}
