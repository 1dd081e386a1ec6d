//! Names the operations in Burn's queue that stand for graphs, and finds the graphs again.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use burn_ir::{CustomOpIr, OperationIr};
use nilas_compile::Graph;
use xxhash_rust::xxh3::Xxh3Default;

use crate::cuda::locks::lock;
use crate::lowering::Subgraph;

const PREFIX: &str = "nilas_subgraph";

/// The hash and the graph behind each name and set of shapes. Burn keeps plans by those, so an entry
/// stays when its graph is dropped, and no other graph gets its name.
static GRAPHS: Mutex<BTreeMap<u128, (u64, Weak<Graph>)>> = Mutex::new(BTreeMap::new());

pub(super) fn is_subgraph(operation: &OperationIr) -> bool {
    matches!(operation, OperationIr::Custom(custom) if custom.id.starts_with(PREFIX))
}

/// The graph that a queued operation stands for.
pub(super) fn graph_of(operation: &CustomOpIr) -> Option<Arc<Graph>> {
    lock(&GRAPHS).get(&key(operation))?.1.upgrade()
}

fn key(operation: &CustomOpIr) -> u128 {
    let mut hasher = Xxh3Default::new();
    (&operation.id, operation.inputs.len()).hash(&mut hasher);
    for tensor in operation.inputs.iter().chain(&operation.outputs) {
        (&tensor.shape, tensor.dtype).hash(&mut hasher);
    }
    hasher.digest128()
}

/// The name says nothing of the sizes, so that Burn sees the same step when only they have changed.
pub(super) fn name(operation: &mut CustomOpIr, subgraph: &Subgraph) {
    let mut graphs = lock(&GRAPHS);
    for number in 0.. {
        operation.id = format!("{PREFIX} {number}");
        let (hash, graph) = graphs.entry(key(operation)).or_insert((subgraph.hash, Weak::new()));
        if *hash == subgraph.hash {
            *graph = Arc::downgrade(&subgraph.graph);
            return;
        }
    }
}
