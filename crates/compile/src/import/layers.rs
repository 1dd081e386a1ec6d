//! The operations of Burn's layers.

use burn_ir::{AttentionOpIr, InterpolateModeIr, ModuleOperationIr as Layer, ScalarIr, TensorIr};

use super::Importer;
use super::convolution::Settings;
use super::pooling::Pooling;
use crate::graph::{Binary, Builder, Direction, Id, Reduction, Stride, Unary};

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

/// The settings of any of Burn's poolings. It is plain only if this `$field` is `$plain` along each axis.
macro_rules! pooling {
    ($op:ident, $field:ident == $plain:literal $(|| $otherwise:expr)?) => {{
        let is_plain = $op.$field.per_axis().iter().all(|&len| len == $plain) $(|| $otherwise)?;
        let lens = [$op.kernel_size, $op.stride, $op.padding].map(PerAxis::per_axis);
        Pooling::new(lens, is_plain && !$op.ceil_mode)?
    }};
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
    pub(super) fn layer(&mut self, operation: &Layer, out: &TensorIr) -> Option<Vec<Id>> {
        let result = match_layer! { operation,
            Conv1d | Conv2d | Conv3d(op) => {
                self.convolve(&op.x, &op.weight, &op.bias, (&op.options).into(), out)
            },
            Conv1dXBackward | Conv2dXBackward | Conv3dXBackward(op) => {
                self.input_gradient(&op.weight, &op.output_grad, (&op.options).into(), out)
            },
            Conv1dWeightBackward | Conv2dWeightBackward | Conv3dWeightBackward(op) => {
                let operands = [&op.x, &op.output_grad];
                self.convolution(Direction::FilterGradient, operands, (&op.options).into(), out)
            },
            Conv1dBiasBackward | Conv2dBiasBackward | Conv3dBiasBackward(op) => {
                self.bias_gradient(&op.output_grad, out)
            },
            ConvTranspose1d | ConvTranspose2d | ConvTranspose3d(op) => {
                let own = &op.options;
                let settings = Settings::even(&own.stride, &own.padding, &own.dilation, own.groups);
                self.convolve_transposed(&op.x, &op.weight, &op.bias, settings, out)?
            },
            MaxPool1d | MaxPool2d(op) => self.max_pool(&op.x, &pooling!(op, dilation == 1), out),
            MaxPool1dWithIndices | MaxPool2dWithIndices(op) => {
                let pooling = pooling!(op, dilation == 1);
                return Some(self.max_pool_with_indices(&op.x, &pooling, [out, &op.out_indices]));
            },
            MaxPool1dWithIndicesBackward | MaxPool2dWithIndicesBackward(op) => {
                self.max_pool_gradient(&op.grad, &op.indices, &pooling!(op, dilation == 1), out)
            },
            AvgPool1d | AvgPool2d(op) => {
                self.average_pool(&op.x, &pooling!(op, padding == 0 || op.count_include_pad), out)
            },
            AvgPool1dBackward | AvgPool2dBackward(op) => {
                let pooling = pooling!(op, padding == 0 || op.count_include_pad);
                self.average_pool_gradient(&op.grad, &pooling, out)
            },
            AdaptiveAvgPool1d | AdaptiveAvgPool2d | AdaptiveAvgPool3d(op) => {
                self.block_means(&op.x, out)?
            },
            AdaptiveAvgPool1dBackward | AdaptiveAvgPool2dBackward | AdaptiveAvgPool3dBackward(op) => {
                self.block_means_gradient(&op.grad, out)?
            },
            ;
            Layer::Interpolate(op) if op.options.mode == InterpolateModeIr::Nearest => {
                self.repeat_values(&op.x, out)?
            }
            Layer::InterpolateBackward(op) if op.options.mode == InterpolateModeIr::Nearest => {
                self.block_sums(&op.grad, out)?
            }
            Layer::Attention(op) => self.attention(op)?,
            _ => return None,
        };
        Some(vec![result])
    }

    /// Each value several times along each axis, if `out` is a whole multiple of `x`.
    fn repeat_values(&mut self, x: &TensorIr, out: &TensorIr) -> Option<Id> {
        let repeats = ratios(&out.shape, &x.shape)?;
        let strides: Vec<_> =
            repeats.into_iter().map(|repeats| Stride { repeats, ..Stride::WHOLE }).collect();
        Some(self.on(x, |builder, x| builder.window(x, &strides, &out.shape)))
    }

    /// The sums of equal blocks, if `x` is a whole multiple of `out`.
    fn block_sums(&mut self, x: &TensorIr, out: &TensorIr) -> Option<Id> {
        let blocks = ratios(&x.shape, &out.shape)?;
        let split: Vec<_> =
            out.shape.iter().zip(blocks).flat_map(|(&count, len)| [count, len]).collect();
        let axes: Vec<_> = (1..split.len()).step_by(2).collect();
        Some(self.on(x, |builder, x| {
            let x = builder.reshape(x, &split);
            let sums = builder.reduce(Reduction::Sum, x, &axes);
            builder.reshape(sums, &out.shape)
        }))
    }

    fn block_means(&mut self, x: &TensorIr, out: &TensorIr) -> Option<Id> {
        let sums = self.block_sums(x, out)?;
        let count = x.shape.num_elements() / out.shape.num_elements();
        Some(self.builder.with_constant(Binary::Div, sums, count as f64, out.dtype))
    }

    fn block_means_gradient(&mut self, gradient: &TensorIr, out: &TensorIr) -> Option<Id> {
        let spread = self.repeat_values(gradient, out)?;
        let count = out.shape.num_elements() / gradient.shape.num_elements();
        Some(self.builder.with_constant(Binary::Div, spread, count as f64, out.dtype))
    }

    /// In the primitives that Burn uses under autodiff, from which a later pass raises it.
    fn attention(&mut self, op: &AttentionOpIr) -> Option<Id> {
        // Autocast may have narrowed the result, and with it the two products.
        let [dtype, product_type] = [op.query.dtype, op.out.dtype];
        let scale = match op.options.scale {
            None => (op.query.shape[3] as f64).sqrt().recip(),
            Some(ScalarIr::Float(scale)) => scale,
            Some(_) => return None,
        };
        let has_same_heads = |other: &TensorIr| other.shape[..2] == op.query.shape[..2];
        if op.options.softcap.is_some() || !has_same_heads(&op.key) || !has_same_heads(&op.value) {
            return None;
        }
        let limits = dtype.finfo()?;
        let [q, k, v] = [&op.query, &op.key, &op.value].map(|tensor| self.value(tensor));
        let k = self.builder.transpose(k);
        let products = self.matmul(q, k, product_type);
        let mut masks = Vec::from_iter(op.mask.as_ref().map(|mask| self.value(mask)));
        let bias = op.attn_bias.as_ref().map(|bias| self.value(bias));

        let builder = &mut self.builder;
        let shape = builder.shape(products);
        if op.options.is_causal {
            let [queries, keys] =
                [2, 3].map(|axis| builder.iota(axis, &shape, burn_std::DType::I32));
            let lead = shape[3] as f64 - shape[2] as f64;
            let latest = builder.with_constant(Binary::Add, queries, lead, burn_std::DType::I32);
            masks.push(builder.binary(Binary::Less, latest, keys, Builder::BOOL));
        }
        let mut scores = builder.with_constant(Binary::Mul, products, scale, dtype);
        for mask in masks {
            let fill = builder.constant_for(f64::NEG_INFINITY, scores);
            scores = builder.choose(mask, fill, scores, dtype);
        }
        if let Some(bias) = bias {
            scores = builder.binary(Binary::Add, scores, bias, dtype);
        }
        let most = builder.reduce(Reduction::Max, scores, &[3]);
        let most = builder.with_constant(Binary::Max, most, limits.min, dtype);
        let shifted = builder.binary(Binary::Sub, scores, most, dtype);
        let powers = builder.unary(Unary::Exp, shifted, dtype);
        let sum = builder.reduce(Reduction::Sum, powers, &[3]);
        let sum = builder.with_constant(Binary::Max, sum, limits.min_positive, dtype);
        let weights = builder.binary(Binary::Div, powers, sum, dtype);
        Some(self.matmul(weights, v, product_type))
    }
}

/// How many times each axis of `small` goes into that of `large`, if all go evenly.
fn ratios(large: &[usize], small: &[usize]) -> Option<Vec<usize>> {
    large
        .iter()
        .zip(small)
        .map(|(large, small)| large.is_multiple_of(*small).then(|| large / small))
        .collect()
}
