//! GPT-2.

use burn::nn::{Embedding, LayerNormConfig};
use burn::prelude::*;
use nilas_trainer::core::recompute;
use nilas_trainer::prelude::*;

use super::layers::{Attention, linear, table};
use super::nn::{LayerNorm, Linear, gelu, layer, product};
use super::task::{Tokens, task};

#[derive(Module, Debug)]
pub struct GptBlock {
    norms: [LayerNorm; 2],
    attention: Attention,
    mlp: [Linear; 2],
}

impl GptBlock {
    fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let x = x.clone() + self.attention.forward(self.norms[0].forward(x), true);
        x.clone() + self.mlp[1].forward(gelu(self.mlp[0].forward(self.norms[1].forward(x))))
    }
}

#[derive(Module, Debug)]
pub struct Gpt {
    words: Embedding,
    places: Embedding,
    blocks: Vec<GptBlock>,
    norm: LayerNorm,
    /// Whether the backward pass computes each block's activations again.
    pub recomputes: bool,
}

impl Gpt {
    pub fn new([vocabulary, length, width, depth]: [usize; 4], device: &Device) -> Self {
        let norm = || layer(LayerNormConfig::new(width).init(device));
        let block = |_| GptBlock {
            norms: [norm(), norm()],
            attention: Attention::new(width, device),
            mlp: [linear(width, 4 * width, device), linear(4 * width, width, device)],
        };
        let (words, places) = (table(vocabulary, width, device), table(length, width, device));
        Self {
            words,
            places,
            blocks: (0..depth).map(block).collect(),
            norm: norm(),
            recomputes: false,
        }
    }

    pub fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let places = self.places.weight.val().narrow(0, 0, tokens.dims()[1]);
        let mut x = self.words.forward(tokens) + places.unsqueeze();
        for block in &self.blocks {
            x = if self.recomputes {
                recompute(block, x, GptBlock::forward).expect("a block captures no tensor")
            } else {
                block.forward(x)
            };
        }
        let logits =
            product(self.norm.forward(x).flatten(0, 1), self.words.weight.val().transpose());
        loss::cross_entropy(logits, targets.flatten(0, 1))
    }
}
task!(Gpt, Tokens);
