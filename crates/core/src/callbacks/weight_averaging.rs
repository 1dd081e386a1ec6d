use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::Layout;
use serde_json::{Value, json};

use crate::{Callback, Context, Effect, Error, Result, Stage, Stateful, Weights, ensure};

/// Keeps an average of the weights and buffers over the updates that were applied.
///
/// Validation sees the average, and the task holds it when the fit ends. Checkpoints keep it beside
/// the weights: see [`Checkpoint::load_averaged_weights`](crate::Checkpoint::load_averaged_weights).
///
/// ```
/// let callback = nilas_core::WeightAveraging::ema(0.999).start_step(100);
/// ```
#[derive(Clone, Debug)]
pub struct WeightAveraging {
    decay: Option<f64>,
    start_step: u64,
    every_n_steps: u64,
    count: u64,
    paths: Vec<String>,
    layout: Layout,
    device: Device,
    average: Option<Tensor<1>>,
    /// The weights that training goes on from, while validation has the average.
    set_aside: Option<Vec<AnyTensor>>,
}

impl WeightAveraging {
    /// An exponential moving average: each update keeps `decay` of it.
    pub fn ema(decay: f64) -> Self {
        Self { decay: Some(decay), ..Self::equal() }
    }

    /// The plain mean, as in stochastic weight averaging.
    pub fn equal() -> Self {
        Self {
            decay: None,
            start_step: 0,
            every_n_steps: 1,
            count: 0,
            paths: Vec::new(),
            layout: Layout::new([]),
            device: Device::flex(),
            average: None,
            set_aside: None,
        }
    }

    setters! {
        /// The average starts once this many updates have been applied.
        start_step: u64;
        /// It takes in one of every this many updates.
        every_n_steps: u64;
    }

    /// Puts the average into `task`, and returns what was there.
    fn lend(&self, task: &mut impl Module) -> Result<Option<Vec<AnyTensor>>> {
        let Some(average) = &self.average else { return Ok(None) };
        let weights = Weights::of(task);
        let own = weights.iter().map(|(_, tensor)| tensor.clone()).collect();
        weights.replace(task, self.layout.split(average.clone())?)?;
        Ok(Some(own))
    }

    fn take_back(&mut self, task: &mut impl Module) -> Result<()> {
        match self.set_aside.take() {
            Some(own) => Weights::of(task).replace(task, own),
            None => Ok(()),
        }
    }
}

impl<T: Module> Callback<T> for WeightAveraging {
    fn effect(&self) -> Effect {
        Effect::Training(json!({
            "kind": "WeightAveraging",
            "decay": self.decay,
            "start_step": self.start_step,
            "every_n_steps": self.every_n_steps,
        }))
    }

    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("WeightAveraging", self))
    }

    fn on_fit_start(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
        self.device = context.device().clone().without_autodiff();
        let decay = self.decay.unwrap_or(0.0);
        ensure!(
            (0.0..1.0).contains(&decay),
            "an average's decay must be at least 0 and below 1, not {decay}"
        );
        ensure!(self.every_n_steps > 0, "an average's every_n_steps must be at least 1");
        self.count = 0;
        self.average = None;
        let weights = Weights::of(task);
        self.paths = weights.iter().map(|(path, _)| path.to_owned()).collect();
        self.layout = Layout::new(weights.iter().map(|(_, weight)| weight.shape()));
        if weights.iter().any(|(_, weight)| weight.dtype() == DType::F64) {
            self.layout = self.layout.clone().in_f64();
        }
        Ok(())
    }

    fn on_update_applied(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
        let since = context.progress().applied_updates.checked_sub(self.start_step);
        if since.is_some_and(|since| since.is_multiple_of(self.every_n_steps)) {
            let even = self.count as f64 / (self.count as f64 + 1.0);
            let kept = self.decay.filter(|_| self.average.is_some()).unwrap_or(even);
            let old = self.average.take().map(|old| old * kept);
            let new = Weights::of(task).iter().map(|(_, tensor)| Some(tensor.clone())).collect();
            self.average = Some(self.layout.accumulate(old, new, 1.0 - kept, &self.device)?);
            self.count = self.count.saturating_add(1);
        }
        Ok(())
    }

    fn on_validation_start(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
        if context.stage() == Stage::Fit {
            self.set_aside = self.lend(task)?;
        }
        Ok(())
    }

    fn on_validation_end(&mut self, _: &mut Context, task: &mut T) -> Result<()> {
        self.take_back(task)
    }

    fn on_exception(&mut self, _: &mut Context, task: &mut T) -> Result<()> {
        self.take_back(task)
    }

    fn on_fit_end(&mut self, _: &mut Context, task: &mut T) -> Result<()> {
        self.lend(task).map(drop)
    }
}

impl Stateful for WeightAveraging {
    fn state(&self) -> Result<Value> {
        Ok(self.count.into())
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        self.count = serde_json::from_value(state)?;
        Ok(())
    }

    fn holds_weights(&self) -> bool {
        true
    }

    fn tensors(&self) -> Result<Vec<(String, AnyTensor)>> {
        let Some(average) = &self.average else { return Ok(Vec::new()) };
        let parts = self.layout.split(average.clone())?;
        Ok(self.paths.iter().cloned().zip(parts).collect())
    }

    fn restore_tensors(&mut self, mut tensors: HashMap<String, TensorData>) -> Result<()> {
        self.average = None;
        if tensors.is_empty() || self.count == 0 {
            return Ok(());
        }
        let part = |path: &String| {
            let data = tensors.remove(path);
            let data = data.ok_or_else(|| Error::invalid(format!("the average lacks {path}")))?;
            Ok(Some(AnyTensor::from_data(data.convert_dtype(self.layout.dtype()), &self.device)?))
        };
        let parts = self.paths.iter().map(part).collect::<Result<_>>()?;
        self.average = Some(self.layout.accumulate(None, parts, 1.0, &self.device)?);
        Ok(())
    }
}
