//! The recursion of the CTC loss. As plain nodes it would take a launch for each frame.

use burn_std::DType::{F32, I32};

use super::{Call, Need, Operand};
use crate::graph::{Graph, Id, Node};
use crate::plan::Lowering;
use crate::source::{Invocation, Parameter};

/// As `alignments.cu` has it.
const THREADS: usize = 512;

/// For each frame and state, it gives the log probability of all the alignments that lead there from the
/// start, or from the end if it `is_reversed`. That leaves out the frame's own emission.
#[derive(Debug)]
pub(crate) struct Alignments {
    pub is_reversed: bool,
}

impl Call for Alignments {
    fn operands(&self, _: &Graph, _: &Node) -> Vec<Operand> {
        [("emissions", F32), ("labels", I32), ("frames", I32), ("states", I32)]
            .map(|(name, dtype)| Operand(name, Need::Dense, dtype))
            .into()
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let node = &lowering.graph[id];
        let [batch, frames, states] = [0, 1, 2].map(|axis| node.shape[axis]);
        let memory = node.inputs.iter().chain([&id]).map(|&node| Parameter::Node(node, 0));
        let numbers = [frames, states, self.is_reversed.into()].map(Parameter::int);
        let invocation = Invocation {
            label: format!("CTC alignments {batch}×{frames}×{states}"),
            source: include_str!("alignments.cu").into(),
            blocks: batch,
            threads: THREADS,
            shared_bytes: 0,
            operands: memory.chain([Parameter::Temporary(0)]).chain(numbers).collect(),
        };
        let spare = lowering.temporary(2 * batch * states, F32);
        lowering.launch(invocation, &[spare]);
    }
}
