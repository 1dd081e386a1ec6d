//! A 3-D U-Net like nnU-Net, with a Dice loss. A picture's channels serve as its depth.

use burn::nn::conv::{Conv3d, Conv3dConfig, ConvTranspose3d, ConvTranspose3dConfig};
use burn::nn::{InstanceNorm, InstanceNormConfig, PaddingConfig3d};
use burn::prelude::*;
use burn::tensor::activation::{leaky_relu, softmax};
use nilas_trainer::prelude::*;

use super::task::{Pictures, task};

#[derive(Module, Debug)]
struct Block {
    layers: [(Conv3d, InstanceNorm); 2],
}

impl Block {
    fn new([from, to]: [usize; 2], stride: usize, device: &Device) -> Self {
        let layer = |from, stride| {
            let conv = Conv3dConfig::new([from, to], [3; 3])
                .with_stride([stride; 3])
                .with_padding(PaddingConfig3d::Explicit(1, 1, 1));
            (conv.init(device), InstanceNormConfig::new(to).init(device))
        };
        Self { layers: [layer(from, stride), layer(to, 1)] }
    }

    fn forward(&self, mut x: Tensor<5>) -> Tensor<5> {
        for (conv, norm) in &self.layers {
            x = leaky_relu(norm.forward(conv.forward(x)), 0.01);
        }
        x
    }
}

#[derive(Module, Debug)]
pub struct Unet3d {
    down: Vec<Block>,
    up: Vec<(ConvTranspose3d, Block)>,
    head: Conv3d,
}

impl Unet3d {
    pub fn new(widths: &[usize], device: &Device) -> Self {
        let mut down = vec![Block::new([1, widths[0]], 1, device)];
        let mut up = Vec::new();
        for pair in widths.windows(2) {
            let (narrow, wide) = (pair[0], pair[1]);
            down.push(Block::new([narrow, wide], 2, device));
            let grow = ConvTranspose3dConfig::new([wide, narrow], [2; 3]).with_stride([2; 3]);
            up.insert(0, (grow.init(device), Block::new([2 * narrow, narrow], 1, device)));
        }
        Self { down, up, head: Conv3dConfig::new([widths[0], 4], [1; 3]).init(device) }
    }

    fn loss(&self, (x, _): Pictures) -> Tensor<1> {
        let mut x = x.unsqueeze_dim::<5>(1);
        let truth = x.clone().greater_elem(0.0).float();
        let mut skips = Vec::new();
        for block in &self.down {
            x = block.forward(x);
            skips.push(x.clone());
        }
        for ((grow, block), skip) in self.up.iter().zip(skips.into_iter().rev().skip(1)) {
            x = block.forward(Tensor::cat(vec![grow.forward(x), skip], 1));
        }
        let guess = softmax(self.head.forward(x), 1).narrow(1, 0, 1);
        1.0 - (guess.clone() * truth.clone()).sum() * 2.0 / (guess.sum() + truth.sum())
    }
}
task!(Unet3d, Pictures);
