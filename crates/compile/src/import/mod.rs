//! From Burn's operations to a graph. Whatever has no translation becomes a fallback.

mod activations;
mod breaks;
mod empty;
mod indexing;
mod layers;
mod numeric;
mod random;
pub(crate) mod recomputation;
mod reductions;
mod scalars;
mod scopes;
mod structure;

use crate::HashMap;
use burn_ir::{GraphIr, OperationIr, ScalarIr, TensorId, TensorIr};
use burn_std::DType;

pub use self::breaks::Ending;
use self::empty::is_empty;
pub use self::random::take_parameters;
pub use self::scalars::{Binding, ScalarHistory, is_same_scalar};
use self::scopes::Precision;
pub use self::scopes::{AutocastState, SCOPE_EXIT, scope_entry};
use crate::graph::{Binary, Builder, Class, Graph, Id, MOST_ELEMENTS, Op, UNDECIDED};

/// A run of Burn's operations as a graph, and how the two are joined.
#[derive(Clone, Debug)]
pub struct Trace {
    /// What it computes.
    pub graph: Graph,
    /// Where each of the graph's inputs comes from. They must be fetched in this order, since some
    /// draw random numbers.
    pub inputs: Vec<Origin>,
    /// The tensor that each of the graph's outputs is.
    pub outputs: Vec<TensorId>,
    /// For each of the graph's fallbacks, the place of its operation.
    pub fallbacks: Vec<usize>,
    /// What autocast knows after the operations.
    pub autocast: AutocastState,
}

/// Where an input comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// It exists by then.
    Tensor(TensorId),
    /// Two random `i32`s from Burn's generator.
    Key,
    /// It is no tensor. The operation at this place has no inputs, and Burn is to run it now.
    Operation(usize),
}

struct Importer {
    builder: Builder,
    values: HashMap<TensorId, Id>,
    inputs: Vec<Origin>,
    fallbacks: Vec<usize>,
    /// The parameters of each random tensor's distribution, if they were taken out of its operation.
    parameters: HashMap<TensorId, [ScalarIr; 2]>,
    autocast: AutocastState,
    recomputation: recomputation::Recomputation,
    filter_gradients: layers::FilterGradients,
}

impl Trace {
    /// A `ScalarIr::UInt` in the operations is the number of a scalar that each run gives anew.
    pub fn new(operations: &[OperationIr]) -> Self {
        Self::of_part(operations, &[], AutocastState::default(), Ending::Step)
    }

    /// As [`new`](Self::new), for a part of a step that may begin or end at a graph break.
    /// `parameters` stands for what [`take_parameters`] gave, and is empty if that wasn't called.
    pub fn of_part(
        operations: &[OperationIr],
        parameters: &[ScalarIr],
        mut autocast: AutocastState,
        ending: Ending,
    ) -> Self {
        let precisions = autocast.follow(operations);
        let mut importer = Importer {
            builder: Builder::with_capacity(2 * operations.len()),
            values: HashMap::default(),
            inputs: Vec::new(),
            fallbacks: Vec::new(),
            parameters: random::assign_parameters(operations, parameters),
            autocast,
            recomputation: Default::default(),
            filter_gradients: Default::default(),
        };
        // For each node, whether the autocast pass may choose its type.
        let mut is_mixed = Vec::new();
        for (place, operation) in operations.iter().enumerate() {
            let Some(precision) = precisions[place] else { continue };
            if !importer.follow_recomputation(operation) {
                continue;
            }
            importer.import(place, operation, precision);
            is_mixed.resize(importer.builder.nodes.len(), precision.is_mixed);
        }
        let Importer { builder, values, inputs, fallbacks, autocast, recomputation, .. } = importer;
        let dtypes: HashMap<_, _> = (operations.iter().flat_map(OperationIr::outputs))
            .map(|tensor| (tensor.id, tensor.dtype))
            .collect();
        // What an operation without inputs has made is in place already.
        let is_computed =
            |id: &TensorId| values.contains_key(id) && !inputs.contains(&Origin::Tensor(*id));
        let mut outputs = GraphIr::classify(operations).outputs;
        outputs.retain(is_computed);
        let results = outputs.iter().map(|id| (values[id], dtypes[id]));
        let results = results.chain(recomputation.anchors).collect();
        let graph = if autocast.is_mixed() {
            let graph =
                Graph { nodes: builder.nodes.clone(), outputs: results, ..Graph::default() };
            let mut graph = graph.with_undecided_types(&is_mixed);
            breaks::mark_narrow_outputs(&mut graph, &outputs, operations, ending);
            graph.consumed_inputs = breaks::consumed_inputs(&inputs, operations, &autocast);
            graph
        } else {
            builder.finish(results)
        };
        Self { graph, inputs, outputs, fallbacks, autocast }
    }
}

impl Importer {
    fn import(&mut self, place: usize, operation: &OperationIr, precision: Precision) {
        if matches!(operation, OperationIr::Drop(_) | OperationIr::Init(_)) {
            return;
        }
        let has_known_type =
            |tensor: &TensorIr| Class::of(tensor.dtype).is_some() && tensor.dtype != UNDECIDED;
        let is_supported = operation.nodes().into_iter().all(has_known_type)
            && !operation.inputs().any(|tensor| self.is_too_large_to_read(tensor));
        let translated = if !is_supported {
            None
        } else if operation.nodes().into_iter().any(is_empty) {
            self.translate_with_empty(operation)
        } else {
            self.translate(&precision.apply(operation))
        };
        let results = match translated {
            Some(results) => results,
            None if operation.inputs().next().is_none() => {
                return self.inputs.push(Origin::Operation(place));
            }
            None => self.fall_back(place, operation),
        };
        for (tensor, result) in operation.outputs().zip(results) {
            if !is_empty(tensor) {
                assert_eq!(
                    *self.builder[result].shape,
                    *tensor.shape,
                    "{}",
                    operation_name(operation)
                );
            }
            self.values.insert(tensor.id, result);
        }
    }

    /// A value that the graph computes may be larger, as attention's scores are, if it is never stored.
    fn is_too_large_to_read(&self, tensor: &TensorIr) -> bool {
        let is_in_memory = |&id: &Id| matches!(self.builder[id].op, Op::Input(_) | Op::Result(_));
        tensor.shape.num_elements() > MOST_ELEMENTS
            && self.values.get(&tensor.id).is_none_or(is_in_memory)
    }

    /// The operation's results, in the order of its outputs.
    fn translate(&mut self, operation: &OperationIr) -> Option<Vec<Id>> {
        if let Some(gradient) = self.follow_filter_gradient(operation) {
            return Some(vec![gradient]);
        }
        let out = operation.outputs().next()?;
        let result = match operation {
            OperationIr::BaseFloat(op) | OperationIr::BaseInt(op) | OperationIr::BaseBool(op) => {
                self.structural(op, out)?
            }
            OperationIr::NumericFloat(_, op) | OperationIr::NumericInt(_, op) => {
                return Some(self.numeric(op, out));
            }
            OperationIr::Float(_, op) => self.float(op, out)?,
            OperationIr::Int(op) => self.integer(op, out),
            OperationIr::Bool(op) => self.boolean(op, out),
            OperationIr::Module(op) => return self.layer(op, out),
            OperationIr::Activation(op) => self.activation(op, out),
            OperationIr::Custom(op) => return self.custom(op),
            // Only Burn can run these, or there is nothing to run.
            OperationIr::Distributed(_) | OperationIr::Init(_) | OperationIr::Drop(_) => {
                return None;
            }
        };
        Some(vec![result])
    }

    fn fall_back(&mut self, place: usize, operation: &OperationIr) -> Vec<Id> {
        let inputs: Vec<_> = operation.inputs().map(|tensor| self.value(tensor)).collect();
        let dtypes = operation.inputs().map(|tensor| tensor.dtype).collect();
        let op = Op::Fallback(self.fallbacks.len(), dtypes);
        let call = self.builder.add(op, &inputs, &[], DType::F32);
        self.fallbacks.push(place);
        let result = |(index, tensor): (usize, &TensorIr)| {
            self.builder.add(Op::Result(index), &[call], &tensor.shape, tensor.dtype)
        };
        operation.outputs().enumerate().map(result).collect()
    }

    fn input(&mut self, origin: Origin, shape: &[usize], dtype: DType) -> Id {
        self.inputs.push(origin);
        self.builder.add(Op::Input(self.inputs.len() - 1), &[], shape, dtype)
    }

    fn value(&mut self, tensor: &TensorIr) -> Id {
        if let Some(&known) = self.values.get(&tensor.id) {
            return known;
        }
        let narrowed = self.autocast.narrowed.get(&tensor.id).copied();
        let dtype = narrowed.unwrap_or(tensor.dtype);
        let mut input = self.input(Origin::Tensor(tensor.id), &tensor.shape, dtype);
        if narrowed.is_some() {
            // The cast tells the autocast pass that this is an activation, and no half weight.
            input = self.builder.add(Op::Cast, &[input], &tensor.shape, UNDECIDED);
        }
        self.values.insert(tensor.id, input);
        input
    }

    /// The value as Burn would hold it, for a function that a rounding error would make jump.
    fn rounded(&mut self, tensor: &TensorIr) -> Id {
        let value = self.value(tensor);
        self.builder.cast(value, tensor.dtype)
    }

    /// A scalar that broadcasts to `like`.
    fn scalar(&mut self, scalar: ScalarIr, like: &TensorIr) -> Id {
        self.scalar_of(scalar, &vec![1; like.shape.len()], like.dtype)
    }

    /// A tensor like `out` that has the scalar everywhere.
    fn filled(&mut self, scalar: ScalarIr, out: &TensorIr) -> Id {
        let value = self.scalar(scalar, out);
        self.builder.expand(value, &out.shape)
    }

    fn scalar_of(&mut self, scalar: ScalarIr, shape: &[usize], dtype: DType) -> Id {
        let value = match scalar {
            ScalarIr::UInt(number) => {
                return self.builder.add(Op::Scalar(number as usize), &[], shape, dtype);
            }
            // A constant is an `f64`, which holds only each half of such an integer exactly.
            ScalarIr::Int(value)
                if value.unsigned_abs() > 1 << f64::MANTISSA_DIGITS && !dtype.is_float() =>
            {
                let [high, low] = [value >> 32 << 32, value & 0xffff_ffff]
                    .map(|half| self.builder.constant(half as f64, shape, dtype));
                return self.builder.binary(Binary::Or, high, low, dtype);
            }
            ScalarIr::Int(value) => value as f64,
            ScalarIr::Float(value) => value,
            ScalarIr::Bool(value) => value.into(),
        };
        let value = if dtype.is_float() { value } else { value.trunc() };
        self.builder.constant(value, shape, dtype)
    }
}

/// Burn's name for an operation, for reports.
pub fn operation_name(operation: &OperationIr) -> String {
    let text = match operation {
        OperationIr::BaseFloat(op) | OperationIr::BaseInt(op) | OperationIr::BaseBool(op) => {
            format!("{op:?}")
        }
        OperationIr::NumericFloat(_, op) | OperationIr::NumericInt(_, op) => format!("{op:?}"),
        OperationIr::Float(_, op) => format!("{op:?}"),
        OperationIr::Int(op) => format!("{op:?}"),
        OperationIr::Bool(op) => format!("{op:?}"),
        OperationIr::Module(op) => format!("{op:?}"),
        OperationIr::Activation(op) => format!("{op:?}"),
        OperationIr::Custom(op) => op.id.clone(),
        other => format!("{other:?}"),
    };
    text.split('(').next().unwrap_or_default().to_owned()
}
