//! Keeps the second pass of a recomputed block apart from the first.
//!
//! The builder merges equal nodes, so it would use the first pass's activations again, and they
//! would stay in memory. To prevent that, the second pass reads every value from outside it through
//! [`Unary::Again`], which costs nothing. That includes the weights, whose half-precision copies would
//! otherwise stay in memory too.

use burn_ir::{OperationIr, TensorId, TensorIr};
use burn_std::DType;

use super::Importer;
use crate::graph::{Class, Id, MOST_ELEMENTS, Op, Unary};
use crate::{HashMap, HashSet};

/// The names of the custom operations with which `recompute` marks a trace.
pub mod marker {
    /// All of the names begin with this.
    pub const PREFIX: &str = "nilas_recompute";
    /// A block's first pass begins.
    pub const FIRST_PASS: &str = "nilas_recompute_first_pass";
    /// A block's second pass begins.
    pub const SECOND_PASS: &str = "nilas_recompute_second_pass";
    /// The innermost pass ends.
    pub const PASS_END: &str = "nilas_recompute_pass_end";
    /// The backward pass of the second pass begins. The inputs are the tensors that it starts from.
    pub const BACKWARD: &str = "nilas_recompute_backward";
    /// That backward pass ends.
    pub const BACKWARD_END: &str = "nilas_recompute_backward_end";
}

#[derive(Default)]
pub(super) struct Recomputation {
    /// The second passes that are under way, outermost first. After a graph break it starts empty,
    /// which is right because their first passes are in an earlier graph.
    passes: Vec<SecondPass>,
    /// An [`Unary::Anchor`] for each output of a second pass.
    pub anchors: Vec<(Id, DType)>,
}

#[derive(Default)]
struct SecondPass {
    /// The tensors that it has read or made.
    seen: HashSet<TensorId>,
    /// The node that each tensor from outside has outside it.
    outside: HashMap<TensorId, Id>,
    /// The backward pass reads the same nodes as the forward pass did, and its gradients as they are.
    is_in_backward: bool,
}

impl Importer {
    /// Sees each operation before it is imported. Returns false for one that isn't to be imported.
    pub(super) fn follow_recomputation(&mut self, operation: &OperationIr) -> bool {
        let name = match operation {
            OperationIr::Custom(custom) => custom.id.as_str(),
            OperationIr::Drop(_) => return true,
            _ => "",
        };
        match name {
            marker::SECOND_PASS => self.recomputation.passes.push(SecondPass::default()),
            marker::BACKWARD => {
                if let Some(pass) = self.recomputation.passes.last_mut() {
                    pass.is_in_backward = true;
                }
                operation.inputs().for_each(|output| self.anchor(output));
                return false;
            }
            marker::BACKWARD_END => {
                let pass = self.recomputation.passes.pop().unwrap_or_default();
                self.values.extend(pass.outside);
                return false;
            }
            _ => self.separate_inputs(operation),
        }
        true
    }

    fn separate_inputs(&mut self, operation: &OperationIr) {
        let Some(mut pass) = self.recomputation.passes.pop_if(|pass| !pass.is_in_backward) else {
            return;
        };
        for tensor in operation.inputs() {
            if pass.seen.insert(tensor.id) && fits_kernels(tensor) {
                let value = self.value(tensor);
                pass.outside.insert(tensor.id, value);
                self.values.insert(tensor.id, self.builder.again(value));
            }
        }
        pass.seen.extend(operation.outputs().map(|tensor| tensor.id));
        self.recomputation.passes.push(pass);
    }

    fn anchor(&mut self, output: &TensorIr) {
        let Some(&value) = self.values.get(&output.id).filter(|_| fits_kernels(output)) else {
            return;
        };
        let anchor =
            self.builder.add(Op::Unary(Unary::Anchor), &[value], &output.shape, output.dtype);
        self.recomputation.anchors.push((anchor, output.dtype));
    }
}

/// Any other tensor is left to Burn, whose operations are never merged.
fn fits_kernels(tensor: &TensorIr) -> bool {
    Class::of(tensor.dtype).is_some() && (1..=MOST_ELEMENTS).contains(&tensor.shape.num_elements())
}
