//! A segment's operations at one set of sizes, as a graph and what joins that to Burn.

use burn_ir::{IrVisitorMut, OperationIr, ScalarIr, TensorId, TensorIr};
use burn_std::Slice;
use nilas_compile::{AutocastState, Ending, Graph, Origin, Trace, operation_name};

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

pub(super) struct Outline {
    /// Each scalar that the graph has as a constant.
    pub constants: Vec<Option<ScalarIr>>,
    pub inputs: Vec<Origin>,
    pub outputs: Vec<TensorId>,
    pub fallbacks: Vec<usize>,
    /// Those of the operations that fall back, apart from our own.
    pub fallback_names: Vec<String>,
    /// What autocast knows after the operations.
    pub autocast: AutocastState,
}

impl Outline {
    /// The `operations` have Burn's placeholders.
    pub fn new(
        operations: &[OperationIr],
        sizes: &Sizes,
        constants: Vec<Option<ScalarIr>>,
    ) -> (Self, Graph) {
        let mut operations = operations.to_vec();
        let mut resolver = Resolver { sizes, constants: &constants };
        operations.iter_mut().for_each(|operation| operation.visit_mut(&mut resolver));
        let Trace { graph, inputs, outputs, fallbacks, autocast } =
            Trace::of_part(&operations, sizes.autocast.clone(), sizes.ending);
        let at_start = inputs.iter().filter_map(|origin| match origin {
            Origin::Operation(place) => Some(place),
            _ => None,
        });
        let left = at_start.chain(&fallbacks).map(|&place| &operations[place]);
        let fallback_names =
            left.filter(|operation| !is_bridge_operation(operation)).map(operation_name).collect();
        (Self { constants, inputs, outputs, fallbacks, fallback_names, autocast }, graph)
    }

    /// The places of the `scalars` that differ from its constants.
    pub fn changed<'a>(&'a self, scalars: &'a [ScalarIr]) -> impl Iterator<Item = usize> + 'a {
        (0..scalars.len())
            .filter(|&place| self.constants[place].is_some_and(|old| !is_same(old, scalars[place])))
    }
}

/// Unlike `==`, it holds for two NaNs.
pub(super) fn is_same(a: ScalarIr, b: ScalarIr) -> bool {
    match (a, b) {
        (ScalarIr::Float(a), ScalarIr::Float(b)) => a.to_bits() == b.to_bits(),
        _ => a == b,
    }
}

/// Replaces Burn's placeholders, apart from those of tensors and of scalars that vary.
struct Resolver<'a> {
    sizes: &'a Sizes,
    constants: &'a [Option<ScalarIr>],
}

impl IrVisitorMut for Resolver<'_> {
    fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
        tensor.shape =
            tensor.shape.iter().map(|&id| self.sizes.lens[id]).collect::<Vec<_>>().into();
    }

    fn visit_scalar_mut(&mut self, scalar: &mut ScalarIr) {
        let ScalarIr::UInt(place) = *scalar else { return };
        *scalar = match self.constants[place as usize] {
            Some(ScalarIr::UInt(value)) => i64::try_from(value).map_or(*scalar, ScalarIr::Int),
            constant => constant.unwrap_or(*scalar),
        };
    }

    fn visit_range_mut(&mut self, range: &mut Slice) {
        *range = self.sizes.ranges[range.start as usize];
    }
}
