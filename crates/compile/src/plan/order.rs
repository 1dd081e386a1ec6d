//! Has outputs written soon after they can be, so that gradients can leave for other ranks meanwhile.
//!
//! In the graph's own order many come last: Burn differentiates a weight's cast or transposition at
//! the end of the backward pass, and the layout pass adds an output's copy after all other nodes.

use crate::graph::{Graph, Id, Op};

/// Outputs move in about this many groups, so that those of one size still share a kernel.
const GROUPS: usize = 12;

/// Each node once, after all that it reads from memory.
pub(super) fn with_early_outputs(graph: &Graph) -> Vec<Id> {
    let last_read = last_reads(graph);
    let mut outputs: Vec<_> = graph.outputs.iter().map(|&(id, _)| graph.base(id)).collect();
    outputs.retain(|&id| !matches!(graph[id].op, Op::Input(_)));
    outputs.sort_by_key(|&id| (last_read[id], id));
    outputs.dedup();
    let values = |outputs: &[Id]| outputs.iter().map(|&id| graph[id].len()).sum::<usize>();
    let share = values(&outputs) / GROUPS;

    let mut waiting = &outputs[..];
    let mut has_moved = vec![false; graph.nodes.len()];
    let mut order = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        if has_moved[id] {
            continue;
        }
        // Before a library call, they come between no two stores that could share a kernel.
        if node.op.is_matmul() || node.op.is_convolution() {
            let (group, rest) =
                waiting.split_at(waiting.partition_point(|&output| last_read[output] < id));
            if values(group) > share {
                for &output in group {
                    if output > id && matches!(graph[output].op, Op::Store | Op::Matmul(_)) {
                        has_moved[output] = true;
                        order.push(output);
                    }
                }
                waiting = rest;
            }
        }
        order.push(id);
    }
    order
}

/// For each node, the last one that it reads from memory, apart from the graph's inputs.
fn last_reads(graph: &Graph) -> Vec<Id> {
    let mut last_read: Vec<Id> = Vec::with_capacity(graph.nodes.len());
    for node in graph.nodes.iter() {
        let of_input = |&input: &Id| match &graph[input].op {
            Op::Input(_) => 0,
            op if op.is_inline() => last_read[input],
            _ => input,
        };
        last_read.push(node.inputs.iter().map(of_input).max().unwrap_or(0));
    }
    last_read
}
