//! A small network for a table of numbers, whose step time is all overhead.

use burn::nn::{BatchNorm, BatchNormConfig, Dropout, DropoutConfig, Linear};
use burn::prelude::*;
use burn::tensor::activation::relu;
use nilas_trainer::prelude::*;

use super::layers::linear;
use super::task::{Pictures, task};

#[derive(Module, Debug)]
pub struct Tabular {
    layers: [(Linear, BatchNorm); 4],
    dropout: Dropout,
    head: Linear,
}

impl Tabular {
    pub fn new(device: &Device) -> Self {
        let layer = |from| (linear(from, 256, device), BatchNormConfig::new(256).init(device));
        Self {
            layers: [64, 256, 256, 256].map(layer),
            dropout: DropoutConfig::new(0.1).init(),
            head: linear(256, 1000, device),
        }
    }

    fn loss(&self, (x, classes): Pictures) -> Tensor<1> {
        let mut x = x.flatten::<2>(1, 3);
        for (layer, norm) in &self.layers {
            x = self.dropout.forward(relu(norm.forward(layer.forward(x))));
        }
        loss::cross_entropy(self.head.forward(x), classes)
    }
}
task!(Tabular, Pictures);
