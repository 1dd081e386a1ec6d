//! A Llama-style decoder: RMSNorm, rotary embeddings, grouped queries and SwiGLU.

use burn::nn::{
    Embedding, EmbeddingConfig, Initializer, LinearConfig, RmsNorm, RmsNormConfig, RotaryEncoding,
    RotaryEncodingConfig,
};
use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;
use nilas_trainer::core::{ensure, recompute};
// These are Burn's own on a GPU, and faster than those on a CPU.
use nilas_trainer::precision::nn::{Linear, attention, silu};
use nilas_trainer::prelude::*;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Sizes {
    pub vocabulary: usize,
    pub length: usize,
    pub width: usize,
    pub depth: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub inner: usize,
}

impl Sizes {
    pub fn check(&self) -> Result<()> {
        let Self { vocabulary, length, width, depth, heads, key_heads, inner } = *self;
        ensure!(
            [vocabulary, length, width, depth, heads, key_heads, inner]
                .iter()
                .all(|size| (1..1 << 20).contains(size)),
            "each of the model's sizes must be from 1 to a million"
        );
        ensure!(
            width.is_multiple_of(2 * heads) && heads.is_multiple_of(key_heads),
            "width must be a multiple of twice the heads, and those of key_heads"
        );
        Ok(())
    }

    /// Of the matrix products of a forward and a backward pass. Causal attention counts half.
    pub fn flops_per_token(&self) -> f64 {
        let keys = self.width / self.heads * self.key_heads;
        let block = self.width * (2 * self.width + 2 * keys + 3 * self.inner + self.length);
        6.0 * (self.depth as f64 * block as f64 + (self.width * self.vocabulary) as f64)
    }
}

#[derive(Module, Debug)]
struct Block {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    gate: Linear,
    up: Linear,
    down: Linear,
    head_width: usize,
}

impl Block {
    fn forward(&self, x: Tensor<3>, rotary: &RotaryEncoding) -> Tensor<3> {
        let [batch, length, width] = x.dims();
        let normed = self.norms[0].forward(x.clone());
        let [q, k, v] = self.qkv.each_ref().map(|layer| {
            let all = layer.forward(normed.clone());
            let heads = all.dims()[2] / self.head_width;
            all.reshape([batch, length, heads, self.head_width]).swap_dims(1, 2)
        });
        let sharers = width / self.head_width / k.dims()[1];
        let shared =
            |x: Tensor<4>| x.unsqueeze_dim::<5>(2).repeat_dim(2, sharers).flatten::<4>(1, 2);
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let mixed =
            attention(rotary.forward(q), shared(rotary.forward(k)), shared(v), None, None, causal);
        let x = x + self.out.forward(mixed.swap_dims(1, 2).flatten::<3>(2, 3));
        let normed = self.norms[1].forward(x.clone());
        x + self.down.forward(silu(self.gate.forward(normed.clone())) * self.up.forward(normed))
    }
}

#[derive(Module, Debug)]
pub struct Llama {
    words: Embedding,
    rotary: RotaryEncoding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
}

impl Llama {
    /// Burn draws each weight at its first use, so this takes no memory yet.
    pub fn new(sizes: &Sizes, device: &Device) -> Self {
        let Sizes { vocabulary, length, width, depth, heads, key_heads, inner } = *sizes;
        let small = Initializer::Normal { mean: 0.0, std: 0.02 };
        let norm = || RmsNormConfig::new(width).init(device);
        let linear = |from, to| {
            LinearConfig::new(from, to)
                .with_bias(false)
                .with_initializer(small.clone())
                .init(device)
                .into()
        };
        let head_width = width / heads;
        let block = |_| Block {
            norms: [norm(), norm()],
            qkv: [heads, key_heads, key_heads].map(|heads| linear(width, heads * head_width)),
            out: linear(width, width),
            gate: linear(width, inner),
            up: linear(width, inner),
            down: linear(inner, width),
            head_width,
        };
        Self {
            words: EmbeddingConfig::new(vocabulary, width)
                .with_initializer(small.clone())
                .init(device),
            rotary: RotaryEncodingConfig::new(length, head_width).init(device),
            blocks: (0..depth).map(block).collect(),
            norm: norm(),
            head: linear(width, vocabulary),
        }
    }

    /// A row of logits for each token. If it `recomputes`, a block keeps neither its activations nor its
    /// gathered weights for the backward pass.
    pub fn forward(&self, tokens: Tensor<2, Int>, recomputes: bool) -> Result<Tensor<2>> {
        let mut x = self.words.forward(tokens);
        for block in &self.blocks {
            let rotary = self.rotary.clone();
            let forward = move |block: &Block, x| block.forward(x, &rotary);
            x = if recomputes { recompute(block, x, forward)? } else { forward(block, x) };
        }
        Ok(self.head.forward(self.norm.forward(x)).flatten(0, 1))
    }
}
