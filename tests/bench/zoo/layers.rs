//! What several models share.

use burn::nn::conv::Conv2dConfig;
use burn::nn::{Embedding, EmbeddingConfig, Initializer, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;

use super::nn::{Linear, attention, layer};
use super::task::on_gpu;

pub fn linear(from: usize, to: usize, device: &Device) -> Linear {
    layer(LinearConfig::new(from, to).init(device))
}

pub fn conv(channels: [usize; 2], kernel: usize, stride: usize) -> Conv2dConfig {
    let pad = kernel / 2;
    Conv2dConfig::new(channels, [kernel; 2])
        .with_stride([stride; 2])
        .with_padding(PaddingConfig2d::Explicit(pad, pad, pad, pad))
}

pub fn table(rows: usize, width: usize, device: &Device) -> Embedding {
    EmbeddingConfig::new(rows, width)
        .with_initializer(Initializer::Normal { mean: 0.0, std: 0.02 })
        .init(device)
}

/// Heads of 32 channels on a CPU and 64 on a GPU.
#[derive(Module, Debug)]
pub struct Attention {
    qkv: Linear,
    out: Linear,
    head: usize,
}

impl Attention {
    pub fn new(width: usize, device: &Device) -> Self {
        let head = if on_gpu() { 64 } else { 32 };
        Self { qkv: linear(width, 3 * width, device), out: linear(width, width, device), head }
    }

    pub fn forward(&self, x: Tensor<3>, is_causal: bool) -> Tensor<3> {
        let ([batch, length, width], qkv) = (x.dims(), self.qkv.forward(x));
        let [q, k, v] = [0, 1, 2].map(|part| {
            qkv.clone()
                .narrow(2, part * width, width)
                .reshape([batch, length, width / self.head, self.head])
                .swap_dims(1, 2)
        });
        let mixed = attention(
            q,
            k,
            v,
            None,
            None,
            AttentionModuleOptions { is_causal, ..Default::default() },
        );
        self.out.forward(mixed.swap_dims(1, 2).reshape([batch, length, width]))
    }
}
