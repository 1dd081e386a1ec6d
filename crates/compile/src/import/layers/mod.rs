//! The operations of Burn's layers.

mod attention;
mod convolution;
mod ctc;
mod deformable;
mod filter_gradients;
mod pooling;
mod recurrent;
mod resizing;
mod sampling;
mod simple;
mod taps;
mod term;

use std::cell::RefCell;

use burn_ir::{CustomOpIr, GridSample2dOpIr, ModuleOperationIr as Layer, TensorIr};
use burn_std::DType::{F32, I32};

use self::convolution::{Settings, add_bias, bias_gradient};
use self::ctc::Ctc;
pub(super) use self::filter_gradients::FilterGradients;
use self::pooling::Pooling;
use self::simple::rows;
use self::term::{Composer, Term};
use super::Importer;
use crate::calls::recurrence::Recurrence;
use crate::graph::{Direction, Id};

/// A `match` in which several variants may share an arm, although their operands have different types.
/// Burn has a variant for each number of axes, and names their fields alike. Ordinary arms follow the `;`.
macro_rules! match_layer {
    ($operation:expr, $($($variant:ident)|+ ($op:ident) => $result:expr,)+ ; $($others:tt)+) => {
        match $operation {
            $($(Layer::$variant($op) => $result,)+)+
            $($others)+
        }
    };
}

/// Burn gives a pooling of one axis numbers, and one of two axes arrays.
trait PerAxis {
    fn per_axis(self) -> Vec<usize>;
}

impl PerAxis for usize {
    fn per_axis(self) -> Vec<usize> {
        vec![self]
    }
}

impl PerAxis for [usize; 2] {
    fn per_axis(self) -> Vec<usize> {
        self.to_vec()
    }
}

impl Importer {
    /// It gives `None` only for an attention whose shapes don't fit together.
    pub(super) fn layer(&mut self, operation: &Layer, out: &TensorIr) -> Option<Vec<Id>> {
        let importer = RefCell::new(self);
        let results = translate(Composer(&importer), operation, out)?;
        Some(results.into_iter().map(|result| result.id).collect())
    }

    /// It gives `None` for any custom operation but a recurrent layer's.
    pub(super) fn custom(&mut self, op: &CustomOpIr) -> Option<Vec<Id>> {
        let settings = Recurrence::from_name(&op.id)?;
        let importer = RefCell::new(self);
        let results = recurrent::recur(Composer(&importer), settings, &op.inputs);
        Some(results.into_iter().map(|result| result.id).collect())
    }

    pub(super) fn grid_sample(&mut self, op: &GridSample2dOpIr) -> Option<Id> {
        let importer = RefCell::new(self);
        Some(sampling::grid_sample(Composer(&importer), op)?.cast(op.out.dtype).id)
    }
}

fn translate<'a>(composer: Composer<'a>, layer: &Layer, out: &TensorIr) -> Option<Vec<Term<'a>>> {
    let value = |tensor: &TensorIr| composer.value(tensor);
    let (shape, dtype) = (&out.shape[..], out.dtype);
    let convolve = |settings: Settings, direction, operands: [&TensorIr; 2]| {
        settings.convolve(direction, operands.map(value), shape, dtype)
    };
    macro_rules! transposed {
        ($options:expr) => {
            Settings::even(&$options.stride, &$options.padding, &$options.dilation, $options.groups)
        };
    }
    // `$pooled` has the shape of the forward pass's output.
    macro_rules! pooling {
        ($op:ident, $pooled:expr) => {
            pooling!($op, $pooled, [1; 2])
        };
        ($op:ident, $pooled:expr, $dilation:expr) => {{
            let [kernel, stride, padding] =
                [$op.kernel_size, $op.stride, $op.padding].map(PerAxis::per_axis);
            let shapes = [$op.x.shape.to_vec(), $pooled.shape.to_vec()];
            Pooling::new(composer, [kernel, stride, padding, $dilation.per_axis()], shapes)
        }};
    }
    macro_rules! ctc {
        ($op:ident) => {{
            let operands = [&$op.log_probs, &$op.targets, &$op.input_lengths, &$op.target_lengths];
            Ctc::new(composer, operands, $op.blank)
        }};
    }
    // A rounding error could change which value is the largest.
    let rounded = |tensor: &TensorIr| composer.import(|importer| importer.rounded(tensor));

    let result = match_layer! { layer,
        Conv1d | Conv2d | Conv3d(op) => {
            let result = convolve((&op.options).into(), Direction::Forward, [&op.x, &op.weight]);
            return Some(vec![add_bias(result, &op.bias, dtype)]);
        },
        Conv1dXBackward | Conv2dXBackward | Conv3dXBackward(op) => {
            convolve((&op.options).into(), Direction::InputGradient, [&op.weight, &op.output_grad])
        },
        Conv1dWeightBackward | Conv2dWeightBackward | Conv3dWeightBackward(op) => {
            convolve((&op.options).into(), Direction::FilterGradient, [&op.x, &op.output_grad])
        },
        Conv1dBiasBackward | Conv2dBiasBackward | Conv3dBiasBackward
        | ConvTranspose1dBiasBackward | ConvTranspose2dBiasBackward | ConvTranspose3dBiasBackward(op) => {
            return Some(vec![bias_gradient(value(&op.output_grad))]);
        },
        ConvTranspose1d | ConvTranspose2d | ConvTranspose3d(op) => {
            let operands = [&op.x, &op.weight].map(value);
            let result = transposed!(op.options).convolve_transposed(operands, out);
            return Some(vec![add_bias(result, &op.bias, dtype)]);
        },
        ConvTranspose1dWeightBackward | ConvTranspose2dWeightBackward
        | ConvTranspose3dWeightBackward(op) => {
            let operands = [&op.x, &op.output_grad].map(value);
            transposed!(op.options).transposed_filter_gradient(operands, shape, dtype)
        },
        MaxPool1d | MaxPool2d(op) => pooling!(op, out, op.dilation).max(rounded(&op.x), I32)[0],
        MaxPool1dWithIndices | MaxPool2dWithIndices(op) => {
            let pooling = pooling!(op, out, op.dilation);
            let [most, indices] = pooling.max(rounded(&op.x), op.out_indices.dtype);
            return Some(vec![most.cast(dtype), indices]);
        },
        MaxPool1dWithIndicesBackward | MaxPool2dWithIndicesBackward(op) => {
            pooling!(op, op.grad, op.dilation).max_gradient(value(&op.grad), value(&op.indices))
        },
        AvgPool1d | AvgPool2d(op) => pooling!(op, out).average(value(&op.x), op.count_include_pad),
        AvgPool1dBackward | AvgPool2dBackward(op) => {
            pooling!(op, op.grad).average_gradient(value(&op.grad), op.count_include_pad)
        },
        AdaptiveAvgPool1d | AdaptiveAvgPool2d | AdaptiveAvgPool3d(op) => {
            pooling::adaptive_average(value(&op.x), shape)
        },
        AdaptiveAvgPool1dBackward | AdaptiveAvgPool2dBackward | AdaptiveAvgPool3dBackward(op) => {
            pooling::adaptive_average_gradient(value(&op.grad), shape)
        },
        ;
        // A cast would hide a nearest-neighbour upsampling from the convolution after it.
        Layer::Interpolate(op) => return Some(vec![resizing::resize(value(&op.x), shape, &op.options)]),
        Layer::InterpolateBackward(op) => {
            return Some(vec![resizing::resize_gradient(value(&op.grad), shape, &op.options)]);
        }
        Layer::DeformableConv2d(op) => return Some(vec![deformable::convolve(composer, op)]),
        Layer::DeformableConv2dBackward(op) => return Some(deformable::gradients(composer, op)),
        Layer::Attention(op) => {
            let id = composer.0.borrow_mut().attention(op)?;
            Term { composer, id }
        }
        Layer::CtcLoss(op) => ctc!(op).loss().reshape(shape),
        Layer::CtcLossBackward(op) => ctc!(op).gradient(value(&op.grad_loss)),
        Layer::Linear(op) => {
            let product = rows(composer, &op.x).matmul(value(&op.weight), dtype);
            return Some(vec![add_bias(product, &op.bias, dtype).reshape(shape)]);
        }
        Layer::LinearXBackward(op) => {
            let weight = value(&op.weight).transpose();
            rows(composer, &op.output_grad).matmul(weight, dtype).reshape(shape)
        }
        Layer::LinearWeightBackward(op) => {
            rows(composer, &op.x).transpose().matmul(rows(composer, &op.output_grad), dtype)
        }
        Layer::LinearBiasBackward(op) => {
            return Some(vec![bias_gradient(rows(composer, &op.output_grad))]);
        }
        Layer::Embedding(op) => {
            value(&op.weights).gather(0, value(&op.indices).along([0, 2])).reshape(shape)
        }
        Layer::EmbeddingBackward(op) => {
            let zeros = composer.constant(0.0, shape, F32);
            zeros.add_rows(value(&op.indices), rows(composer, &op.out_grad))
        }
        Layer::BatchNorm(op) => simple::batch_norm(composer, op),
        Layer::LayerNorm(op) => simple::layer_norm(composer, op),
        Layer::Unfold4d(op) => simple::unfold(composer, op),
    };
    // Terms are computed in `f32`, and a tensor of a half type should be stored in that type.
    Some(vec![result.cast(dtype)])
}
