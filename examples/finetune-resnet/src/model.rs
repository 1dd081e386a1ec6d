//! ResNet-18 without its head, with timm's names.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::relu;

pub const FEATURES: usize = 512;

fn same(size: usize) -> PaddingConfig2d {
    PaddingConfig2d::Explicit(size / 2, size / 2, size / 2, size / 2)
}

fn conv(channels: [usize; 2], size: usize, stride: usize, device: &Device) -> Conv2d {
    let config = Conv2dConfig::new(channels, [size; 2]).with_stride([stride; 2]);
    config.with_padding(same(size)).with_bias(false).init(device)
}

fn norm(channels: usize, device: &Device) -> BatchNorm {
    BatchNormConfig::new(channels).init(device)
}

#[derive(Module, Debug)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Option<(Conv2d, BatchNorm)>,
}

impl Block {
    fn new([from, to]: [usize; 2], device: &Device) -> Self {
        Self {
            conv1: conv([from, to], 3, to / from, device),
            bn1: norm(to, device),
            conv2: conv([to, to], 3, 1, device),
            bn2: norm(to, device),
            downsample: (from != to).then(|| (conv([from, to], 1, 2, device), norm(to, device))),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        let hidden = relu(self.bn1.forward(self.conv1.forward(x.clone())));
        let shortcut = match &self.downsample {
            Some((conv, norm)) => norm.forward(conv.forward(x)),
            None => x,
        };
        relu(self.bn2.forward(self.conv2.forward(hidden)) + shortcut)
    }
}

#[derive(Module, Debug)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    pool: MaxPool2d,
    layer1: [Block; 2],
    layer2: [Block; 2],
    layer3: [Block; 2],
    layer4: [Block; 2],
}

impl ResNet {
    pub fn new(device: &Device) -> Self {
        let layer = |from, to| [[from, to], [to, to]].map(|channels| Block::new(channels, device));
        Self {
            conv1: conv([3, 64], 7, 2, device),
            bn1: norm(64, device),
            pool: MaxPool2dConfig::new([3, 3]).with_strides([2, 2]).with_padding(same(3)).init(),
            layer1: layer(64, 64),
            layer2: layer(64, 128),
            layer3: layer(128, 256),
            layer4: layer(256, FEATURES),
        }
    }

    pub fn forward(&self, pictures: Tensor<4>) -> Tensor<2> {
        let stem = self.pool.forward(relu(self.bn1.forward(self.conv1.forward(pictures))));
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        let maps = blocks.fold(stem, |x, block| block.forward(x));
        maps.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2)
    }
}
