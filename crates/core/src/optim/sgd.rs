use burn::tensor::Tensor;
use serde_json::{Value, json};

use crate::{Result, UpdateContext, UpdateRule, ensure};

/// PyTorch's `SGD`: gradient descent, with optional momentum and weight decay.
#[derive(Clone, Copy, Debug)]
pub struct Sgd {
    lr: f64,
    momentum: f64,
    dampening: f64,
    weight_decay: f64,
    nesterov: bool,
}

impl Sgd {
    /// It starts with no momentum and no weight decay.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: 0.0, dampening: 0.0, weight_decay: 0.0, nesterov: false }
    }

    setters! {
        /// How much of the momentum buffer each update keeps.
        momentum: f64;
        /// The share of each gradient after the first that is left out of the momentum buffer.
        dampening: f64;
        /// The weight times this is added to the gradient.
        weight_decay: f64;
        /// Whether to use Nesterov's momentum, which needs a momentum and no dampening.
        nesterov: bool;
    }
}

impl UpdateRule for Sgd {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn momentum(&self) -> Option<f64> {
        Some(self.momentum).filter(|&momentum| momentum != 0.0)
    }

    fn weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn update(
        &self,
        weight: Tensor<3>,
        mut gradient: Tensor<3>,
        context: &UpdateContext,
    ) -> Tensor<3> {
        if self.weight_decay > 0.0 {
            gradient = gradient + weight.clone() * context.scalar(|now| now.weight_decay);
        }
        if context.has_momentum() {
            let dampening = self.dampening;
            let gain = context.scalar(move |now| {
                if now.step == 1 || now.momentum == 0.0 { 1.0 } else { 1.0 - dampening }
            });
            let momentum = context.scalar(|now| now.momentum);
            let buffer =
                context.state("momentum_buffer") * momentum.clone() + gradient.clone() * gain;
            context.set_state("momentum_buffer", buffer.clone());
            gradient = if self.nesterov { gradient + buffer * momentum } else { buffer };
        }
        weight - gradient * context.scalar(|now| now.lr)
    }

    fn check(&self) -> Result<()> {
        let dampening = self.dampening;
        ensure!(
            (0.0..=1.0).contains(&dampening),
            "Sgd's dampening must be 0 to 1, not {dampening}"
        );
        ensure!(
            !self.nesterov || (self.momentum > 0.0 && dampening == 0.0),
            "Sgd's nesterov needs a momentum and no dampening"
        );
        Ok(())
    }

    fn settings(&self) -> Option<Value> {
        let Self { momentum, dampening, nesterov, .. } = self;
        Some(json!({
            "kind": "Sgd", "momentum": momentum, "dampening": dampening, "nesterov": nesterov,
        }))
    }
}
