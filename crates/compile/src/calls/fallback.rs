//! An operation that the compiler can't translate, which Burn runs.

use burn_std::DType;

use super::{Call, Need, Operand};
use crate::graph::{Graph, Id, Node, Op};
use crate::plan::{Fallback, Lowering, Step};

/// It holds the fallback's number in the trace, and the types in which Burn expects its operands.
#[derive(Debug)]
pub(super) struct BurnCall(pub usize, pub Vec<DType>);

impl Call for BurnCall {
    fn operands(&self, _: &Graph, _: &Node) -> Vec<Operand> {
        self.1.iter().map(|&dtype| Operand("tensor", Need::Dense, dtype)).collect()
    }

    fn lower(&self, lowering: &mut Lowering, id: Id) {
        let graph = lowering.graph;
        let inputs = graph[id].inputs.iter().map(|&input| lowering.tensor(input)).collect();
        let mut results = Vec::new();
        for user in lowering.users[id].clone() {
            if let Op::Result(index) = graph[user].op {
                results.push((index, lowering.buffer(user)));
            }
        }
        lowering.push(Step::Fallback(Fallback { number: self.0, inputs, results }));
    }
}
