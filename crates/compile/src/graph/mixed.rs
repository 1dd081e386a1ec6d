//! What the importer and the autocast pass both need to know about mixed precision.

use burn_std::DType;

use super::{Graph, Node, Op, is_half};

/// The type of an `f32` node or output that the autocast pass may store in a half type. No node has it
/// after that pass.
pub(crate) const UNDECIDED: DType = DType::Flex32;

impl Node {
    /// The type of its operands, if it is a matrix product or a convolution in half precision.
    pub(crate) fn half_product(&self) -> Option<DType> {
        let dtype = match self.op {
            Op::Matmul(dtype) => dtype,
            Op::Convolve(..) => self.dtype,
            _ => return None,
        };
        Some(dtype).filter(|&dtype| is_half(dtype))
    }
}

impl Graph {
    /// For each node, whether a product in half precision depends on it.
    pub(crate) fn leads_to_half_product(&self) -> Vec<bool> {
        let mut leads = vec![false; self.nodes.len()];
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if leads[id] || node.half_product().is_some() {
                node.inputs.iter().for_each(|&input| leads[input] = true);
            }
        }
        leads
    }

    /// Marks as [`UNDECIDED`] those of the `f32` nodes that are computed inline and that `is_mixed`.
    pub(crate) fn with_undecided_types(&self, is_mixed: &[bool]) -> Self {
        self.rewrite(|builder, id, new_ids| {
            let node = &self[id];
            let is_computed = node.op.is_inline() && !node.op.is_view() && !node.inputs.is_empty();
            if !is_mixed[id] || !is_computed || node.dtype != DType::F32 {
                return None;
            }
            let inputs: Vec<_> = node.inputs.iter().map(|&input| new_ids[input]).collect();
            Some(builder.add(node.op.clone(), &inputs, &node.shape, UNDECIDED))
        })
    }
}
