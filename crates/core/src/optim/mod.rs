//! Optimizers and schedules.

mod one_cycle;
mod updater;

pub use one_cycle::{Anneal, OneCycle};
pub(crate) use updater::Updater;

use crate::{Result, ensure};

/// How a task's weights are updated.
///
/// ```
/// use nilas_core::{AdamW, OneCycle, Optimization};
///
/// let optimization = Optimization::new(AdamW::new(1e-4).weight_decay(0.0)).schedule(OneCycle::new(1e-4));
/// ```
pub struct Optimization {
    optimizer: AdamW,
    schedule: Option<Box<dyn Schedule>>,
}

impl Optimization {
    /// An optimizer at a constant rate.
    pub fn new(optimizer: AdamW) -> Self {
        Self { optimizer, schedule: None }
    }

    /// Takes the rates from a schedule, which ticks once for each update that is applied.
    pub fn schedule(self, schedule: impl Schedule + 'static) -> Self {
        Self { schedule: Some(Box::new(schedule)), ..self }
    }
}

/// AdamW with PyTorch's arithmetic and defaults, as one fused operation over all weights.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    /// With betas of 0.9 and 0.999, an `eps` of 1e-8 and a decay of 0.01.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.01 }
    }

    /// How much of the running means of the gradient and of its square each update keeps.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// Added to the denominator.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Each update shrinks the weights by this times the learning rate.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    fn check(&self) -> Result<()> {
        for (name, value) in [("learning rate", self.lr), ("weight decay", self.weight_decay)] {
            ensure!(
                (0.0..f64::INFINITY).contains(&value),
                "AdamW's {name} must be 0 or more, not {value}"
            );
        }
        ensure!(
            (self.eps as f32).is_normal() && self.eps > 0.0,
            "AdamW's eps must be above 0, not {}",
            self.eps
        );
        for beta in [self.betas.0, self.betas.1] {
            ensure!(
                (0.0..1.0).contains(&beta),
                "AdamW's betas must be at least 0 and below 1, not {beta}"
            );
        }
        Ok(())
    }
}

/// What a schedule sets for one update.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// The learning rate.
    pub lr: f64,
    /// The momentum, which for AdamW is its first beta. `None` leaves the optimizer's own.
    pub momentum: Option<f64>,
}

impl Rates {
    /// A learning rate alone.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: None }
    }
}

/// Rates as a function of the number of updates applied.
pub trait Schedule {
    /// Hears before step 0 how many updates the run will attempt, if that is known.
    fn prepare(&mut self, planned_steps: Option<u64>) -> Result<()> {
        let _ = planned_steps;
        Ok(())
    }

    /// The rates of the update that follows `applied` others.
    fn rates(&self, applied: u64) -> Rates;
}
