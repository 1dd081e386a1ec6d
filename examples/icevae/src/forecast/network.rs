//! The residual network of both the regression and the denoiser.

use burn::nn::conv::Conv2dConfig;
use burn::nn::{Initializer, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::silu;
// This is Burn's own on a GPU, and faster than that on a CPU.
use nilas_trainer::precision::nn::Conv2d;

pub struct Shape {
    pub inputs: usize,
    pub outputs: usize,
    /// The angles that it is conditioned on.
    pub phases: usize,
    pub width: usize,
    pub blocks: usize,
}

/// Convolutions on one grid. It starts by giving zeros.
#[derive(Module, Debug)]
pub struct Network {
    entry: Conv2d,
    embedding: Linear,
    blocks: Vec<Block>,
    exit: Conv2d,
}

#[derive(Module, Debug)]
struct Block {
    first: Conv2d,
    /// Gives each channel a gain and a shift.
    modulation: Linear,
    second: Conv2d,
}

impl Shape {
    pub fn init(self, device: &Device) -> Network {
        let Self { inputs, outputs, phases, width, blocks } = self;
        let conv = |inputs, outputs| {
            Conv2dConfig::new([inputs, outputs], [3, 3]).with_padding(PaddingConfig2d::Same)
        };
        let zeroed =
            |outputs| conv(width, outputs).with_initializer(Initializer::Zeros).init(device).into();
        let block = |_| Block {
            first: conv(width, width).init(device).into(),
            modulation: LinearConfig::new(width, 2 * width).init(device),
            second: zeroed(width),
        };
        Network {
            entry: conv(inputs, width).init(device).into(),
            embedding: LinearConfig::new(2 * phases, width).init(device),
            blocks: (0..blocks).map(block).collect(),
            exit: zeroed(outputs),
        }
    }
}

impl Network {
    /// `phases` is `[batch, phases]`, in radians.
    pub fn forward(&self, planes: Tensor<4>, phases: Tensor<2>) -> Tensor<4> {
        let features = Tensor::cat(vec![phases.clone().sin(), phases.cos()], 1);
        let embedded = silu(self.embedding.forward(features));
        let x = self.entry.forward(planes);
        let [batch, width, ..] = x.dims();
        let x = self.blocks.iter().fold(x, |x, block| {
            let both = block.modulation.forward(embedded.clone()).reshape([batch, 2 * width, 1, 1]);
            let (gain, shift) = (both.clone().narrow(1, 0, width), both.narrow(1, width, width));
            let hidden = block.first.forward(silu(x.clone())) * (gain + 1.0) + shift;
            x + block.second.forward(silu(hidden))
        });
        self.exit.forward(silu(x))
    }
}
