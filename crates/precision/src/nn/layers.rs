//! The drop-in layers that are one operation on the CPU, and the two encodings.

use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv3d};
use burn::nn::pool::MaxPool2d;
use burn::nn::{
    Dropout, GroupNorm, LayerNorm, Linear, PaddingConfig2d, PaddingConfig3d, PositionalEncoding,
    RmsNorm, RotaryEncoding,
};
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, Tensor, TensorData};
use nilas_kernels::cpu::{self, Window};

use super::functions::{any, conv3d, linear, or_stock, rms_norm};
use super::wrapper::Tuned;
use crate::cast;

impl Tuned<Conv2d> {
    /// It gives the stock layer's result.
    pub fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let input = cast(input);
        let stock = || self.0.forward(input.clone());
        let [_, _, size @ ..] = input.dims();
        let padding = match self.padding {
            _ if !cpu::serves(&input) => return stock(),
            PaddingConfig2d::Valid => [(0, 0); 2],
            PaddingConfig2d::Same if self.dilation != [1; 2] => return stock(),
            PaddingConfig2d::Same => same_padding(size, self.kernel_size, self.stride),
            PaddingConfig2d::Explicit(top, left, bottom, right) => [(top, bottom), (left, right)],
        };
        let options =
            ConvOptions::new_with_padding(self.stride, padding, self.dilation, self.groups);
        let bias = self.bias.as_ref().map(Param::val);
        let weight = any(&self.weight.val());
        or_stock(cpu::convolution(&any(&input), &weight, bias.as_ref(), &options), stock)
    }
}

impl Tuned<Conv3d> {
    /// It gives the stock layer's result. For uneven padding, call [`conv3d`] with its weights.
    pub fn forward(&self, input: Tensor<5>) -> Tensor<5> {
        let input = cast(input);
        let [_, _, size @ ..] = input.dims();
        let padding = match self.padding {
            PaddingConfig3d::Valid => [(0, 0); 3],
            PaddingConfig3d::Same if self.dilation != [1; 3] => return self.0.forward(input),
            PaddingConfig3d::Same => same_padding(size, self.kernel_size, self.stride),
            PaddingConfig3d::Explicit(frames, rows, columns) => {
                [frames, rows, columns].map(|zeros| (zeros, zeros))
            }
        };
        let options =
            ConvOptions::new_with_padding(self.stride, padding, self.dilation, self.groups);
        conv3d(input, self.weight.val(), self.bias.as_ref().map(Param::val), options)
    }
}

/// The zeros with which each `stride`-th position has an output.
fn same_padding<const N: usize>(
    size: [usize; N],
    kernel: [usize; N],
    stride: [usize; N],
) -> [(usize, usize); N] {
    std::array::from_fn(|axis| {
        let last_start = size[axis].saturating_sub(1) / stride[axis] * stride[axis];
        let total = (last_start + kernel[axis]).saturating_sub(size[axis]);
        (total / 2, total - total / 2)
    })
}

impl Tuned<RmsNorm> {
    /// It gives the stock layer's result.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        rms_norm(cast(input), self.gamma.val(), D - 1, self.epsilon)
    }
}

impl Tuned<Linear> {
    /// It gives the stock layer's result.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        dense(self, cast(input))
    }
}

impl Tuned<LayerNorm> {
    /// It gives the stock layer's result.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        layer_norm(self, input)
    }
}

impl Tuned<GroupNorm> {
    /// It gives the stock layer's result.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let tuned = match (&self.gamma, &self.beta) {
            (Some(gamma), Some(beta)) if self.affine && cpu::serves(&input) => {
                let affine = [&gamma.val(), &beta.val()];
                cpu::group_norm(&any(&input), affine, self.num_groups, self.epsilon)
            }
            _ => None,
        };
        or_stock(tuned, || GroupNorm::forward(self, input))
    }
}

impl Tuned<MaxPool2d> {
    /// It gives the stock layer's result.
    pub fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let padding = match self.padding {
            _ if self.ceil_mode => None,
            PaddingConfig2d::Valid => Some([(0, 0); 2]),
            PaddingConfig2d::Same => None,
            PaddingConfig2d::Explicit(top, left, bottom, right) => {
                Some([(top, bottom), (left, right)])
            }
        };
        let tuned = padding.and_then(|padding| {
            let window = Window { stride: self.stride, dilation: self.dilation, padding };
            cpu::max_pool2d(&input, self.kernel_size, window)
        });
        or_stock(tuned, || MaxPool2d::forward(self, input))
    }
}

impl Tuned<Dropout> {
    /// It matches the stock layer, but draws other numbers.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        dropout(self, input)
    }
}

impl Tuned<PositionalEncoding> {
    /// It gives the stock layer's result. In `64-true` it computes in `f32`.
    pub fn forward(&self, input: Tensor<3>) -> Tensor<3> {
        self.in_f32(input, PositionalEncoding::forward)
    }
}

impl Tuned<RotaryEncoding> {
    /// It gives the stock layer's result. In `64-true` it computes in `f32`.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.in_f32(input, RotaryEncoding::forward)
    }

    /// It gives the stock layer's result. In `64-true` it computes in `f32`.
    pub fn apply<const D: usize>(&self, input: Tensor<D>, start: usize) -> Tensor<D> {
        self.in_f32(input, |encoding, input| encoding.apply(input, start))
    }
}

pub(super) fn dense<const D: usize>(layer: &Linear, input: Tensor<D>) -> Tensor<D> {
    linear(input, layer.weight.val(), layer.bias.as_ref().map(Param::val))
}

pub(super) fn layer_norm<const D: usize>(layer: &LayerNorm, input: Tensor<D>) -> Tensor<D> {
    let tuned = cpu::serves(&input).then(|| {
        let beta = layer.beta.as_ref().map(Param::val);
        cpu::layer_norm(&any(&input), &layer.gamma.val(), beta.as_ref(), epsilon(layer, &input))
    });
    or_stock(tuned.flatten(), || layer.forward(input))
}

/// Burn keeps it private. But the layer takes `[x, -x]` to `x / √(x² + ε)`, which in `f64` tells it exactly enough.
fn epsilon<const D: usize>(layer: &LayerNorm, like: &Tensor<D>) -> f64 {
    const X: f64 = 1e-15;
    let device = like.device().without_autodiff();
    let pair =
        |values: [f64; 2]| Tensor::<1>::from_data(TensorData::from(values), (&device, DType::F64));
    let mut bare = layer.clone();
    bare.gamma = Param::initialized(layer.gamma.id, pair([1.0; 2]));
    bare.beta = None;
    let y: f64 = bare.forward(pair([X, -X])).max().into_scalar();
    X * X * ((y * y).recip() - 1.0)
}

pub(super) fn probability<const D: usize>(layer: &Dropout, input: &Tensor<D>) -> f64 {
    if layer.training.is_enabled() && input.device().is_autodiff() { layer.prob } else { 0.0 }
}

pub(super) fn dropout<const D: usize>(layer: &Dropout, input: Tensor<D>) -> Tensor<D> {
    match probability(layer, &input) {
        0.0 => input,
        probability => or_stock(cpu::dropout(&any(&input), probability), || layer.forward(input)),
    }
}
