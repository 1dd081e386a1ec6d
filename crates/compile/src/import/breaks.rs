//! Chooses the tensors that may cross a graph break in half precision.
//!
//! At a break, every live tensor is stored, and most of them are activations that autodiff has saved.
//! To Burn they are `f32`. The compiler can keep them in half the memory, since it sees whatever
//! computes with them. But it doesn't see which tensor the host reads, so it narrows only those that
//! the host is unlikely to want. If the host reads one anyway, it gets the values in the half type.

use burn_ir::{OperationIr, TensorId, TensorStatus};
use burn_std::DType;

use super::recomputation::marker::FIRST_PASS;
use super::{AutocastState, Origin};
use crate::HashSet;
use crate::graph::{Binary, Graph, Id, Op, Reduction, UNDECIDED, is_half};

/// Smaller tensors save too little memory.
const LEAST_LEN: usize = 1 << 18;
const LEAST_SAVED: usize = 4;

/// Why a run of operations ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Ending {
    /// The step is over.
    #[default]
    Step,
    /// Nilas needs the memory of tensors that the last operation names.
    Lease,
    /// The host may read any tensor.
    Read,
}

/// Leaves it to the autocast pass to choose the type of those of the `tensors` that may be narrowed.
/// They are the graph's first outputs.
pub(super) fn mark_narrow_outputs(
    graph: &mut Graph,
    tensors: &[TensorId],
    operations: &[OperationIr],
    ending: Ending,
) {
    if ending == Ending::Step {
        return;
    }
    let operands: HashSet<_> =
        operations.iter().flat_map(OperationIr::inputs).map(|tensor| tensor.id).collect();
    // A model's results and its loss lead to no further product. But only autodiff wants the logits
    // minus their maximum, which a cross-entropy saves.
    let leads_to_product = graph.leads_to_half_product();
    let is_shifted = |id: Id| {
        let shift = graph.operands(id, Binary::Sub).map(|[_, shift]| &graph[graph.base(shift)].op);
        matches!(shift, Some(Op::Reduce(Reduction::Max, _)))
    };
    let is_hidden = |place: usize, id: Id| {
        operands.contains(&tensors[place]) && (leads_to_product[graph.base(id)] || is_shifted(id))
    };
    let outputs = graph.outputs.iter().take(tensors.len()).enumerate();
    let hidden = outputs.clone().filter(|&(place, output)| is_hidden(place, output.0)).count();
    // Without autodiff, the few hidden tensors that are alive are all held by the user.
    let products = graph.nodes.iter().filter(|node| node.half_product().is_some()).count();
    let recomputes = operations.iter().any(
        |operation| matches!(operation, OperationIr::Custom(custom) if custom.id == FIRST_PASS),
    );
    let is_training = recomputes || hidden >= LEAST_SAVED.max(products / 2);

    let mut places = Vec::new();
    for (place, &(id, dtype)) in outputs {
        let base = &graph[graph.base(id)];
        let is_widened_weight = matches!(base.op, Op::Input(_)) && is_half(base.dtype);
        let is_unread = match ending {
            Ending::Lease => is_widened_weight || is_hidden(place, id),
            _ => is_training && is_hidden(place, id),
        };
        if is_unread && dtype == DType::F32 && graph[id].len() >= LEAST_LEN {
            places.push(place);
        }
    }
    for place in places {
        graph.outputs[place].1 = UNDECIDED;
    }
}

/// The numbers of the narrowed inputs that nothing needs after the operations. A backward pass reuses
/// their memory as it goes, as it would if no break had separated it from its forward pass.
pub(super) fn consumed_inputs(
    inputs: &[Origin],
    operations: &[OperationIr],
    autocast: &AutocastState,
) -> Vec<usize> {
    if autocast.narrowed.is_empty() {
        return Vec::new();
    }
    let operands = operations.iter().flat_map(OperationIr::inputs);
    let last_uses = operands.filter(|tensor| tensor.status == TensorStatus::ReadWrite);
    let consumed: HashSet<_> = last_uses.map(|tensor| tensor.id).collect();
    let is_consumed = |number: &usize| match &inputs[*number] {
        Origin::Tensor(id) => consumed.contains(id) && autocast.narrowed.contains_key(id),
        Origin::Key | Origin::Operation(_) => false,
    };
    (0..inputs.len()).filter(is_consumed).collect()
}
