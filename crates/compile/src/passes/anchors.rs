//! Trims the second pass of a recomputed block, so that it computes and keeps no more than it must.
//!
//! The first pass has made the block's outputs, and the backward pass rarely reads them. They were
//! anchored until now because patterns match a forward operation together with its gradients. Without
//! the anchors, what leads only to them is pruned, such as a block's last product.

use crate::graph::{Graph, Op, Unary};

/// Rounding a smaller weight again isn't worth a kernel.
const LEAST_LEN: usize = 1 << 16;

pub(crate) fn drop_anchors(graph: &Graph) -> Graph {
    let mut graph = graph.clone();
    graph.outputs.retain(|&(id, _)| graph.nodes[id].op != Op::Unary(Unary::Anchor));

    // Autocast has both passes share a weight's rounded copy, which would then stay in memory.
    graph.rewrite(|builder, id, new_ids| {
        let shared = new_ids[graph.operand(id, Unary::Again)?];
        let weight = builder.unrounded(shared);
        let is_input = matches!(builder[builder.base(weight)].op, Op::Input(_));
        if weight == shared || !is_input || builder[weight].len() < LEAST_LEN {
            return None;
        }
        let weight = builder.again(weight);
        Some(builder.cast(weight, builder[shared].dtype))
    })
}

#[cfg(test)]
#[test]
fn a_second_pass_rounds_its_own_weight_and_loses_its_output() {
    use burn_std::DType::{BF16, F32};

    let before = crate::snapshots::graph([(F32, &[256, 256])], |builder, [weight]| {
        let rounded = builder.cast(weight, BF16);
        let first = builder.unary(Unary::Exp, rounded, BF16);
        let rounded = builder.again(rounded);
        let second = builder.unary(Unary::Exp, rounded, BF16);
        let output = builder.unary(Unary::Log, second, BF16);
        let gradient = builder.unary(Unary::Recip, second, BF16);
        vec![first, gradient, builder.unary(Unary::Anchor, output, BF16)]
    });
    crate::snapshots::check("anchors", &before);
}
