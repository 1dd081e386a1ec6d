//! Decides which values are written to memory. All others are computed wherever they are needed.

use burn_std::DType;

use crate::calls::{self, Need, Operand};
use crate::graph::{Binary, Graph, Id, Op, Unary};

/// How a value is to be stored.
#[derive(Clone, Copy)]
pub(super) struct Storage {
    pub dtype: DType,
    /// A view of it that a user needs to be dense.
    pub dense_view: Option<Id>,
    /// A view of it that is a factor of a matrix product.
    pub factor_view: Option<Id>,
}

impl Storage {
    fn of(dtype: DType) -> Self {
        Self { dtype, dense_view: None, factor_view: None }
    }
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
    /// A mask or a table of positions that reads nothing is cheaper to compute than to load, unlike
    /// the sines of a rotary embedding.
    const MOST_WORK_WITHOUT_READS: usize = 15;
    const MOST_GATHERED_WORK: usize = 4;

    let mut storage = required(graph);
    let [uses, spread, gathered] = usage(graph);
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
            let most_work =
                if cost.reads.is_empty() { MOST_WORK_WITHOUT_READS } else { MOST_BROADCAST_WORK };
            let is_gathered_often = gathered[id] >= 2 * node.len() && !cost.reads.is_empty();
            if spread[id] > 4 * node.len() && cost.work > most_work {
                let dtype = if node.dtype.is_float() { DType::F32 } else { node.dtype };
                storage[id] = Some(Storage::of(dtype));
            } else if (uses[id] > 1 && is_dear)
                || (is_gathered_often && cost.work > MOST_GATHERED_WORK)
                || cost.work > MOST_WORK
                || cost.reads.len() > MOST_READS
            {
                // A value as small as a norm's statistics keeps its digits.
                let is_small =
                    node.dtype.is_float() && cost.reads.iter().all(|&(_, size)| size == 4);
                let dtype = if is_small { DType::F32 } else { node.dtype };
                storage[id] = Some(Storage::of(dtype));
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
        let is_dense = matches!(need, Need::Dense | Need::DenseOrConstant | Need::Rows);
        let dense_view = is_dense.then_some(operand);
        let is_factor = matches!(need, Need::Matrices) && !graph[base].op.is_view();
        if dense_view.is_none() {
            base = graph.base(base);
        }
        let node = &graph[base];
        if node.op.is_inline() && !node.op.is_view() && node.constant().is_none() {
            // Another user may need the digits that this one drops.
            let dtype = if node.dtype.size() > dtype.size() { node.dtype } else { dtype };
            let known = storage[base].get_or_insert(Storage::of(dtype));
            known.factor_view = known.factor_view.or(is_factor.then_some(operand));
            known.dense_view = known.dense_view.or(dense_view);
            if dtype.size() > known.dtype.size() {
                known.dtype = dtype;
            }
        }
    }
    storage
}

/// How often each node is used, the most elements that a view of it has, and how many of its elements
/// are gathered in all. Each counts through views.
fn usage(graph: &Graph) -> [Vec<usize>; 3] {
    let mut gathered = vec![0; graph.nodes.len()];
    let mut uses = vec![0; graph.nodes.len()];
    let mut spread = vec![0; graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate().rev() {
        if let Op::Gather(_) = node.op {
            gathered[graph.base(node.inputs[0])] += node.len();
        }
        for (place, &input) in node.inputs.iter().enumerate() {
            if node.op.is_view() {
                uses[input] += uses[id];
                spread[input] = spread[input].max(spread[id]).max(node.len());
            } else if !node.inputs[..place].contains(&input) {
                uses[input] += 1;
            }
        }
    }
    [uses, spread, gathered]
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
