//! Finds the stores that can overwrite what they are computed from, as a loss's gradient can its logits.

use super::schedule::{Item, Kind};
use crate::HashMap;
use crate::graph::{Graph, Id, Op};

/// For each such store, the node whose memory it takes.
pub(super) fn find(graph: &Graph, items: &[Item], is_stored: &[bool]) -> HashMap<Id, Id> {
    let mut last_reader = vec![0; graph.nodes.len()];
    // Burn sees these, and may keep them.
    let mut is_lent = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|&(id, _)| is_lent[graph.base(id)] = true);
    for (place, item) in items.iter().enumerate() {
        match item {
            Item::Kernel(kernel) => kernel.sources().for_each(|source| last_reader[source] = place),
            Item::Call(id) => {
                for input in graph[*id].inputs.iter().map(|&input| graph.base(input)) {
                    last_reader[input] = place;
                    is_lent[input] |= matches!(graph[*id].op, Op::Fallback(..));
                }
            }
        }
    }
    let pair = |(place, item): (usize, &Item)| {
        let Item::Kernel(kernel) = item else { return None };
        // A thread runs the members in this order, so it has read all that it needs by the last one.
        let last = kernel.members.iter().max_by_key(|member| member.phase)?;
        let store = &graph[last.node];
        if last.kind != Kind::Store || !is_stored[last.node] || is_lent[last.node] {
            return None;
        }
        let may_go = |&source: &Id| {
            let node = &graph[source];
            matches!(node.op, Op::Store | Op::Matmul(_) | Op::Convolve(..))
                && (node.dtype, node.len()) == (store.dtype, store.len())
                && last_reader[source] == place
                && !is_lent[source]
                && kernel.reads_own_element_of(source)
        };
        Some((last.node, kernel.sources().filter(may_go).min()?))
    };
    items.iter().enumerate().filter_map(pair).collect()
}
