//! Finds the sums that are stored only to be added to again, as a transformer's residual stream and
//! its gradient are. In half precision their rounding errors would add up with a model's depth, so
//! they are stored in `f32`, as under PyTorch's autocast.

use super::storage::Storage;
use crate::calls::quantize::Quantize;
use crate::graph::{Binary, Graph, Id, Op};

pub(super) fn find(graph: &Graph, storage: &[Option<Storage>]) -> Vec<bool> {
    let is_sum = |id: Id| graph[id].op == Op::Binary(Binary::Add);
    let is_convolution = |id: Id| graph[id].op.is_convolution();

    // Autocast leaves a convolutional network's stream in half precision, where memory sets the pace.
    let mut is_convolutional = vec![false; graph.nodes.len()];
    let mut is_factor = vec![false; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        for base in node.inputs.iter().map(|&input| graph.base(input)) {
            is_convolutional[base] |= is_convolution(id);
            is_factor[base] |= node.op.is_matmul() || node.op.as_fused::<Quantize>().is_some();
        }
    }

    // Each stored sum, with a sum that is among its terms.
    let mut links = Vec::new();
    let mut is_added_to = vec![false; graph.nodes.len()];
    for id in (0..graph.nodes.len()).filter(|&id| is_sum(id) && storage[id].is_some()) {
        let addends = addends(graph, id, |id| is_sum(id) && storage[id].is_none());
        is_convolutional[id] |= addends.iter().any(|&addend| is_convolution(addend));
        for addend in addends.into_iter().filter(|&addend| is_sum(addend)) {
            is_added_to[addend] = true;
            links.push((id, addend));
        }
    }

    let mut is_running = vec![false; graph.nodes.len()];
    for (sum, addend) in links {
        // A norm's output ends with a bias, and its gradient with a mean. Neither is worth storing twice,
        // unless a longer chain of sums follows.
        let ends_a_norm = graph[addend].inputs.iter().any(|&term| graph[term].op == Op::Expand);
        let is_spared = is_factor[addend] && ends_a_norm && !is_added_to[sum];
        is_running[addend] |= !(is_convolutional[addend] || is_spared);
        // The last of a chain goes into a norm.
        is_running[sum] |= is_running[addend] && !is_convolutional[sum] && !is_factor[sum];
    }
    is_running
}

/// The terms of a sum that are as large as it is, and those of each term that `is_part` of it.
fn addends(graph: &Graph, sum: Id, is_part: impl Fn(Id) -> bool) -> Vec<Id> {
    let (mut found, mut parts) = (Vec::new(), vec![sum]);
    let mut done = 0;
    while let Some(&part) = parts.get(done) {
        done += 1;
        for term in graph[part].inputs.iter().map(|&input| graph.base(input)) {
            let list = if is_part(term) { &mut parts } else { &mut found };
            if graph[term].len() == graph[sum].len() && !list.contains(&term) {
                list.push(term);
            }
        }
    }
    found
}
