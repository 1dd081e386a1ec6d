//! Adam, and AdamW, which differs only in its weight decay.

use burn::tensor::Tensor;
use serde_json::{Value, json};

use super::rule::{check_beta, check_eps};
use crate::{Result, UpdateContext, UpdateRule};

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident { weight_decay: $weight_decay:literal, is_decoupled: $is_decoupled:literal }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name {
            lr: f64,
            betas: (f64, f64),
            eps: f64,
            weight_decay: f64,
            amsgrad: bool,
        }

        impl $name {
            /// The betas are 0.9 and 0.999, and `eps` is 1e-8.
            pub fn new(lr: f64) -> Self {
                Self { lr, betas: (0.9, 0.999), eps: 1e-8, weight_decay: $weight_decay, amsgrad: false }
            }

            /// How much of the running means of the gradient and of its square each update keeps.
            pub fn betas(self, beta1: f64, beta2: f64) -> Self {
                Self { betas: (beta1, beta2), ..self }
            }

            setters! {
                /// The number that is added to the denominator.
                eps: f64;
                /// The strength of the weight decay.
                weight_decay: f64;
                /// Whether the denominator uses the largest mean square so far. That takes a third state.
                amsgrad: bool;
            }
        }

        impl UpdateRule for $name {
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

            fn update(&self, mut weight: Tensor<3>, mut gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
                if $is_decoupled {
                    weight = weight * context.scalar(|now| 1.0 - now.lr * now.weight_decay);
                } else if self.weight_decay > 0.0 {
                    gradient = gradient + weight.clone() * context.scalar(|now| now.weight_decay);
                }
                weight - adam_step(gradient, self.betas.1, self.eps, self.amsgrad, context)
            }

            fn check(&self) -> Result<()> {
                check_eps(stringify!($name), self.eps)?;
                check_beta(stringify!($name), self.betas.0)?;
                check_beta(stringify!($name), self.betas.1)
            }

            fn settings(&self) -> Option<Value> {
                let mut settings = json!({ "kind": stringify!($name), "betas": self.betas, "eps": self.eps });
                if self.amsgrad {
                    settings["amsgrad"] = true.into();
                }
                Some(settings)
            }
        }
    };
}

adam! {
    /// PyTorch's `Adam`. Its weight decay is added to the gradient, and is 0 by default.
    Adam { weight_decay: 0.0, is_decoupled: false }
}

adam! {
    /// PyTorch's `AdamW`. Each update shrinks the weights by the learning rate times the weight decay,
    /// which is 0.01 by default.
    AdamW { weight_decay: 0.01, is_decoupled: true }
}

/// Updates the running means, and returns what is to be subtracted from the weight.
fn adam_step(
    gradient: Tensor<3>,
    beta2: f64,
    eps: f64,
    amsgrad: bool,
    context: &UpdateContext,
) -> Tensor<3> {
    let mean = context.state("exp_avg");
    let mean = (gradient.clone() - mean.clone()) * context.scalar(|now| 1.0 - now.momentum) + mean;
    context.set_state("exp_avg", mean.clone());
    let square = context.state("exp_avg_sq");
    let mut square = (gradient.square() - square.clone()) * (1.0 - beta2) + square;
    context.set_state("exp_avg_sq", square.clone());
    if amsgrad {
        square = square.max_pair(context.state("max_exp_avg_sq"));
        context.set_state("max_exp_avg_sq", square.clone());
    }

    let step_size = context.scalar(|now| now.lr / (1.0 - now.momentum.powf(now.step as f64)));
    let correction = context.scalar(move |now| (1.0 - beta2.powf(now.step as f64)).sqrt().recip());
    mean * step_size / (square.sqrt() * correction + eps)
}
