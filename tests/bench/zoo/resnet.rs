//! ResNet, with bottleneck blocks.

use burn::nn::conv::Conv2dConfig;
use burn::nn::pool::MaxPool2dConfig;
use burn::nn::{BatchNormConfig, PaddingConfig2d};
use burn::prelude::*;
use nilas_trainer::prelude::*;

use super::layers::{conv, linear};
use super::nn::{BatchNorm, Conv2d, Linear, MaxPool2d, layer, relu};
use super::task::{Pictures, task};

#[derive(Module, Debug)]
pub struct ConvNorm {
    conv: Conv2d,
    norm: BatchNorm,
}

impl ConvNorm {
    pub fn new(conv: Conv2dConfig, device: &Device) -> Self {
        let norm = layer(BatchNormConfig::new(conv.channels[1]).init(device));
        Self { conv: layer(conv.with_bias(false).init(device)), norm }
    }

    pub fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}

#[derive(Module, Debug)]
struct Bottleneck {
    layers: [ConvNorm; 3],
    shortcut: Option<ConvNorm>,
}

#[derive(Module, Debug)]
pub struct ResNet {
    stem: ConvNorm,
    pool: MaxPool2d,
    blocks: Vec<Bottleneck>,
    head: Linear,
}

impl ResNet {
    pub fn new(width: usize, depths: [usize; 4], device: &Device) -> Self {
        let (mut blocks, mut from) = (Vec::new(), width);
        for (level, depth) in depths.into_iter().enumerate() {
            for index in 0..depth {
                let (inner, stride) = (width << level, 1 + usize::from(level > 0 && index == 0));
                let layers = [
                    ([from, inner], 1, 1),
                    ([inner, inner], 3, stride),
                    ([inner, 4 * inner], 1, 1),
                ]
                .map(|(channels, kernel, stride)| {
                    ConvNorm::new(conv(channels, kernel, stride), device)
                });
                let shortcut =
                    (index == 0).then(|| ConvNorm::new(conv([from, 4 * inner], 1, stride), device));
                blocks.push(Bottleneck { layers, shortcut });
                from = 4 * inner;
            }
        }
        let pool = MaxPool2dConfig::new([3, 3])
            .with_strides([2, 2])
            .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1));
        Self {
            stem: ConvNorm::new(conv([3, width], 7, 2), device),
            pool: layer(pool.init()),
            blocks,
            head: linear(from, 1000, device),
        }
    }

    pub fn loss(&self, (x, classes): Pictures) -> Tensor<1> {
        let mut x = self.pool.forward(relu(self.stem.forward(x)));
        for Bottleneck { layers: [a, b, c], shortcut } in &self.blocks {
            let y = c.forward(relu(b.forward(relu(a.forward(x.clone())))));
            x = relu(y + shortcut.iter().fold(x, |x, layer| layer.forward(x)));
        }
        loss::cross_entropy(
            self.head.forward(x.flatten::<3>(2, 3).mean_dim(2).squeeze_dim(2)),
            classes,
        )
    }
}
task!(ResNet, Pictures);
