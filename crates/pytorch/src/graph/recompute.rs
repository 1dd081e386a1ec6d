//! Activation checkpointing for the calls of modules that the user names.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use nilas_core::internal::{raise, with_plain_errors};
use nilas_core::{Result, Tensors, recompute_many};
use nilas_kernels::AnyTensor;

use super::run::{Slots, run_nodes};
use super::{Argument, Graph};
use crate::operations::Item;
use crate::state::State;
use crate::value::{Kind, Value};

/// They are in the graph's order, and don't overlap.
pub type Blocks = Arc<[Block]>;

/// The nodes of one call of a module.
pub struct Block {
    pub nodes: Range<usize>,
    /// The slots that are written before the block and read in it.
    inputs: BTreeSet<usize>,
    /// The slots that are written in the block and read after it.
    outputs: Vec<usize>,
    state: BTreeSet<usize>,
}

/// Finds each call of a module whose path is `chosen`, apart from those within another.
pub fn find_blocks(graph: &Graph, chosen: impl Fn(&str) -> bool) -> Blocks {
    let mut calls: BTreeMap<&str, Range<usize>> = BTreeMap::new();
    for (place, node) in graph.nodes.iter().enumerate() {
        if let Some((key, _)) = node.origin.modules().find(|(_, path)| chosen(path)) {
            calls.entry(key).or_insert(place..place).end = place + 1;
        }
    }
    let mut ranges: Vec<_> = calls.into_values().collect();
    // PyTorch computes sizes as early as it can, which moves a module's first node ahead of others.
    let mut end = 0;
    ranges.sort_by_key(|range| range.end);
    let disjoint = ranges
        .into_iter()
        .map(|range| range.start.max(std::mem::replace(&mut end, range.end))..range.end);
    disjoint.map(|nodes| Block::of(graph, nodes)).collect()
}

impl Block {
    fn of(graph: &Graph, nodes: Range<usize>) -> Self {
        let inside = &graph.nodes[nodes.clone()];
        let written: BTreeSet<_> = inside.iter().flat_map(|node| node.written_slots()).collect();
        let read: BTreeSet<_> = inside.iter().flat_map(|node| node.read_slots()).collect();
        let freed: BTreeSet<_> = inside.iter().flat_map(|node| node.frees.clone()).collect();
        let results: BTreeSet<_> = graph.results().flat_map(Argument::slots).collect();
        let is_read_later = |slot: &&usize| !freed.contains(slot) || results.contains(slot);
        Self {
            nodes,
            inputs: &read - &written,
            outputs: written.iter().filter(is_read_later).copied().collect(),
            state: inside
                .iter()
                .flat_map(|node| node.read_state())
                .map(|(_, number)| number)
                .collect(),
        }
    }
}

pub(super) fn run_block(
    graph: &Arc<Graph>,
    block: &Block,
    state: &State,
    slots: &mut Slots,
) -> Result<()> {
    let inputs = block.inputs.iter().filter_map(|slot| Some((*slot, slots.get(slot)?.clone())));
    let inputs = Items(inputs.collect());
    for slot in graph.nodes[block.nodes.clone()].iter().flat_map(|node| &node.frees) {
        slots.remove(slot);
    }
    let (graph, nodes, outputs) = (graph.clone(), block.nodes.clone(), block.outputs.clone());
    let forward = move |state: &State, Items(inputs)| {
        let mut slots: Slots = inputs.into_iter().collect();
        run_nodes(&graph.nodes[nodes.clone()], state, &mut slots)
            .unwrap_or_else(|error| raise(error));
        Items(outputs.iter().filter_map(|slot| slots.remove_entry(slot)).collect())
    };
    slots.extend(
        with_plain_errors(|| recompute_many(&state.subset(&block.state), inputs, forward))?.0,
    );
    Ok(())
}

/// The values of some slots. Gradients flow through the float tensors among them.
#[derive(Clone)]
struct Items(Vec<(usize, Item)>);

fn float_tensor(item: &Item) -> Option<&Value> {
    let Item::Tensor(value) = item else { return None };
    (value.kind() == Kind::Float && !value.is_empty()).then_some(value)
}

impl Tensors for Items {
    fn list(&self) -> Vec<AnyTensor> {
        self.0.iter().filter_map(|(_, item)| float_tensor(item)).map(Value::any_tensor).collect()
    }

    fn fill(&self, tensors: &mut dyn Iterator<Item = AnyTensor>) -> nilas_kernels::Result<Self> {
        let refill = |(slot, item): &(usize, Item)| {
            let new = float_tensor(item)
                .and_then(|old| Some(Value::from_any(tensors.next()?).reshape(old.shape())));
            (*slot, new.map_or_else(|| item.clone(), Item::Tensor))
        };
        Ok(Self(self.0.iter().map(refill).collect()))
    }
}
