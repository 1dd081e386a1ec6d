//! A segment's operations at one set of sizes, as a graph and what joins that to Burn.

use burn_ir::{IrVisitorMut, OperationIr, ScalarIr, TensorId, TensorIr};
use burn_std::Slice;
use nilas_compile::{AutocastState, Binding, Ending, Graph, Origin, Trace, operation_name};

use crate::base::tuning::Tuning;
use crate::cuda::bridge::is_bridge_operation;

/// All that a plan depends on, beside its operations and their scalars.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Sizes {
    pub lens: Vec<usize>,
    pub ranges: Vec<Slice>,
    pub tuning: Tuning,
    /// What autocast knows before the operations.
    pub autocast: AutocastState,
    pub ending: Ending,
}

/// A segment's operations, with Burn's placeholders for tensors, sizes, scalars and ranges.
#[derive(PartialEq, Hash)]
pub(super) struct Operations {
    pub list: Vec<OperationIr>,
    /// How many parameters were taken out of their distributions. Those are the segment's last scalars.
    pub parameters: usize,
}

impl Operations {
    /// Whether the last is Nilas's own operation of this name.
    pub fn end_with(&self, name: &str) -> bool {
        matches!(self.list.last(), Some(OperationIr::Custom(last)) if last.id == name)
    }
}

pub(super) struct Outline {
    /// One for each of the segment's scalars.
    pub bindings: Vec<Binding>,
    /// Graphs with the same hash can share a plan.
    pub graph_hash: u128,
    pub inputs: Vec<Origin>,
    /// The numbers of the inputs that the plan may overwrite.
    pub consumed_inputs: Vec<usize>,
    pub outputs: Vec<TensorId>,
    pub fallbacks: Vec<usize>,
    /// Those of the operations that fall back, apart from our own.
    pub fallback_names: Vec<String>,
    /// What autocast knows after the operations.
    pub autocast: AutocastState,
}

impl Outline {
    pub fn new(operations: &Operations, sizes: &Sizes, bindings: Vec<Binding>) -> (Self, Graph) {
        let places = bindings.len() - operations.parameters..bindings.len();
        let parameters: Vec<_> = places.map(|place| bindings[place].resolve(place)).collect();
        let mut operations = operations.list.clone();
        let mut resolver = Resolver { sizes, bindings: &bindings };
        operations.iter_mut().for_each(|operation| operation.visit_mut(&mut resolver));
        let Trace { mut graph, inputs, mut outputs, fallbacks, autocast } =
            Trace::of_part(&operations, &parameters, sizes.autocast.clone(), sizes.ending);
        // A plan of another graph may round differently, so results would depend on earlier steps.
        let graph_hash = match sizes.tuning.deterministic {
            true => graph.exact_hash(),
            false => graph.sort_and_hash(&mut outputs),
        };
        let at_start = inputs.iter().filter_map(|origin| match origin {
            Origin::Operation(place) => Some(place),
            _ => None,
        });
        let left = at_start.chain(&fallbacks).map(|&place| &operations[place]);
        let fallback_names =
            left.filter(|operation| !is_bridge_operation(operation)).map(operation_name).collect();
        // A fallback reads its operands under their own names.
        let consumed_inputs =
            if fallbacks.is_empty() { graph.consumed_inputs.clone() } else { Vec::new() };
        (
            Self {
                bindings,
                graph_hash,
                inputs,
                consumed_inputs,
                outputs,
                fallbacks,
                fallback_names,
                autocast,
            },
            graph,
        )
    }
}

/// Replaces Burn's placeholders, apart from those of tensors and of scalars that vary.
struct Resolver<'a> {
    sizes: &'a Sizes,
    bindings: &'a [Binding],
}

impl IrVisitorMut for Resolver<'_> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.shape =
            tensor.shape.iter().map(|&id| self.sizes.lens[id]).collect::<Vec<_>>().into();
    }

    fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
        let ScalarIr::UInt(place) = *scalar else { return };
        *scalar = self.bindings[place as usize].resolve(place as usize);
    }

    fn visit_range_mut(&mut self, range: &mut Slice) {
        *range = self.sizes.ranges[range.start as usize];
    }
}
