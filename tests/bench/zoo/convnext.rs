//! ConvNeXt: depthwise convolutions, and LayerNorm and MLPs along the channels.

use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{LayerNorm, LayerNormConfig, Linear};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use nilas_trainer::prelude::*;

use super::layers::{conv, linear};
use super::task::{Pictures, task};

#[derive(Module, Debug)]
struct Block {
    depthwise: Conv2d,
    norm: LayerNorm,
    mlp: [Linear; 2],
    gain: Param<Tensor<1>>,
}

#[derive(Module, Debug)]
struct Level {
    shrink: Conv2d,
    blocks: Vec<Block>,
    norm: LayerNorm,
}

#[derive(Module, Debug)]
pub struct ConvNext {
    levels: Vec<Level>,
    head: Linear,
}

impl ConvNext {
    pub fn new(width: usize, depths: [usize; 4], device: &Device) -> Self {
        let level = |(level, depth): (usize, usize)| {
            let own = width << level;
            let (from, step) = if level == 0 { (3, 4) } else { (own / 2, 2) };
            let block = |_| Block {
                depthwise: conv([own; 2], 7, 1).with_groups(own).init(device),
                norm: LayerNormConfig::new(own).init(device),
                mlp: [linear(own, 4 * own, device), linear(4 * own, own, device)],
                gain: Param::from_tensor(Tensor::full([own], 0.1, device)),
            };
            Level {
                shrink: Conv2dConfig::new([from, own], [step; 2])
                    .with_stride([step; 2])
                    .init(device),
                blocks: (0..depth).map(block).collect(),
                norm: LayerNormConfig::new(own).init(device),
            }
        };
        Self {
            levels: depths.into_iter().enumerate().map(level).collect(),
            head: linear(8 * width, 1000, device),
        }
    }

    pub fn loss(&self, (mut x, classes): Pictures) -> Tensor<1> {
        let channels_last = |x: Tensor<4>| x.permute([0, 2, 3, 1]);
        let channels_first = |x: Tensor<4>| x.permute([0, 3, 1, 2]);
        for level in &self.levels {
            x = level.shrink.forward(x);
            for block in &level.blocks {
                let y = block.norm.forward(channels_last(block.depthwise.forward(x.clone())));
                let y = block.mlp[1].forward(gelu(block.mlp[0].forward(y)));
                x = x + channels_first(y * block.gain.val().unsqueeze());
            }
            x = channels_first(level.norm.forward(channels_last(x)));
        }
        loss::cross_entropy(
            self.head.forward(x.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2)),
            classes,
        )
    }
}
task!(ConvNext, Pictures);
