//! Notices steps whose operations keep changing, as they do with a loop of varying length.
//!
//! Burn gives such a step a new segment each time, so no segment can tell that it happens. Graphs with
//! the same [family](Graph::family) are therefore counted together.

use std::collections::{HashMap, HashSet};

use nilas_compile::Graph;

use crate::cuda::locks::PerGpu;

/// A run that doesn't change has a few graphs too: its first step and an epoch's last batch may differ
/// from the other steps. One step may have any number, if its graph breaks.
const MOST_STEPS: usize = 8;

/// The graphs of a family that have kernels of their own, and the steps that brought them.
#[derive(Default)]
struct Family {
    graphs: HashSet<u128>,
    steps: HashSet<u64>,
}

/// Whether a new segment's graph gets kernels for its own sizes and constants. Otherwise it shares
/// kernels that take them as arguments.
pub(super) fn gets_own_kernels(gpu: usize, step: u64, graph: &Graph, graph_hash: u128) -> bool {
    static FAMILIES: PerGpu<HashMap<u64, Family>> = PerGpu::new();
    let mut families = FAMILIES.lock(gpu);
    let Family { graphs, steps } = families.entry(graph.family()).or_default();
    if (steps.len() < MOST_STEPS || steps.contains(&step)) && graphs.insert(graph_hash) {
        steps.insert(step);
    }
    graphs.contains(&graph_hash)
}
