//! Removes what the second pass of a recomputed block computes only for its outputs, such as its
//! last product. The first pass has made those outputs, and the backward pass rarely reads them.
//!
//! They were kept until now because patterns match a forward operation together with its gradients.

use crate::graph::{Graph, Op, Unary};

pub(crate) fn drop_anchors(graph: &Graph) -> Graph {
    let mut graph = graph.clone();
    graph.outputs.retain(|&(id, _)| graph.nodes[id].op != Op::Unary(Unary::Anchor));
    graph.pruned()
}

#[cfg(test)]
#[test]
fn only_what_the_gradient_reads_is_left() {
    use burn_std::DType::F32;

    let before = crate::snapshots::graph([(F32, &[4])], |builder, [x]| {
        let x = builder.again(x);
        let hidden = builder.unary(Unary::Exp, x, F32);
        let output = builder.unary(Unary::Log, hidden, F32);
        let gradient = builder.unary(Unary::Recip, hidden, F32);
        vec![gradient, builder.unary(Unary::Anchor, output, F32)]
    });
    crate::snapshots::check("anchors", &before);
}
