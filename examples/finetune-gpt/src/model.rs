//! DistilGPT2, with the names that transformers gives it.

use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu_approximate;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;

pub const END_OF_TEXT: u32 = 50256;
pub const POSITIONS: usize = 1024;
const WIDTH: usize = 768;
const HEADS: usize = 12;
const LAYERS: usize = 6;

#[derive(Module, Debug)]
struct Attention {
    c_attn: Linear,
    c_proj: Linear,
}

impl Attention {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let [batch, length, _] = x.dims();
        let all = self.c_attn.forward(x);
        let [query, key, value] = [0, 1, 2].map(|part| {
            let own = all.clone().narrow(2, part * WIDTH, WIDTH);
            own.reshape([batch, length, HEADS, WIDTH / HEADS]).swap_dims(1, 2)
        });
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let mixed = attention(query, key, value, None, None, causal);
        self.c_proj.forward(mixed.swap_dims(1, 2).flatten(2, 3))
    }
}

#[derive(Module, Debug)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
}

impl Block {
    fn new(device: &Device) -> Self {
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        Self {
            ln_1: LayerNormConfig::new(WIDTH).init(device),
            attn: Attention { c_attn: linear(WIDTH, 3 * WIDTH), c_proj: linear(WIDTH, WIDTH) },
            ln_2: LayerNormConfig::new(WIDTH).init(device),
            mlp: Mlp { c_fc: linear(WIDTH, 4 * WIDTH), c_proj: linear(4 * WIDTH, WIDTH) },
        }
    }

    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let x = x.clone() + self.attn.forward(self.ln_1.forward(x));
        let hidden = gelu_approximate(self.mlp.c_fc.forward(self.ln_2.forward(x.clone())));
        x + self.mlp.c_proj.forward(hidden)
    }
}

#[derive(Module, Debug)]
pub struct Gpt {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

impl Gpt {
    pub fn new(device: &Device) -> Self {
        Self {
            wte: EmbeddingConfig::new(END_OF_TEXT as usize + 1, WIDTH).init(device),
            wpe: EmbeddingConfig::new(POSITIONS, WIDTH).init(device),
            h: (0..LAYERS).map(|_| Block::new(device)).collect(),
            ln_f: LayerNormConfig::new(WIDTH).init(device),
        }
    }

    /// The next token's logits, in a row for each of the `tokens`.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<2> {
        let positions = self.wpe.weight.val().narrow(0, 0, tokens.dims()[1]);
        let embedded = self.wte.forward(tokens) + positions.unsqueeze();
        let hidden = self.ln_f.forward(self.h.iter().fold(embedded, |x, block| block.forward(x)));
        hidden.flatten::<2>(0, 1).matmul(self.wte.weight.val().transpose())
    }
}
