//! Has a sum in half precision read an `f32` term as it is, where that was rounded only to be added:
//! an embedding's rows, or a norm's output that joins a residual stream.

use burn_std::DType;

use crate::graph::{Binary, Builder, Graph, Id, Node, Op, is_half};

pub(crate) fn keep_addends_wide(graph: &Graph) -> Graph {
    let users = graph.users();
    graph.rewrite(|builder, id, new_ids| {
        let node = &graph[id];
        if node.op != Op::Binary(Binary::Add) || !is_half(node.dtype) {
            return None;
        }
        let mut term =
            |term| unrounded(graph, &users, builder, new_ids, term).unwrap_or(new_ids[term]);
        let terms = [term(node.inputs[0]), term(node.inputs[1])];
        Some(builder.add(node.op.clone(), &terms, &node.shape, node.dtype))
    })
}

/// The views and lookups that lead from a cast to `term`, applied to what was cast.
fn unrounded(
    graph: &Graph,
    users: &[Vec<Id>],
    builder: &mut Builder,
    new_ids: &[Id],
    term: Id,
) -> Option<Id> {
    let passes_on = |id: &Id| graph[*id].op.is_view() || matches!(graph[*id].op, Op::Gather(_));
    let chain = std::iter::successors(Some(term), |id| passes_on(id).then(|| graph[*id].inputs[0]));
    let chain: Vec<_> = chain.collect();
    let (&cast, later) = chain.split_last()?;
    let wide = *graph[cast].inputs.first().filter(|_| graph[cast].op == Op::Cast)?;
    // With another user, both the value and its rounded copy might have to be stored.
    let is_free = matches!(graph[graph.base(wide)].op, Op::Input(_))
        || chain.iter().all(|&id| users[id].len() == 1);
    if graph[wide].dtype != DType::F32 || !is_free {
        return None;
    }
    Some(later.iter().rev().fold(new_ids[wide], |x, &id| {
        let node = &graph[id];
        let inputs: Vec<_> =
            [x].into_iter().chain(node.inputs[1..].iter().map(|&input| new_ids[input])).collect();
        let numbered =
            Node { inputs: (0..inputs.len()).collect(), dtype: DType::F32, ..node.clone() };
        builder.copy(&numbered, &inputs)
    }))
}
