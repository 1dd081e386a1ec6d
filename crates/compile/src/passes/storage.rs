//! Decides which values are written to memory. All others are computed wherever they are needed.

use burn_std::DType;

use crate::calls::{self, Need, Operand};
use crate::graph::{Binary, Graph, Id, Op, Unary};

/// How a value is to be stored.
#[derive(Clone)]
pub(super) struct Storage {
    pub dtype: DType,
    /// A view of it that a user needs to be dense.
    pub dense_view: Option<Id>,
}

/// What computing a value inline takes.
#[derive(Clone, Default)]
struct Cost {
    /// The stored nodes that it reads, each with its bytes.
    reads: Vec<(Id, usize)>,
    /// Roughly, the instructions for each element.
    work: usize,
}

/// `Some` for each inline node that is stored.
pub(super) fn choose(graph: &Graph) -> Vec<Option<Storage>> {
    /// Longer expressions are cut, so that none grows with the depth of a model.
    const MOST_WORK: usize = 400;
    const MOST_READS: usize = 24;
    /// Work that is done again for another user, or for every place that a value is broadcast to.
    const MOST_REPEATED_WORK: usize = 64;
    const MOST_BROADCAST_WORK: usize = 2;

    let mut storage = required(graph);
    let [uses, spread] = usage(graph);
    let mut costs: Vec<Cost> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        let mut cost = Cost { reads: Vec::new(), work: work_of(&node.op) };
        for (place, &input) in node.inputs.iter().enumerate() {
            if !node.inputs[..place].contains(&input) {
                cost.reads.extend(&costs[input].reads);
                cost.work += if node.op == Op::Expand { 0 } else { costs[input].work };
            }
        }
        cost.reads.sort_unstable();
        cost.reads.dedup();
        let read: usize = cost
            .reads
            .iter()
            .map(|&(source, size)| size * graph[source].len().min(node.len()))
            .sum();
        let is_dear =
            read >= 2 * node.len() * node.dtype.size().max(2) || cost.work > MOST_REPEATED_WORK;
        if node.op.is_inline() && !node.op.is_view() && storage[id].is_none() {
            if spread[id] > 4 * node.len()
                && cost.work > MOST_BROADCAST_WORK
                && !cost.reads.is_empty()
            {
                let dtype = if node.dtype.is_float() { DType::F32 } else { node.dtype };
                storage[id] = Some(Storage { dtype, dense_view: None });
            } else if (uses[id] > 1 && is_dear)
                || cost.work > MOST_WORK
                || cost.reads.len() > MOST_READS
            {
                // A value as small as a norm's statistics keeps its digits.
                let is_small =
                    node.dtype.is_float() && cost.reads.iter().all(|&(_, size)| size == 4);
                let dtype = if is_small { DType::F32 } else { node.dtype };
                storage[id] = Some(Storage { dtype, dense_view: None });
            }
        }
        // An activation's mask is tested where its operand is read anyway.
        let is_mask = node.op == Op::Binary(Binary::LessOrEqual)
            && graph[node.inputs[1]].constant().is_some();
        if is_mask && costs[node.inputs[0]].work > 0 && !is_dear {
            cost.reads.iter_mut().for_each(|(_, size)| *size = 0);
        }
        let stored = storage[id].as_ref().map(|storage| storage.dtype);
        if let Some(dtype) = stored.or((!node.op.is_inline()).then_some(node.dtype)) {
            cost = Cost { reads: vec![(id, dtype.size())], work: 0 };
        }
        costs.push(cost);
    }
    storage
}

/// The values that outputs and library calls read.
fn required(graph: &Graph) -> Vec<Option<Storage>> {
    let mut storage = vec![None::<Storage>; graph.nodes.len()];
    let operands = graph
        .nodes
        .iter()
        .flat_map(|node| node.inputs.iter().copied().zip(calls::operands(graph, node)));
    for (operand, Operand(_, need, dtype)) in operands
        .chain(graph.outputs.iter().map(|&(id, dtype)| (id, Operand("output", Need::Dense, dtype))))
    {
        let mut base = operand;
        while matches!(graph[base].op, Op::Reshape | Op::Permute(_)) {
            base = graph[base].inputs[0];
        }
        let dense_view = matches!(need, Need::Dense).then_some(operand);
        if dense_view.is_none() {
            base = graph.base(base);
        }
        let node = &graph[base];
        if node.op.is_inline() && !node.op.is_view() && node.constant().is_none() {
            // Another user may need the digits that this one drops.
            let dtype = if node.dtype.size() > dtype.size() { node.dtype } else { dtype };
            let known = storage[base].get_or_insert(Storage { dtype, dense_view });
            known.dense_view = known.dense_view.or(dense_view);
            if dtype.size() > known.dtype.size() {
                known.dtype = dtype;
            }
        }
    }
    storage
}

/// How often each node is used, counting through views, and the most elements that a view of it has.
fn usage(graph: &Graph) -> [Vec<usize>; 2] {
    let mut uses = vec![0; graph.nodes.len()];
    let mut spread = vec![0; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        for (place, &input) in node.inputs.iter().enumerate() {
            if node.op.is_view() {
                uses[input] += uses[id];
                spread[input] = spread[input].max(spread[id]).max(node.len());
            } else if !node.inputs[..place].contains(&input) {
                uses[input] += 1;
            }
        }
    }
    [uses, spread]
}

fn work_of(op: &Op) -> usize {
    match op {
        Op::Unary(Unary::Call(_) | Unary::Log) | Op::Binary(Binary::Call(_) | Binary::Rem) => 16,
        Op::Unary(Unary::Exp | Unary::Recip | Unary::Sigmoid)
        | Op::Binary(Binary::Div)
        | Op::Uniform => 8,
        Op::Unary(_) | Op::Binary(_) | Op::Where | Op::Cast | Op::Overlay(_) | Op::Gather(_) => 1,
        _ => 0,
    }
}
