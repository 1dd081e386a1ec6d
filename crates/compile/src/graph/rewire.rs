//! Gives a traced graph the inputs and outputs that its caller wants.

use super::{Graph, Op};

impl Graph {
    /// Replaces input `n` by `inputs[n]`, which is another input or a scalar, and keeps only the
    /// outputs of these numbers. Returns `None` if they need an input that has no replacement.
    pub fn rewired(mut self, inputs: &[Option<Op>], outputs: &[usize]) -> Option<Self> {
        self.outputs = outputs.iter().map(|&number| self.outputs[number]).collect();
        let mut graph = self.pruned();
        for node in std::sync::Arc::make_mut(&mut graph.nodes) {
            if let Op::Input(number) = node.op {
                node.op = inputs[number].clone()?;
            }
        }
        Some(graph)
    }
}
