//! GPT-2.

use burn::nn::{Embedding, LayerNormConfig};
use burn::prelude::*;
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

#[derive(Module, Debug)]
pub struct Gpt {
    words: Embedding,
    places: Embedding,
    blocks: Vec<GptBlock>,
    norm: LayerNorm,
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
        Self { words, places, blocks: (0..depth).map(block).collect(), norm: norm() }
    }

    pub fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let places = self.places.weight.val().narrow(0, 0, tokens.dims()[1]);
        let mut x = self.words.forward(tokens) + places.unsqueeze();
        for block in &self.blocks {
            x = x.clone() + block.attention.forward(block.norms[0].forward(x), true);
            x = x.clone()
                + block.mlp[1].forward(gelu(block.mlp[0].forward(block.norms[1].forward(x))));
        }
        let logits =
            product(self.norm.forward(x).flatten(0, 1), self.words.weight.val().transpose());
        loss::cross_entropy(logits, targets.flatten(0, 1))
    }
}
task!(Gpt, Tokens);
