//! A small residual network that sees a noisy future beside the past, and predicts its velocity.

use burn::nn::conv::Conv2dConfig;
use burn::nn::{Initializer, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::silu;
// This is Burn's own on a GPU, and faster than that on a CPU.
use nilas_trainer::precision::nn::Conv2d;

/// Sines and cosines of the noise level, and those of the season.
pub const FEATURES: usize = 2 * (FREQUENCIES + 1);
const FREQUENCIES: usize = 6;
const BLOCKS: usize = 4;

#[derive(Module, Debug)]
pub struct Denoiser {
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

fn conv(inputs: usize, outputs: usize) -> Conv2dConfig {
    Conv2dConfig::new([inputs, outputs], [3, 3]).with_padding(PaddingConfig2d::Same)
}

impl Denoiser {
    /// For a past and a future of this many channels.
    pub fn new(past: usize, future: usize, width: usize, device: &Device) -> Self {
        // Each block, and so the whole, starts by adding nothing.
        let silent = |inputs, outputs| {
            conv(inputs, outputs).with_initializer(Initializer::Zeros).init(device).into()
        };
        let block = |_| Block {
            first: conv(width, width).init(device).into(),
            modulation: LinearConfig::new(width, 2 * width).init(device),
            second: silent(width, width),
        };
        Self {
            entry: conv(past + future, width).init(device).into(),
            embedding: LinearConfig::new(FEATURES, width).init(device),
            blocks: (0..BLOCKS).map(block).collect(),
            exit: silent(width, future),
        }
    }

    /// `angle` is each sample's noise level, from 0 to π/2, and `season` its time of the year, in radians.
    pub fn forward(
        &self,
        noisy: Tensor<4>,
        past: Tensor<4>,
        angle: Tensor<1>,
        season: Tensor<1>,
    ) -> Tensor<4> {
        let phases =
            (0..FREQUENCIES).map(|octave| angle.clone() * (1 << octave) as f32).chain([season]);
        let phases = Tensor::stack::<2>(phases.collect(), 1);
        let embedded =
            silu(self.embedding.forward(Tensor::cat(vec![phases.clone().sin(), phases.cos()], 1)));
        let x = self.entry.forward(Tensor::cat(vec![noisy, past], 1));
        let [batch, width, ..] = x.dims();
        let x = self.blocks.iter().fold(x, |x, block| {
            let both = block.modulation.forward(embedded.clone()).reshape([batch, 2 * width, 1, 1]);
            let hidden = block.first.forward(silu(x.clone()))
                * (both.clone().narrow(1, 0, width) + 1.0)
                + both.narrow(1, width, width);
            x + block.second.forward(silu(hidden))
        });
        self.exit.forward(silu(x))
    }
}
