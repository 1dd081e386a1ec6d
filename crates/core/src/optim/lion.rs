use burn::tensor::Tensor;
use serde_json::{Value, json};

use super::rule::check_beta;
use crate::{Result, UpdateContext, UpdateRule};

/// Lion, which moves each weight by the learning rate, against the sign of its gradient's running
/// mean. It keeps half as much state as Adam, and usually wants a lower rate and more weight decay.
#[derive(Clone, Copy, Debug)]
pub struct Lion {
    lr: f64,
    betas: (f64, f64),
    weight_decay: f64,
}

impl Lion {
    /// The betas are 0.9 and 0.99, and there is no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, betas: (0.9, 0.99), weight_decay: 0.0 }
    }

    /// The running mean's share in the update's sign, and how much of the mean each update keeps.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    setters! {
        /// Each update shrinks the weights by this times the learning rate.
        weight_decay: f64;
    }
}

impl UpdateRule for Lion {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn momentum(&self) -> Option<f64> {
        Some(self.betas.0)
    }

    fn weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        let mean = context.state("exp_avg");
        let gap = gradient - mean.clone();
        let direction =
            (gap.clone() * context.scalar(|now| 1.0 - now.momentum) + mean.clone()).sign();
        context.set_state("exp_avg", gap * (1.0 - self.betas.1) + mean);
        weight * context.scalar(|now| 1.0 - now.lr * now.weight_decay)
            - direction * context.scalar(|now| now.lr)
    }

    fn check(&self) -> Result<()> {
        check_beta("Lion", self.betas.0)?;
        check_beta("Lion", self.betas.1)
    }

    fn settings(&self) -> Option<Value> {
        Some(json!({ "kind": "Lion", "betas": self.betas }))
    }
}
