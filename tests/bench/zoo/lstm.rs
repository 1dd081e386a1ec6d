//! A language model of two LSTM layers.

use burn::nn::{Embedding, Linear, LstmConfig};
use burn::prelude::*;
use nilas_trainer::precision::nn::Lstm;
use nilas_trainer::prelude::*;

use super::layers::{linear, table};
use super::task::{Tokens, task};

#[derive(Module, Debug)]
pub struct LstmModel {
    words: Embedding,
    /// The drop-in layer is faster than Burn's, since its loop is one operation.
    layers: [Lstm; 2],
    head: Linear,
}

impl LstmModel {
    pub fn new([vocabulary, width]: [usize; 2], device: &Device) -> Self {
        Self {
            words: table(vocabulary, width, device),
            layers: [(); 2].map(|()| LstmConfig::new(width, width, true).init(device).into()),
            head: linear(width, vocabulary, device),
        }
    }

    fn loss(&self, (tokens, targets): Tokens) -> Tensor<1> {
        let mut x = self.words.forward(tokens);
        for layer in &self.layers {
            (x, _) = layer.forward(x, None);
        }
        loss::cross_entropy(self.head.forward(x).flatten(0, 1), targets.flatten(0, 1))
    }
}
task!(LstmModel, Tokens);
