//! Library calls and handwritten kernels. Each is one file that implements [`Call`].
//!
//! The importer makes products, convolutions, row sums and fallbacks, and many passes match them, so
//! they have variants of their own in [`Op`]. A fused kernel needs none. Its file also has the pass
//! that puts it in place of plain nodes, and those nodes are its reference: with that pass skipped,
//! the same graph must give the same values. Scans, scatters and sorts are fused kernels that the
//! importer makes, since plain nodes would take quadratic time.

pub(crate) mod alignments;
pub(crate) mod attention;
mod convolution;
pub(crate) mod depthwise;
mod fallback;
pub(crate) mod many_terms;
mod matmul;
pub(crate) mod quantize;
pub(crate) mod recurrence;
pub(crate) mod scan;
pub(crate) mod scatter;
pub(crate) mod sort;

use std::any::Any;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use burn_std::DType;

use crate::graph::{Graph, Id, Node, Op, Reduction};
use crate::plan::Lowering;

/// An operation that reads its operands from memory and writes its results to memory.
pub(crate) trait Call: Any + Debug + Send + Sync {
    /// Describes the node's inputs, in their order. The node may lack optional ones at the end.
    fn operands(&self, graph: &Graph, node: &Node) -> Vec<Operand>;

    /// Adds the steps that compute the node `id`. Its inputs are laid out as `operands` asked.
    fn lower(&self, lowering: &mut Lowering, id: Id);
}

/// One input of a call: its name in the text form, and how it must be stored.
#[derive(Clone, Copy)]
pub(crate) struct Operand(pub &'static str, pub Need, pub DType);

/// The layout in memory that a call needs of an operand.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    Dense,
    /// A constant needn't be in memory at all.
    DenseOrConstant,
    /// Each slice along the first axis is dense. Unless the whole is dense too, each starts at a
    /// multiple of eight elements.
    Rows,
    /// Each matrix is stored by rows or by columns.
    Matrices,
    /// Each row starts at a multiple of 16 bytes.
    AlignedRows,
    /// Any strides will do.
    Strided,
}

/// The type in which to read a value. Floats that are yet to be computed needn't be rounded on their way.
fn unrounded_type(graph: &Graph, id: Id) -> DType {
    let is_computed = graph[graph.base(id)].op.is_inline();
    if is_computed && graph[id].dtype.is_float() { DType::F32 } else { graph[id].dtype }
}

/// A dense tensor as `[outer, len, inner]`, whose lines run along the middle axis.
#[derive(Clone, Copy)]
struct Lines {
    outer: usize,
    len: usize,
    inner: usize,
}

impl Lines {
    fn along(shape: &[usize], axis: usize) -> Self {
        let [outer, inner] = [&shape[..axis], &shape[axis + 1..]].map(|lens| lens.iter().product());
        Self { outer, len: shape[axis], inner }
    }

    fn count(self) -> usize {
        self.outer * self.inner
    }
}

impl std::fmt::Display for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}×{}×{}", self.outer, self.len, self.inner)
    }
}

/// A fused kernel with its settings. Two are equal if their `Debug` texts are.
#[derive(Clone)]
pub struct Fused {
    call: Arc<dyn Call>,
    text: Arc<str>,
}

impl PartialEq for Fused {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Fused {}

impl Hash for Fused {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl Debug for Fused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.text)
    }
}

impl Op {
    /// The operation that runs a fused kernel, whose `Debug` text must show all of its settings.
    pub(crate) fn fused(call: impl Call) -> Self {
        Self::Fused(Fused { text: format!("{call:?}").into(), call: Arc::new(call) })
    }

    /// The kernel's settings, if this operation is a fused kernel of the type `C`.
    pub(crate) fn as_fused<C: Call>(&self) -> Option<&C> {
        let Self::Fused(fused) = self else { return None };
        (&*fused.call as &dyn Any).downcast_ref()
    }

    /// The call that computes this operation, unless a generated kernel does.
    pub(crate) fn call(&self) -> Option<Arc<dyn Call>> {
        Some(match self {
            &Self::Matmul(dtype) => Arc::new(matmul::MatmulCall(dtype)),
            &Self::Convolve(direction, settings) => {
                Arc::new(convolution::ConvolutionCall(direction, settings))
            }
            Self::AddRows => Arc::new(scatter::Scatter { update: Reduction::Sum, axis: 0 }),
            Self::Fallback(number, dtypes) => Arc::new(fallback::BurnCall(*number, dtypes.clone())),
            Self::Fused(fused) => fused.call.clone(),
            _ => return None,
        })
    }
}

/// The operands of a node that is a call. Any other node has none.
pub(crate) fn operands(graph: &Graph, node: &Node) -> Vec<Operand> {
    node.op.call().map(|call| call.operands(graph, node)).unwrap_or_default()
}
