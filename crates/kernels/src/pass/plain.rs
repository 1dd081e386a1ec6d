//! A program in plain Burn operations, differentiated by Burn.

use burn::tensor::activation::{silu, softmax};
use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{FloatDType, Tensor};

use super::geometry::{ConvGeometry, Dims, View, volume};
use super::graph::{Op, Program};
use crate::AnyTensor;

/// Each operation computes in `f32` or wider, and rounds its result to the program's type.
pub(super) fn run(program: &Program, leaves: &[AnyTensor]) -> Vec<AnyTensor> {
    let wide = if program.dtype == FloatDType::F64 { FloatDType::F64 } else { FloatDType::F32 };
    let round = |tensor: Tensor<5>| tensor.cast(program.dtype).cast(wide);
    let mut values: Vec<Tensor<5>> = Vec::new();
    for node in &program.nodes {
        let input = |position: usize| values[node.inputs[position]].clone();
        let convolved = |x, geometry| {
            let product = conv(x, round(input(1)), geometry);
            round((2..node.inputs.len()).fold(product, |sum, addend| sum + input(addend)))
        };
        let value = match node.op {
            Op::Leaf(index, _) => leaves[index].clone().cast(wide).with_dims(node.dims),
            Op::Cast => round(input(0)),
            Op::Reshape => input(0).reshape(node.dims),
            Op::Permute(axes) => input(0).permute(axes),
            Op::Narrow { axis, start } => input(0).narrow(axis, start, node.dims[axis]),
            Op::Concat { axis } => Tensor::cat(vec![input(0), input(1)], axis),
            Op::Add => round(input(0) + input(1)),
            Op::Upsample => upsample(input(0)),
            Op::Conv { shape, .. } => convolved(input(0), shape.geometry),
            Op::UpsampledConv(_) => convolved(upsample(input(0)), ConvGeometry::causal([1, 3, 3])),
            Op::Norm { silu: activate } => {
                let length = input(0).square().sum_dim(4).clamp_min(1e-24).sqrt();
                let normed = input(0) / length * input(1) * (node.dims[4] as f64).sqrt();
                round(if activate { silu(normed) } else { normed })
            }
            Op::Attention => round(attention(input(0), node.dims)),
            Op::Dropout(dropout) => {
                let factors = (0..volume(&node.dims)).map(|index| dropout.factor(index)).collect();
                let mask = AnyTensor::from_vec(factors, node.dims.into(), &input(0).device());
                round(input(0) * mask.cast(wide).with_dims(node.dims))
            }
        };
        values.push(value);
    }
    program.outputs.iter().map(|&id| values[id].clone().cast(program.dtype).into()).collect()
}

fn upsample(x: Tensor<5>) -> Tensor<5> {
    let dims @ [batch, frames, rows, columns, channels] = x.dims();
    x.reshape([batch * frames * rows, 1, columns, 1, channels])
        .expand(View::doubled(dims).dims)
        .reshape([batch, frames, 2 * rows, 2 * columns, channels])
}

fn conv(x: Tensor<5>, weight: Tensor<5>, geometry: ConvGeometry) -> Tensor<5> {
    let [frames, rows, columns] = geometry.padding;
    let padded = x.permute([0, 4, 1, 2, 3]).pad([(0, 0), (0, 0), frames, rows, columns], 0.0);
    let options = ConvOptions::new(geometry.stride, [0; 3], [1; 3], 1);
    conv3d(padded, weight, None, options).permute([0, 2, 3, 4, 1])
}

fn attention(input: Tensor<5>, dims: Dims) -> Tensor<5> {
    let [batch, frames, rows, columns, channels] = dims;
    let tokens = input.reshape([batch * frames, rows * columns, 3 * channels]);
    let [queries, keys, values] =
        [0, 1, 2].map(|third| tokens.clone().narrow(2, third * channels, channels));
    let scores = queries.matmul(keys.transpose()) / (channels as f64).sqrt();
    softmax(scores, 2).matmul(values).reshape(dims)
}
