//! A segmenter like DeepLab: dilated convolutions, a pyramid of pools, and bilinear resizing.

use burn::nn::PaddingConfig2d;
use burn::nn::conv::Conv2d;
use burn::nn::interpolate::{Interpolate2dConfig, InterpolateMode};
use burn::prelude::*;
use burn::tensor::activation::relu;
use burn::tensor::module::adaptive_avg_pool2d;
use nilas_trainer::prelude::*;

use super::layers::conv;
use super::resnet::ConvNorm;
use super::task::{Pictures, task};

#[derive(Module, Debug)]
pub struct DeepLab {
    body: Vec<ConvNorm>,
    dilated: [ConvNorm; 3],
    pooled: [Conv2d; 3],
    joins: [ConvNorm; 2],
    head: Conv2d,
}

fn resize(x: Tensor<4>, side: usize) -> Tensor<4> {
    let config = Interpolate2dConfig::new()
        .with_output_size(Some([side; 2]))
        .with_mode(InterpolateMode::Linear)
        .with_align_corners(false);
    config.init().forward(x)
}

impl DeepLab {
    pub fn new(width: usize, device: &Device) -> Self {
        let layer =
            |channels, kernel, stride| ConvNorm::new(conv(channels, kernel, stride), device);
        let mut body = Vec::new();
        let mut from = 3;
        for to in [1, 2, 4, 8].map(|times| times * width) {
            body.extend([layer([from, to], 3, 2), layer([to, to], 3, 1)]);
            from = to;
        }
        let inner = 4 * width;
        let dilated = |rate| {
            let padding = PaddingConfig2d::Explicit(rate, rate, rate, rate);
            let config = conv([from, inner], 3, 1).with_dilation([rate; 2]).with_padding(padding);
            ConvNorm::new(config, device)
        };
        Self {
            body,
            dilated: [1, 6, 12].map(dilated),
            pooled: [(); 3].map(|()| conv([from, inner], 1, 1).init(device)),
            joins: [layer([6 * inner, inner], 1, 1), layer([inner + 2 * width, inner], 3, 1)],
            head: conv([inner, 21], 1, 1).init(device),
        }
    }

    fn loss(&self, (picture, _): Pictures) -> Tensor<1> {
        let through =
            |x, layers: &[ConvNorm]| layers.iter().fold(x, |x, layer| relu(layer.forward(x)));
        let side = picture.dims()[2];
        let classes = picture.clone().argmax(1).flatten::<1>(0, 3);
        let low = through(picture, &self.body[..4]);
        let high = through(low.clone(), &self.body[4..]);
        let mut parts: Vec<_> =
            self.dilated.iter().map(|layer| relu(layer.forward(high.clone()))).collect();
        for (bins, conv) in [1, 3, 6].into_iter().zip(&self.pooled) {
            let pooled = adaptive_avg_pool2d(high.clone(), [bins; 2]);
            parts.push(resize(relu(conv.forward(pooled)), side / 16));
        }
        let joined = resize(through(Tensor::cat(parts, 1), &self.joins[..1]), side / 4);
        let joined = through(Tensor::cat(vec![joined, low], 1), &self.joins[1..]);
        let logits = resize(self.head.forward(joined), side);
        loss::cross_entropy(logits.permute([0, 2, 3, 1]).flatten(0, 2), classes)
    }
}
task!(DeepLab, Pictures);
