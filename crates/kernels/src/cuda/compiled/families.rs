//! Notices steps whose operations keep changing, as they do with a loop of varying length.
//!
//! Burn gives such a step a new segment each time, so no segment can tell that it happens. Graphs with
//! the same [family](Graph::family) are therefore counted together. And once sizes depend on the data,
//! as those of a mixture of experts do, the rest of the step is taken to change too.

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

#[derive(Default)]
struct Families {
    by_hash: HashMap<u64, Family>,
    /// The latest step in which segments ran that have had many different sizes, and how many did.
    changing: Option<(u64, usize)>,
}

static FAMILIES: PerGpu<Families> = PerGpu::new();

/// Notes that the sizes in this step keep changing. Burn gives the same operations another segment
/// whenever two of their sizes happen to be equal, so new segments keep coming.
pub(super) fn note_changing_sizes(gpu: usize, step: u64) {
    let mut families = FAMILIES.lock(gpu);
    families.changing = Some((step, families.changing_runs(step) + 1));
}

/// How many segments with changing sizes have run so far in this step.
pub(super) fn changing_runs(gpu: usize, step: u64) -> usize {
    FAMILIES.lock(gpu).changing_runs(step)
}

impl Families {
    fn changing_runs(&self, step: u64) -> usize {
        self.changing.filter(|&(latest, _)| latest == step).map_or(0, |(_, runs)| runs)
    }
}

/// Whether a new segment's graph gets kernels for its own sizes and constants. Otherwise it shares
/// kernels that take them as arguments.
pub(super) fn gets_own_kernels(gpu: usize, step: u64, graph: &Graph, graph_hash: u128) -> bool {
    let mut families = FAMILIES.lock(gpu);
    let is_changing = families.changing_runs(step) > 0;
    let Family { graphs, steps } = families.by_hash.entry(graph.family()).or_default();
    let has_room = steps.len() < MOST_STEPS || steps.contains(&step);
    if has_room && !is_changing && graphs.insert(graph_hash) {
        steps.insert(step);
    }
    graphs.contains(&graph_hash)
}
