use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::{Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use serde_json::Value;

use crate::{Callback, Context, Error, Result, Stage, Stateful, Weights, ensure};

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
    /// For the paths and shapes.
    shapes: Vec<(String, burn::tensor::Shape)>,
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
            shapes: Vec::new(),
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
        let (own, average) = (weights.tensors(), weights.layout().split(average.clone())?);
        weights.replace(task, average);
        Ok(Some(own))
    }

    fn take_back(&mut self, task: &mut impl Module) -> Result<()> {
        self.set_aside.take().into_iter().for_each(|own| Weights::of(task).replace(task, own));
        Ok(())
    }

    fn layout(&self, wide: bool) -> nilas_kernels::internal::Layout {
        let layout = nilas_kernels::internal::Layout::new(
            self.shapes.iter().map(|(_, shape)| shape.clone()),
        );
        if wide { layout.in_f64() } else { layout }
    }
}

impl<T: Module> Callback<T> for WeightAveraging {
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
        (self.count, self.average) = (0, None);
        self.shapes = Weights::of(task)
            .iter()
            .map(|(path, weight)| (path.to_owned(), weight.shape()))
            .collect();
        Ok(())
    }

    fn on_update_applied(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
        let since = context.progress().applied_updates.checked_sub(self.start_step);
        if since.is_some_and(|since| since.is_multiple_of(self.every_n_steps)) {
            let even = self.count as f64 / (self.count as f64 + 1.0);
            let kept = self.decay.filter(|_| self.average.is_some()).unwrap_or(even);
            let (weights, device) = (Weights::of(task), context.device());
            let (old, new) = (self.average.take().map(|old| old * kept), weights.tensors());
            let new = new.into_iter().map(Some).collect();

            self.average = Some(weights.layout().accumulate(old, new, 1.0 - kept, device)?);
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

    fn tensors(&self) -> Result<Vec<(String, AnyTensor)>> {
        let Some(average) = &self.average else { return Ok(Vec::new()) };
        let parts = self.layout(average.dtype().size() == 8).split(average.clone())?;
        Ok(self.shapes.iter().map(|(path, _)| path.clone()).zip(parts).collect())
    }

    fn restore_tensors(&mut self, mut tensors: HashMap<String, TensorData>) -> Result<()> {
        if tensors.is_empty() {
            return Ok(());
        }
        let (wide, device) =
            (tensors.values().any(|data| data.dtype().size() == 8), self.device.clone());
        let part = |(path, _): &(String, _)| {
            let data = tensors
                .remove(path)
                .ok_or_else(|| Error::invalid(format!("the average lacks {path}")))?;
            Ok(Some(AnyTensor::from_data(data, &device)?))
        };
        let parts = self.shapes.iter().map(part).collect::<Result<_>>()?;
        self.average = Some(self.layout(wide).accumulate(None, parts, 1.0, &device)?);
        Ok(())
    }
}
