//! DLRM, a recommender: embedding tables, the dot products of their rows, and an MLP.

use burn::nn::{Embedding, Linear};
use burn::prelude::*;
use burn::tensor::activation::relu;
use nilas_trainer::prelude::*;

use super::layers::{linear, table};
use super::task::{Tokens, task};

const TABLES: usize = 26;

#[derive(Module, Debug)]
pub struct Dlrm {
    tables: Vec<Embedding>,
    mlp: [Linear; 3],
}

impl Dlrm {
    pub fn new(rows: usize, device: &Device) -> Self {
        let widths = [(TABLES * TABLES, 1024), (1024, 512), (512, 2)];
        Self {
            tables: (0..TABLES).map(|_| table(rows, 64, device)).collect(),
            mlp: widths.map(|(from, to)| linear(from, to, device)),
        }
    }

    fn loss(&self, (ids, targets): Tokens) -> Tensor<1> {
        let mut rows = Vec::new();
        for (column, table) in self.tables.iter().enumerate() {
            rows.push(table.forward(ids.clone().narrow(1, column, 1)));
        }
        let x = Tensor::cat(rows, 1);
        let x = x.clone().matmul(x.transpose()).flatten::<2>(1, 2);
        let logits = self.mlp[2].forward(relu(self.mlp[1].forward(relu(self.mlp[0].forward(x)))));
        loss::cross_entropy(logits, targets.narrow(1, 0, 1).flatten::<1>(0, 1) % 2)
    }
}
task!(Dlrm, Tokens);
