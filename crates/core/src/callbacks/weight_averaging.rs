use std::collections::{HashMap, HashSet};

use burn::module::Module;
use burn::tensor::{DType, Device, Shape, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::Layout;
use serde_json::{Value, json};

use crate::{Callback, Context, Effect, Error, Result, Stage, Stateful, Weights, ensure};

/// Keeps an average of the weights and buffers over the updates that were applied.
///
/// Validation sees the average, and the task holds it when the fit ends. Checkpoints keep it beside
/// the weights, and whatever loads one as a model gets the average.
///
/// ```
/// let callback = nilas_core::WeightAveraging::ema(0.999).start_step(100);
/// ```
#[derive(Clone, Debug)]
pub struct WeightAveraging {
    decay: Option<f64>,
    start_step: u64,
    every_n_steps: u64,
    skip_frozen: bool,
    warmup: bool,
    count: u64,
    /// The path and shape of each of the task's weights.
    known: Vec<(String, Shape)>,
    /// The weights that are averaged, in the task's order.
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
            skip_frozen: false,
            warmup: false,
            count: 0,
            known: Vec::new(),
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
        /// Whether only parameters that train are averaged, which saves a copy of a frozen
        /// backbone. One that thaws is averaged from then on. Buffers keep their latest values.
        skip_frozen: bool;
        /// Whether a moving average's decay starts low, so that it forgets the first weights
        /// sooner: after `n` updates it is at most `(1 + n) / (10 + n)`.
        warmup: bool;
    }

    /// The share of the average that the next update keeps.
    fn kept(&self) -> f64 {
        let count = self.count as f64;
        match self.decay.filter(|_| self.average.is_some()) {
            Some(decay) if self.warmup => decay.min((1.0 + count) / (10.0 + count)),
            Some(decay) => decay,
            None => count / (count + 1.0),
        }
    }

    /// The weights of `task` that are averaged.
    fn weights(&self, task: &impl Module) -> Weights {
        if !self.skip_frozen {
            return Weights::of(task);
        }
        let paths: HashSet<&str> = self.paths.iter().map(String::as_str).collect();
        Weights::of(task).filter_floats(|path, _| paths.contains(path))
    }

    /// Lays the average out for the weights that are `chosen`.
    fn choose(&mut self, chosen: impl Fn(&str) -> bool, dtype: DType) {
        let known = || self.known.iter().filter(|(path, _)| chosen(path));
        self.paths = known().map(|(path, _)| path.clone()).collect();
        let layout = Layout::new(known().map(|(_, shape)| shape.clone()));
        self.layout = if dtype == DType::F64 { layout.in_f64() } else { layout };
    }

    /// Takes in the parameters that have thawed. Each has had one value so far: its average.
    fn add_thawed(&mut self, task: &impl Module) -> Result<()> {
        if !self.skip_frozen {
            return Ok(());
        }
        let mut chosen: HashSet<String> = self.paths.iter().cloned().collect();
        chosen.extend(Weights::of(task).trainable().iter().map(|(path, _)| path.to_owned()));
        if chosen.len() == self.paths.len() {
            return Ok(());
        }
        let mut averages: HashMap<_, _> = Stateful::tensors(self)?.into_iter().collect();
        self.choose(|path| chosen.contains(path), self.layout.dtype());
        if self.average.is_some() {
            let weights = self.weights(task);
            let parts = weights.iter().map(|(path, weight)| {
                Some(averages.remove(path).unwrap_or_else(|| weight.clone()))
            });
            self.average =
                Some(self.layout.accumulate(None, parts.collect(), 1.0, &self.device)?);
        }
        Ok(())
    }

    /// Puts the average into `task`, and returns what was there.
    fn lend(&self, task: &mut impl Module) -> Result<Option<Vec<AnyTensor>>> {
        let Some(average) = &self.average else { return Ok(None) };
        let weights = self.weights(task);
        let own = weights.iter().map(|(_, tensor)| tensor.clone()).collect();
        weights.replace(task, self.layout.split(average.clone())?)?;
        Ok(Some(own))
    }

    fn take_back(&mut self, task: &mut impl Module) -> Result<()> {
        match self.set_aside.take() {
            Some(own) => self.weights(task).replace(task, own),
            None => Ok(()),
        }
    }
}

impl<T: Module> Callback<T> for WeightAveraging {
    fn effect(&self) -> Effect {
        let mut settings = json!({
            "kind": "WeightAveraging",
            "decay": self.decay,
            "start_step": self.start_step,
            "every_n_steps": self.every_n_steps,
        });
        // Left out when off, so that runs which were stored without them are still found.
        for (name, is_on) in [("skip_frozen", self.skip_frozen), ("warmup", self.warmup)] {
            if is_on {
                settings[name] = true.into();
            }
        }
        Effect::Training(settings)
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
        ensure!(
            self.decay.is_some() || !self.warmup,
            "only a moving average has a decay to warm up: use WeightAveraging::ema"
        );
        ensure!(self.every_n_steps > 0, "an average's every_n_steps must be at least 1");
        self.count = 0;
        self.average = None;
        let weights = Weights::of(task);
        self.known =
            weights.iter().map(|(path, weight)| (path.to_owned(), weight.shape())).collect();
        let has_f64 = weights.iter().any(|(_, weight)| weight.dtype() == DType::F64);
        let takes_all = !self.skip_frozen;
        self.choose(|_| takes_all, if has_f64 { DType::F64 } else { DType::F32 });
        Ok(())
    }

    fn on_before_optimizer_step(&mut self, _: &mut Context, task: &mut T) -> Result<()> {
        self.add_thawed(task)
    }

    fn on_update_applied(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
        let since = context.progress().applied_updates.checked_sub(self.start_step);
        if since.is_some_and(|since| since.is_multiple_of(self.every_n_steps)) {
            self.add_thawed(task)?;
            let kept = self.kept();
            let old = self.average.take().map(|old| old * kept);
            let new = self.weights(task).iter().map(|(_, tensor)| Some(tensor.clone())).collect();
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
        if self.skip_frozen {
            self.choose(|path| tensors.contains_key(path), self.layout.dtype());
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
