//! Burn's own transformer, with dropout and a padding mask, tagging each token.

use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, Linear};
use burn::prelude::*;
use nilas_trainer::prelude::*;

use super::layers::{linear, table};
use super::task::{Tokens, task};

#[derive(Module, Debug)]
pub struct Encoder {
    words: Embedding,
    body: TransformerEncoder,
    head: Linear,
}

impl Encoder {
    pub fn new(
        [vocabulary, width, heads, depth]: [usize; 4],
        dropout: f64,
        device: &Device,
    ) -> Self {
        let body = TransformerEncoderConfig::new(width, 4 * width, heads, depth)
            .with_dropout(dropout)
            .init(device);
        Self { words: table(vocabulary, width, device), body, head: linear(width, 16, device) }
    }

    pub fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let input = TransformerEncoderInput::new(self.words.forward(tokens.clone()))
            .mask_pad(tokens.lower_elem(100));
        loss::cross_entropy(
            self.head.forward(self.body.forward(input)).flatten(0, 1),
            targets.flatten::<1>(0, 1) % 16,
        )
    }
}
task!(Encoder, Tokens);
