use burn::tensor::{DType, Tensor};
use nilas_kernels::device::runs_ahead;
use serde_json::{Value, json};

use super::rule::check_eps;
use crate::{Result, UpdateContext, UpdateRule, ensure};

/// How [`Muon`] scales the learning rate for a layer's numbers of inputs and outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AdjustLrFn {
    /// The factor is `sqrt(max(1, outputs / inputs))`.
    #[default]
    Original,
    /// The factor is `0.2 * sqrt(max(outputs, inputs))`, so that AdamW's rate and decay can be reused.
    MatchRmsAdamW,
    /// The factor is `sqrt(outputs / inputs)`.
    SpectralUnclamped,
}

/// PyTorch's `Muon`, which orthogonalizes each matrix's momentum by Newton-Schulz iterations.
///
/// It is meant for a model's hidden layers. Give embeddings, the output layer, biases and norms to
/// another optimizer, with [`Optimization::group`](crate::Optimization::group).
///
/// A matrix is taken to be `[inputs, outputs]`, as Burn's `Linear` has it. A parameter with more axes
/// is taken to be a convolution's filter, whose first axis is its outputs and whose others are its
/// inputs. One with fewer is an error.
#[derive(Clone, Copy, Debug)]
pub struct Muon {
    lr: f64,
    weight_decay: f64,
    momentum: f64,
    nesterov: bool,
    ns_coefficients: (f64, f64, f64),
    eps: f64,
    ns_steps: usize,
    adjust_lr_fn: AdjustLrFn,
}

impl Muon {
    /// The other settings have PyTorch's defaults.
    pub fn new(lr: f64) -> Self {
        Self {
            lr,
            weight_decay: 0.1,
            momentum: 0.95,
            nesterov: true,
            ns_coefficients: (3.4445, -4.7750, 2.0315),
            eps: 1e-7,
            ns_steps: 5,
            adjust_lr_fn: AdjustLrFn::Original,
        }
    }

    /// Each iteration turns a singular value `x` into `a x + b x³ + c x⁵`.
    pub fn ns_coefficients(self, a: f64, b: f64, c: f64) -> Self {
        Self { ns_coefficients: (a, b, c), ..self }
    }

    setters! {
        /// Each update shrinks the weights by this times the learning rate. It is 0.1 by default.
        weight_decay: f64;
        /// How much of the momentum buffer each update keeps. It is 0.95 by default.
        momentum: f64;
        /// Whether to use Nesterov's momentum, as it does by default.
        nesterov: bool;
        /// The least norm that a matrix is divided by. It is 1e-7 by default.
        eps: f64;
        /// The number of iterations, which is 5 by default.
        ns_steps: usize;
        /// How the learning rate depends on a matrix's shape.
        adjust_lr_fn: AdjustLrFn;
    }

    /// Moves each matrix's singular values towards 1.
    fn orthogonalize(&self, matrices: Tensor<3>) -> Tensor<3> {
        let (device, dtype) = (matrices.device(), matrices.dtype());
        let norms = matrices.clone().square().sum_dims(&[1, 2]).sqrt();
        let mut x = matrices / norms.clamp_min(self.eps);
        // A CPU multiplies `f32` faster than `bf16`.
        if dtype == DType::F32 && runs_ahead(&device) && device.supports_dtype(DType::BF16) {
            x = x.cast(DType::BF16);
        }
        let (a, b, c) = self.ns_coefficients;
        let [_, rows, columns] = x.dims();
        // The Gram matrix is formed along the shorter side.
        let multiply = |left: Tensor<3>, right: Tensor<3>| {
            if rows <= columns { left.matmul(right) } else { right.matmul(left) }
        };
        for _ in 0..self.ns_steps {
            let gram = multiply(x.clone(), x.clone().transpose());
            let polynomial = gram.clone().matmul(gram.clone()) * c + gram * b;
            x = multiply(polynomial, x.clone()) + x * a;
        }
        x.cast(dtype)
    }

    fn lr_factor(&self, shape: &[usize]) -> f64 {
        let outputs = (if shape.len() == 2 { shape[1] } else { shape[0] }) as f64;
        let inputs = shape.iter().product::<usize>() as f64 / outputs;
        match self.adjust_lr_fn {
            AdjustLrFn::Original => (outputs / inputs).max(1.0).sqrt(),
            AdjustLrFn::MatchRmsAdamW => 0.2 * outputs.max(inputs).sqrt(),
            AdjustLrFn::SpectralUnclamped => (outputs / inputs).sqrt(),
        }
    }
}

impl UpdateRule for Muon {
    fn lr(&self) -> f64 {
        self.lr
    }

    fn momentum(&self) -> Option<f64> {
        Some(self.momentum)
    }

    fn weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn update(&self, weight: Tensor<3>, gradient: Tensor<3>, context: &UpdateContext) -> Tensor<3> {
        let gain = context.scalar(|now| 1.0 - now.momentum);
        let step_to_gradient =
            |from: Tensor<3>| (gradient.clone() - from.clone()) * gain.clone() + from;
        let buffer = step_to_gradient(context.state("momentum_buffer"));
        context.set_state("momentum_buffer", buffer.clone());
        let direction = if self.nesterov { step_to_gradient(buffer) } else { buffer };

        let factor = self.lr_factor(context.shape());
        weight * context.scalar(|now| 1.0 - now.lr * now.weight_decay)
            - self.orthogonalize(direction) * context.scalar(move |now| now.lr * factor)
    }

    fn check(&self) -> Result<()> {
        let (a, b, c) = self.ns_coefficients;
        ensure!(
            (a + b + c).is_finite(),
            "Muon's ns_coefficients must be finite, not {a}, {b}, {c}"
        );
        ensure!(self.ns_steps < 100, "Muon's ns_steps must be below 100, not {}", self.ns_steps);
        check_eps("Muon", self.eps)
    }

    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        ensure!(
            shape.len() >= 2,
            "Muon updates only matrices and convolution filters, and this has the shape {shape:?}; \
             give it another optimizer with group_by(|_, shape| shape.len() < 2, AdamW::new(..))"
        );
        Ok(())
    }

    fn settings(&self) -> Option<Value> {
        Some(json!({
            "kind": "Muon",
            "momentum": self.momentum,
            "nesterov": self.nesterov,
            "ns_coefficients": self.ns_coefficients,
            "eps": self.eps,
            "ns_steps": self.ns_steps,
            "adjust_lr_fn": self.adjust_lr_fn,
        }))
    }
}
