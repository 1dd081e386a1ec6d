//! Burn's own transformer, with dropout and a padding mask, tagging each token.

use burn::nn::Embedding;
use burn::nn::transformer::TransformerEncoderConfig;
use burn::prelude::*;
use nilas_trainer::prelude::*;

use super::layers::{linear, table};
use super::nn::{Linear, TransformerEncoder, encode, layer};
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
        Self {
            words: table(vocabulary, width, device),
            body: layer(body),
            head: linear(width, 16, device),
        }
    }

    pub fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let encoded =
            encode(&self.body, self.words.forward(tokens.clone()), tokens.lower_elem(100));
        loss::cross_entropy(
            self.head.forward(encoded).flatten(0, 1),
            targets.flatten::<1>(0, 1) % 16,
        )
    }
}
task!(Encoder, Tokens);
