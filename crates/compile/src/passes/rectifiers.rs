//! Has the backward pass of a ReLU after a residual sum read the ReLU's output, which is stored
//! anyway, in place of the sum, which then needn't be.

use crate::HashMap;
use crate::graph::{Binary, Builder, Graph, Id, Op};

pub(crate) fn reuse_rectified(graph: &Graph) -> Graph {
    // Each ReLU's output, by its mask.
    let mut outputs = HashMap::<Id, Id>::default();
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        let (Op::Where, &[mask, fill, value]) = (&node.op, &node.inputs[..]) else { return None };
        if let Some(&output) = outputs.get(&mask) {
            let mask =
                builder.with_constant(Binary::LessOrEqual, new_ids[output], 0.0, Builder::BOOL);
            return Some(builder.choose(mask, new_ids[fill], new_ids[value], node.dtype));
        }
        let is_zero = |id: Id| graph[id].constant() == Some(0.0);
        let is_whole = |&id: &Id| graph[id].op != Op::Expand && graph[id].constant().is_none();
        let (Op::Binary(Binary::LessOrEqual), &[tested, bound]) =
            (&graph[mask].op, &graph[mask].inputs[..])
        else {
            return None;
        };
        let is_sum =
            graph[value].op == Op::Binary(Binary::Add) && graph[value].inputs.iter().all(is_whole);
        if is_sum && tested == value && is_zero(bound) && is_zero(fill) {
            outputs.insert(mask, id);
        }
        None
    })
}
