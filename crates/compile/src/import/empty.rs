//! Operations that read or make a tensor with no elements, such as the batch of an expert that got no token.
//!
//! No kernel handles such a tensor. In the graph it is a single zero, which nothing reads. If it outlives
//! the graph, that zero is its memory.

use burn_ir::{
    BaseOperationIr as Base, FloatOperationIr as Float, IntOperationIr as Int,
    ModuleOperationIr as Layer, NumericOperationIr as Numeric, OperationIr, PadModeIr, TensorIr,
};

use super::Importer;
use crate::graph::Id;

pub(super) fn is_empty(tensor: &TensorIr) -> bool {
    tensor.shape.num_elements() == 0
}

impl Importer {
    /// Returns `None` if the operation has no answer, as the maximum of no values has none. Burn then
    /// reports the mistake.
    pub(super) fn translate_with_empty(&mut self, operation: &OperationIr) -> Option<Vec<Id>> {
        if matches!(operation, OperationIr::Custom(_) | OperationIr::Distributed(_)) {
            return None;
        }
        let result = |out: &TensorIr| match is_empty(out) {
            true => Some(self.builder.constant(0.0, &[1], out.dtype)),
            false => self.result_of_empty_input(operation, out),
        };
        operation.outputs().map(result).collect()
    }

    fn result_of_empty_input(&mut self, operation: &OperationIr, out: &TensorIr) -> Option<Id> {
        let value = match operation {
            OperationIr::BaseFloat(op) | OperationIr::BaseInt(op) | OperationIr::BaseBool(op) => {
                match op {
                    Base::Cat(op) => {
                        let mut parts = op.tensors.clone();
                        parts.retain(|part| !is_empty(part));
                        return Some(self.concatenate(&parts, op.dim));
                    }
                    Base::SliceAssign(op) => return Some(self.value(&op.tensor)),
                    Base::SelectAssign(op) => return Some(self.value(&op.tensor)),
                    Base::Scatter(op) => return Some(self.value(&op.tensor)),
                    Base::Any(_) | Base::AnyDim(_) => 0.0,
                    Base::All(_) | Base::AllDim(_) => 1.0,
                    _ => return None,
                }
            }
            OperationIr::NumericFloat(_, op) | OperationIr::NumericInt(_, op) => match op {
                Numeric::Sum(_) | Numeric::SumDim(_) | Numeric::SumDims(_) => 0.0,
                Numeric::Prod(_) | Numeric::ProdDim(_) => 1.0,
                Numeric::Mean(_) | Numeric::MeanDim(_) if out.dtype.is_float() => f64::NAN,
                Numeric::Pad(op) => {
                    let PadModeIr::Constant(value) = op.mode else { return None };
                    return Some(self.filled(value, out));
                }
                _ => return None,
            },
            // These are sums over an empty axis or an empty batch.
            OperationIr::Float(_, Float::Matmul(_))
            | OperationIr::Int(Int::Matmul(_))
            | OperationIr::Module(
                Layer::Conv1dWeightBackward(_)
                | Layer::Conv2dWeightBackward(_)
                | Layer::Conv3dWeightBackward(_)
                | Layer::Conv1dBiasBackward(_)
                | Layer::Conv2dBiasBackward(_)
                | Layer::Conv3dBiasBackward(_),
            ) => 0.0,
            _ => return None,
        };
        Some(self.builder.constant(value, &out.shape, out.dtype))
    }
}
