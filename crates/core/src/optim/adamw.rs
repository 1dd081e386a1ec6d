use burn::optim::{RecordState, StateSink, StateSource};
use burn::tensor::{Device, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::AdamWRates;

use crate::{Result, ensure};

/// The names under which either form of AdamW keeps a parameter's state.
pub(crate) const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];
pub(crate) const STEP: &str = "step";

/// AdamW with PyTorch's arithmetic and defaults, as one fused operation over all weights.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub(crate) lr: f64,
    pub(crate) betas: (f64, f64),
    pub(crate) eps: f64,
    pub(crate) weight_decay: f64,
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

    pub(crate) fn coefficients(&self, lr: f64, step: u64) -> AdamWRates {
        AdamWRates::new(lr, self.betas, self.eps, self.weight_decay, step)
    }

    pub(crate) fn check(&self) -> Result<()> {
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

/// AdamW tensor by tensor, for weights that aren't `f32` or that share a step with another rule.
#[derive(Clone)]
pub(crate) struct Unfused(pub AdamW);

#[derive(Clone)]
pub(crate) struct State<const D: usize> {
    step: u64,
    moments: [Tensor<D>; 2],
}

impl burn::optim::Optimizer for Unfused {
    type State<const D: usize> = State<D>;

    fn step<const D: usize>(
        &self,
        lr: f64,
        weight: Tensor<D>,
        gradient: Tensor<D>,
        state: Option<State<D>>,
    ) -> (Tensor<D>, Option<State<D>>) {
        let AdamW { betas, eps, weight_decay, .. } = self.0;
        let State { step, moments: [first, second] } = state.unwrap_or_else(|| State {
            step: 0,
            moments: [gradient.zeros_like(), gradient.zeros_like()],
        });
        let correction = |beta: f64| 1.0 - beta.powf(step as f64 + 1.0);
        let first = first * betas.0 + gradient.clone() * (1.0 - betas.0);
        let second = second * betas.1 + gradient.square() * (1.0 - betas.1);
        let spread = second.clone().sqrt() / correction(betas.1).sqrt() + eps;
        let change = first.clone() * (lr / correction(betas.0)) / spread;
        let state = State { step: step + 1, moments: [first, second] };
        (weight * (1.0 - lr * weight_decay) - change, Some(state))
    }

    fn to_device<const D: usize>(state: State<D>, device: &Device) -> State<D> {
        State { moments: state.moments.map(|moment| moment.to_device(device)), ..state }
    }
}

impl<const D: usize> RecordState for State<D> {
    fn state_flatten(&self, path: &str, sink: &mut StateSink) {
        sink.push_scalar(path, STEP, self.step.into());
        for (name, moment) in MOMENTS.into_iter().zip(&self.moments) {
            sink.push_tensor(path, name, moment.to_data());
        }
    }

    fn state_unflatten(path: &str, source: &mut StateSource, device: &Device) -> Option<Self> {
        let step = source.take_scalar(path, STEP)?.try_into().ok()?;
        let [first, second] = MOMENTS.map(|name| {
            AnyTensor::from_data(source.take_tensor(path, name)?, device).ok()?.into_tensor().ok()
        });
        Some(Self { step, moments: [first?, second?] })
    }
}
