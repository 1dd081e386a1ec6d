//! An LSTM that tags each token.

use burn::nn::{Embedding, Linear, LstmConfig};
use burn::prelude::*;
use nilas_trainer::precision::nn::Lstm;
use nilas_trainer::prelude::*;

use super::layers::{linear, table};
use super::task::{Tokens, task};

#[derive(Module, Debug)]
pub struct Tagger {
    words: Embedding,
    memory: Lstm,
    head: Linear,
}

impl Tagger {
    pub fn new([vocabulary, width]: [usize; 2], device: &Device) -> Self {
        let memory = LstmConfig::new(width, width, true).init(device).into();
        Self { words: table(vocabulary, width, device), memory, head: linear(width, 16, device) }
    }

    pub fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let (x, _) = self.memory.forward(self.words.forward(tokens), None);
        loss::cross_entropy(self.head.forward(x).flatten(0, 1), targets.flatten::<1>(0, 1) % 16)
    }
}
task!(Tagger, Tokens);
