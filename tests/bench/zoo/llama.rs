//! A Llama-style decoder: RMSNorm, rotary embeddings, grouped queries and SwiGLU.

use burn::nn::{
    Embedding, Linear, LinearConfig, RmsNorm, RmsNormConfig, RotaryEncoding, RotaryEncodingConfig,
    SwiGlu, SwiGluConfig,
};
use burn::prelude::*;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use nilas_trainer::prelude::*;

use super::layers::table;
use super::task::{Tokens, task};

const HEAD: usize = 128;
/// The number of query heads that share one head of keys and values.
const SHARERS: usize = 4;

#[derive(Module, Debug)]
struct Block {
    norms: [RmsNorm; 2],
    qkv: [Linear; 3],
    out: Linear,
    gate: SwiGlu,
    down: Linear,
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
    pub fn new([vocabulary, length, width, inner, depth]: [usize; 5], device: &Device) -> Self {
        let norm = || RmsNormConfig::new(width).init(device);
        let linear = |from, to| LinearConfig::new(from, to).with_bias(false).init(device);
        let block = |_| Block {
            norms: [norm(), norm()],
            qkv: [width, width / SHARERS, width / SHARERS].map(|to| linear(width, to)),
            out: linear(width, width),
            gate: SwiGluConfig::new(width, inner).init(device),
            down: linear(inner, width),
        };
        Self {
            words: table(vocabulary, width, device),
            rotary: RotaryEncodingConfig::new(length, HEAD).init(device),
            blocks: (0..depth).map(block).collect(),
            norm: norm(),
            head: linear(width, vocabulary),
        }
    }

    pub fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let mut x = self.words.forward(tokens);
        let [batch, length, _] = x.dims();
        let heads = |x: Tensor<3>| {
            x.reshape([batch as i64, length as i64, -1, HEAD as i64]).swap_dims(1, 2)
        };
        let shared =
            |x: Tensor<4>| x.unsqueeze_dim::<5>(2).repeat_dim(2, SHARERS).flatten::<4>(1, 2);
        for block in &self.blocks {
            let normed = block.norms[0].forward(x.clone());
            let [q, k, v] = block.qkv.each_ref().map(|layer| heads(layer.forward(normed.clone())));
            let [q, k] = [q, k].map(|x| self.rotary.forward(x));
            let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
            let mixed = attention(q, shared(k), shared(v), None, None, options);
            x = x + block.out.forward(mixed.swap_dims(1, 2).flatten::<3>(2, 3));
            x = x.clone() + block.down.forward(block.gate.forward(block.norms[1].forward(x)));
        }
        let logits = self.head.forward(self.norm.forward(x));
        loss::cross_entropy(logits.flatten(0, 1), targets.flatten(0, 1))
    }
}
task!(Llama, Tokens);
