//! The blocks of the encoder and the decoder. Tensors are `[batch, channels, frames, rows, columns]`.

use burn::module::Module;
use burn::nn::Identity;
use burn::nn::conv::{Conv2d, Conv3d};
use burn::tensor::Tensor;
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use nilas_core::Result;
use nilas_precision::nn::{attention, silu};

use super::layers::{Maker, Norm, causal_conv, conv_after_zeros, conv_each_frame};
use super::state::State;

pub(super) fn norm_silu(norm: &Norm<4>, x: Tensor<5>) -> Tensor<5> {
    silu(norm.forward(x))
}

#[derive(Module, Debug)]
pub(super) struct Residual {
    norm1: Norm<4>,
    conv1: Conv3d,
    norm2: Norm<4>,
    conv2: Conv3d,
    conv_shortcut: Option<Conv3d>,
}

impl Residual {
    pub fn new(make: &mut Maker, inputs: usize, outputs: usize) -> Self {
        Self {
            norm1: make.norm(inputs),
            conv1: make.conv3d(inputs, outputs, [3; 3]),
            norm2: make.norm(outputs),
            conv2: make.conv3d(outputs, outputs, [3; 3]),
            conv_shortcut: (inputs != outputs).then(|| make.conv3d(inputs, outputs, [1; 3])),
        }
    }

    pub fn forward(&self, x: Tensor<5>, state: &mut State) -> Result<Tensor<5>> {
        let dropout = state.next_dropout();
        let hidden = state.activate_and_conv((&self.norm1, &self.conv1), x.clone(), norm_silu)?;
        let shortcut = match &self.conv_shortcut {
            Some(conv) => causal_conv(conv, x),
            None => x,
        };
        let activate = move |norm: &Norm<4>, x| dropout.forward(norm_silu(norm, x));
        Ok(state.activate_and_conv((&self.norm2, &self.conv2), hidden, activate)? + shortcut)
    }
}

/// One head of attention over the pixels of each frame.
#[derive(Module, Debug)]
pub(super) struct Attention {
    norm: Norm<3>,
    to_qkv: Conv2d,
    proj: Conv2d,
}

impl Attention {
    pub fn new(make: &mut Maker, channels: usize) -> Self {
        Self {
            norm: make.norm(channels),
            to_qkv: make.conv2d(channels, 3 * channels, 1, 1),
            proj: make.conv2d(channels, channels, 1, 1),
        }
    }

    pub fn forward(&self, x: Tensor<5>) -> Tensor<5> {
        let [batch, channels, frames, rows, columns] = x.dims();
        // Each frame takes the place of a head.
        let tokens = conv_each_frame(&self.to_qkv, self.norm.forward(x.clone()))
            .permute([0, 2, 3, 4, 1])
            .reshape([batch, frames, rows * columns, 3 * channels]);
        let [query, key, value] =
            [0, 1, 2].map(|third| tokens.clone().narrow(3, third * channels, channels));
        let mixed = attention(query, key, value, None, None, Default::default())
            .reshape([batch, frames, rows, columns, channels])
            .permute([0, 4, 1, 2, 3]);
        conv_each_frame(&self.proj, mixed) + x
    }
}

/// Applies residual blocks, of which the first few are each followed by attention.
pub(super) fn forward_stack(
    resnets: &[Residual],
    attentions: &[Attention],
    mut x: Tensor<5>,
    state: &mut State,
) -> Result<Tensor<5>> {
    for (index, resnet) in resnets.iter().enumerate() {
        x = resnet.forward(x, state)?;
        if let Some(attention) = attentions.get(index) {
            x = attention.forward(x);
        }
    }
    Ok(x)
}

#[derive(Module, Debug)]
pub(super) struct Middle {
    resnets: [Residual; 2],
    attentions: [Attention; 1],
}

impl Middle {
    pub fn new(make: &mut Maker, channels: usize) -> Self {
        Self {
            resnets: std::array::from_fn(|_| Residual::new(make, channels, channels)),
            attentions: [Attention::new(make, channels)],
        }
    }

    pub fn forward(&self, x: Tensor<5>, state: &mut State) -> Result<Tensor<5>> {
        forward_stack(&self.resnets, &self.attentions, x, state)
    }
}

/// Halves the rows and columns. In time, it keeps the first frame and halves the rest.
#[derive(Module, Debug)]
pub(super) struct Downsample {
    /// The stored name of the convolution is `resample.1`.
    resample: (Identity, Conv2d),
    time_conv: Option<Conv3d>,
}

impl Downsample {
    pub fn new(make: &mut Maker, channels: usize, in_time: bool) -> Self {
        Self {
            resample: (Identity, make.conv2d(channels, channels, 3, 2)),
            time_conv: in_time.then(|| Conv3d {
                stride: [2, 1, 1],
                ..make.conv3d(channels, channels, [3, 1, 1])
            }),
        }
    }

    pub fn forward(&self, x: Tensor<5>, state: &mut State) -> Tensor<5> {
        let x = conv_each_frame(&self.resample.1, x);
        let Some(conv) = &self.time_conv else { return x };
        let x = state.prepend_past(x, 1);
        if !state.is_at_start() {
            return conv_after_zeros(conv, x, 0);
        }
        if x.dims()[2] == 1 {
            return x;
        }
        Tensor::cat(vec![x.clone().narrow(2, 0, 1), conv_after_zeros(conv, x, 0)], 2)
    }
}

/// In time, it keeps the first frame and doubles the rest, which don't see the first. Then it doubles
/// the rows and columns, and halves the channels.
#[derive(Module, Debug)]
pub(super) struct Upsample {
    /// The stored name of the convolution is `resample.1`.
    resample: (Identity, Conv2d),
    time_conv: Option<Conv3d>,
}

impl Upsample {
    pub fn new(make: &mut Maker, channels: usize, in_time: bool) -> Self {
        Self {
            resample: (Identity, make.conv2d(channels, channels / 2, 3, 1)),
            time_conv: in_time.then(|| make.conv3d(channels, 2 * channels, [3, 1, 1])),
        }
    }

    pub fn forward(&self, mut x: Tensor<5>, state: &mut State) -> Result<Tensor<5>> {
        if let Some(conv) = &self.time_conv {
            let frames = x.dims()[2];
            if !state.is_at_start() {
                x = double_frames(conv, x, state);
            } else if frames == 1 {
                state.skip_layer();
            } else {
                let later = double_frames(conv, x.clone().narrow(2, 1, frames - 1), state);
                x = Tensor::cat(vec![x.narrow(2, 0, 1), later], 2);
            }
        }
        state.maybe_recompute(&self.resample.1, x, |conv, x| conv_each_frame(conv, double_size(x)))
    }
}

/// `conv` doubles the channels, and each half of them becomes a frame.
fn double_frames(conv: &Conv3d, x: Tensor<5>, state: &mut State) -> Tensor<5> {
    let [batch, channels, frames, rows, columns] = x.dims();
    state
        .causal_conv(conv, x)
        .reshape([batch, 2, channels, frames, rows * columns])
        .permute([0, 2, 3, 1, 4])
        .reshape([batch, channels, 2 * frames, rows, columns])
}

/// Repeats each pixel along the rows and the columns.
fn double_size(x: Tensor<5>) -> Tensor<5> {
    let [batch, channels, frames, rows, columns] = x.dims();
    let options =
        InterpolateOptions::new(InterpolateMode::Nearest).with_output_size([2 * rows, 2 * columns]);
    let pictures = interpolate(x.reshape([batch * channels, frames, rows, columns]), options);
    pictures.reshape([batch, channels, frames, 2 * rows, 2 * columns])
}
