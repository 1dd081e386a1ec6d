//! The compiler's own graph: few operations, each with one result.
//!
//! Floats are computed in `f32`. A node's type says only how it is stored, if it is; nothing but a
//! [`Op::Cast`] or a [`Op::Store`] rounds.

// It is public only for `nilas-kernels`, and most of its names say all there is to say.
#![allow(missing_docs)]

mod builder;
mod indexing;
mod mixed;
mod op;
mod patterns;
mod pointwise;
mod print;
mod rewire;
mod signature;
mod simplify;
mod verify;
mod views;

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

pub use builder::Builder;
use burn_std::DType;
use foldhash::fast::FixedState;
pub(crate) use mixed::UNDECIDED;
pub use op::{Convolution, Direction, Fp8, Op, Reduction, Stride};
pub(crate) use pointwise::Class;
pub use pointwise::{Binary, Number, Unary};
pub(crate) use signature::Bytes;
use smallvec::SmallVec;

/// Generated kernels count a tensor's elements in an `int`.
pub(crate) const MOST_ELEMENTS: usize = i32::MAX as usize;

/// A node's place in its graph. Its inputs have earlier ones.
pub type Id = usize;

/// A short list that needs no allocation. A step whose sizes keep changing is planned each time, and
/// allocating would take much of that time.
pub(crate) type Numbers = SmallVec<usize, 4>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub(crate) op: Op,
    pub(crate) inputs: Numbers,
    pub(crate) shape: Numbers,
    pub(crate) dtype: DType,
}

impl Node {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn constant(&self) -> Option<f64> {
        match self.op {
            Op::Constant(number) => Some(number.get()),
            _ => None,
        }
    }
}

/// A computation. Equal graphs have the same plan.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    pub(crate) nodes: Arc<Vec<Node>>,
    /// Each with the type that it must have.
    pub(crate) outputs: Vec<(Id, DType)>,
    /// The numbers of the inputs that a plan may overwrite, in ascending order. Only the imported
    /// graph has them, since no pass changes an input's number.
    pub consumed_inputs: Vec<usize>,
}

impl std::ops::Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id]
    }
}

impl Graph {
    /// The shape and the type of each output.
    pub fn output_kinds(&self) -> impl Iterator<Item = (&[usize], DType)> {
        self.outputs.iter().map(|&(id, dtype)| (&self[id].shape[..], dtype))
    }

    /// A hash of its number of outputs and of the operations that occur in it. It stays the same when
    /// sizes, constants, the order of operations or the length of a loop change.
    pub fn family(&self) -> u64 {
        let hash = |node: &Node| match &node.op {
            Op::Unary(_) | Op::Binary(_) => FixedState::default().hash_one(&node.op),
            op => FixedState::default().hash_one(std::mem::discriminant(op)),
        };
        let is_arithmetic = |node: &&Node| !node.op.is_view() && !node.inputs.is_empty();
        let operations: BTreeSet<_> = self.nodes.iter().filter(is_arithmetic).map(hash).collect();
        FixedState::default().hash_one((self.outputs.len(), operations))
    }

    /// For each node, those that have it as an input.
    pub(crate) fn users(&self) -> Vec<Numbers> {
        let mut users = vec![Numbers::new(); self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            for &input in &node.inputs {
                if users[input].last() != Some(&id) {
                    users[input].push(id);
                }
            }
        }
        users
    }

    pub(crate) fn is_output(&self) -> Vec<bool> {
        let mut flags = vec![false; self.nodes.len()];
        self.outputs.iter().for_each(|&(id, _)| flags[id] = true);
        flags
    }

    /// The first node under any views of `id`.
    pub(crate) fn base(&self, mut id: Id) -> Id {
        while self[id].op.is_view() {
            id = self[id].inputs[0];
        }
        id
    }

    /// The node under a broadcast, or `id` if it is none.
    pub(crate) fn unexpanded(&self, id: Id) -> Id {
        if self[id].op == Op::Expand { self[id].inputs[0] } else { id }
    }

    /// A new graph, node by node. `replace` gets the old node's id and the new ids of all earlier
    /// ones, and returns `None` to keep the node.
    pub(crate) fn rewrite(
        &self,
        mut replace: impl FnMut(&mut Builder, Id, &[Id]) -> Option<Id>,
    ) -> Self {
        let mut builder = Builder::sharing(self);
        let mut new_ids = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.nodes.iter().enumerate() {
            new_ids.push(match replace(&mut builder, id, &new_ids) {
                Some(new) => {
                    builder.stop_sharing();
                    new
                }
                None if builder.keep_shared() => id,
                None => builder.copy(node, &new_ids),
            });
        }
        builder.finish(self.outputs.iter().map(|&(id, dtype)| (new_ids[id], dtype)).collect())
    }

    /// Without the nodes that nothing needs.
    pub(crate) fn pruned(self) -> Self {
        let mut is_needed = self.is_output();
        for (id, node) in self.nodes.iter().enumerate().rev() {
            is_needed[id] |= matches!(node.op, Op::Fallback(..));
            if is_needed[id] {
                node.inputs.iter().for_each(|&input| is_needed[input] = true);
            }
        }
        if !is_needed.contains(&false) {
            return self;
        }
        let mut new_ids = Vec::with_capacity(self.nodes.len());
        let mut nodes = Arc::unwrap_or_clone(self.nodes);
        let mut kept = 0;
        nodes.retain_mut(|node| {
            let is_kept = is_needed[new_ids.len()];
            node.inputs.iter_mut().for_each(|input| *input = new_ids[*input]);
            new_ids.push(kept);
            kept += usize::from(is_kept);
            is_kept
        });
        let outputs = self.outputs.into_iter().map(|(id, dtype)| (new_ids[id], dtype)).collect();
        Self { nodes: nodes.into(), outputs, ..self }
    }
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// The type for a value that only the compiler makes, such as a partial sum. It may overflow `f16`
/// where no tensor of the user's does.
pub(crate) fn with_f32_range(dtype: DType) -> DType {
    if dtype == DType::F16 { DType::F32 } else { dtype }
}
