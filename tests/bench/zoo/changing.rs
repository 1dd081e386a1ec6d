//! A tiny model whose step changes each time, in one of the ways that real training code does.

use burn::nn::{DropoutConfig, Linear};
use burn::prelude::*;
use burn::tensor::Distribution;
use nilas_trainer::prelude::*;

use super::layers::linear;
use super::task::Pictures;

/// The pictures have one channel, and so many rows and columns.
pub const SIDE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// The others are compared with this.
    Nothing,
    DropoutRate,
    NoiseLevel,
    /// The length that `pad` and `repeat_dim` produce changes.
    Length,
    /// The box of a CutMix augmentation moves.
    Box,
    /// The terms of the loss are added in another order, as those of a `HashMap` are.
    Order,
    /// A recurrent loop has another number of time steps.
    Loop,
    /// The loop always has its mean length. `Loop` is compared with this, since it is a longer step.
    SameLoop,
}

impl Change {
    pub const NAMED: [(&str, Self); 8] = [
        ("nothing", Self::Nothing),
        ("rate", Self::DropoutRate),
        ("noise", Self::NoiseLevel),
        ("length", Self::Length),
        ("box", Self::Box),
        ("order", Self::Order),
        ("loop", Self::Loop),
        ("same-loop", Self::SameLoop),
    ];
}

#[derive(Module, Debug)]
pub struct Changing {
    input: Linear,
    cell: Linear,
    head: Linear,
    #[module(skip)]
    change: Change,
}

impl Changing {
    pub fn new(change: Change, device: &Device) -> Self {
        let [input, cell, head] =
            [[SIDE, 64], [64, 64], [64, 1000]].map(|[from, to]| linear(from, to, device));
        Self { input, cell, head, change }
    }

    pub fn loss(&self, (pictures, classes): Pictures, step: u64) -> Tensor<1> {
        let mut rng = Seed(step).rng();
        let rows = self.augment(pictures.squeeze_dim(1), step, &mut rng);
        let rows = self.input.forward(rows).tanh();
        let mut hidden = rows.clone().mean_dim(1);
        let time_steps = match self.change {
            Change::Loop => 1 + rng.below(48),
            Change::SameLoop => 24,
            _ => 1,
        };
        for time in 0..time_steps {
            hidden = (self.cell.forward(hidden) + rows.clone().narrow(1, time % SIDE, 1)).tanh();
        }
        let logits = self.head.forward(hidden.clone()).squeeze_dim::<2>(1);
        let mut terms = [
            loss::cross_entropy(logits.clone(), classes),
            logits.square().mean(),
            hidden.clone().exp().mean(),
            hidden.mean().square(),
            rows.square().mean(),
        ];
        if self.change == Change::Order {
            rng.shuffle(&mut terms);
        }
        terms.into_iter().reduce(|sum, term| sum + term).expect("there are five terms")
    }

    fn augment(&self, x: Tensor<3>, step: u64, rng: &mut Rng) -> Tensor<3> {
        let schedule = 0.5 / (1.0 + step as f64 / 100.0);
        match self.change {
            Change::DropoutRate => DropoutConfig::new(schedule).init().forward(x),
            Change::NoiseLevel => x.random_like(Distribution::Normal(0.0, schedule)) + x,
            Change::Length => {
                let extra = 2 + rng.below(100);
                x.clone().pad([(0, extra), (0, 0)], 0.0) + x.mean_dim(1).repeat_dim(1, SIDE + extra)
            }
            Change::Box => {
                let [rows, columns] =
                    [(); 2].map(|()| rng.below(SIDE / 2)..SIDE / 2 + 1 + rng.below(SIDE / 2));
                let area = [0..x.dims()[0], rows, columns];
                x.clone().slice_assign(area.clone(), x.flip([0]).slice(area))
            }
            Change::Nothing | Change::Order | Change::Loop | Change::SameLoop => x,
        }
    }
}

impl Task for Changing {
    type Batch = Pictures;

    fn training_step(&mut self, batch: Pictures, context: &mut Context) -> Result<Tensor<1>> {
        let loss = self.loss(batch, context.progress().global_step);
        context.log("loss", &loss);
        Ok(loss)
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        Ok(Optimization::new(AdamW::new(1e-4)))
    }
}
