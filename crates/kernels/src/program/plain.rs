//! A program in plain Burn operations, differentiated by Burn.

use burn::tensor::{FloatDType, Tensor};

use super::graph::Program;
use crate::base::any_tensor::AnyTensor;
use crate::ops::operation::{Operation, Twin};

/// Each operation computes in `f32` or wider, and rounds its result to the program's type.
pub(crate) fn run(program: &Program, leaves: &[AnyTensor]) -> Vec<AnyTensor> {
    let dtype = program.dtype;
    let wide = if dtype == FloatDType::F64 { dtype } else { FloatDType::F32 };
    let mut values: Vec<Tensor<5>> = Vec::new();
    for node in &program.nodes {
        let inputs = node.inputs.iter().map(|&id| values[id].clone()).collect();
        values.push(node.op.twin(&Twin { inputs, leaves, dims: node.dims, dtype, wide }));
    }
    program.outputs.iter().map(|&id| values[id].clone().cast(dtype).into()).collect()
}
