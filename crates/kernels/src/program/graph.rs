use burn::tensor::FloatDType;

use crate::ops::Pass;
use crate::ops::recording::Node;

/// The nodes that some outputs depend on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
    pub dtype: FloatDType,
    /// Whether what is cheap to compute again isn't kept for the backward pass.
    pub recompute: bool,
}

impl Program {
    pub fn new(pass: &Pass, outputs: Vec<usize>) -> Self {
        let recorded = &pass.recording.borrow().nodes;
        let mut needed = vec![false; recorded.len()];
        outputs.iter().for_each(|&id| needed[id] = true);
        for (id, node) in recorded.iter().enumerate().rev() {
            if needed[id] {
                node.inputs.iter().for_each(|&input| needed[input] = true);
            }
        }
        let mut nodes = Vec::new();
        let mut new_id = vec![0; recorded.len()];
        for (id, node) in recorded.iter().enumerate().filter(|(id, _)| needed[*id]) {
            new_id[id] = nodes.len();
            let inputs = node.inputs.iter().map(|&input| new_id[input]).collect();
            nodes.push(Node { inputs, ..*node });
        }
        let outputs = outputs.into_iter().map(|id| new_id[id]).collect();
        Self { nodes, outputs, dtype: pass.dtype, recompute: pass.recompute }
    }
}
