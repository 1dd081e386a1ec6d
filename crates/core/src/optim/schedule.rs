//! Learning rates over the course of a run.

use std::f64::consts::PI;

use burn::optim::lr_scheduler::LrSchedulerRecord;
use burn::optim::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::tensor::Bytes;
use serde_json::{Value, json};

use crate::{Error, Metrics, Result, Stateful, ensure};

/// What a schedule sets for one update.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// The learning rate.
    pub lr: f64,
    /// The momentum, or the first beta. `None` leaves it alone, and Burn's optimizers keep their own.
    pub momentum: Option<f64>,
}

impl Rates {
    /// A learning rate alone.
    pub fn new(lr: f64) -> Self {
        Self { lr, momentum: None }
    }
}

/// What a schedule counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interval {
    /// Updates that were applied.
    #[default]
    Step,
    /// Epochs.
    Epoch,
}

/// Rates as a function of ticks. A closure from the tick to a factor on the optimizer's rate is
/// one, like PyTorch's `LambdaLR`.
pub trait Schedule {
    /// Hears before step 0 how many ticks the run will have, if that is known.
    fn prepare(&mut self, planned_ticks: Option<u64>) -> Result<()> {
        let _ = planned_ticks;
        Ok(())
    }

    /// The rates after `ticks` ticks, for an optimizer whose own rate is `lr`. `ticks` never falls.
    fn rates(&mut self, ticks: u64, lr: f64) -> Rates;

    /// The rates of each parameter group after `ticks` ticks. `lrs` has the groups' own rates,
    /// starting with the main optimizer's.
    ///
    /// By default it calls [`rates`](Self::rates) once, and the groups keep their ratios, so a group
    /// whose rate is 0 stays still. Override it if the schedule isn't proportional to the group's
    /// rate, for example because it has a floor.
    fn group_rates(&mut self, ticks: u64, lrs: &[f64]) -> Vec<Rates> {
        in_proportion(self.rates(ticks, reference_rate(lrs)), lrs)
    }

    /// The metric that it follows, if any.
    fn monitor(&self) -> Option<&str> {
        None
    }

    /// Its kind and settings as a JSON object, which tell its runs from others. With `None`, a
    /// second one from `configure_optimizers` is asked for its rates before the run starts.
    fn settings(&self) -> Option<Value> {
        None
    }

    /// Sees each new value of the monitored metric once: after the validation or the epoch that
    /// logged it. Without a monitor, it sees each epoch's metrics.
    fn observe(&mut self, metrics: &Metrics) {
        let _ = metrics;
    }

    /// What checkpoints keep of it, beyond the ticks.
    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        None
    }
}

/// The rate that the groups' rates are measured against: the main one, or the highest if that is 0.
pub(crate) fn reference_rate(lrs: &[f64]) -> f64 {
    match lrs.first() {
        Some(&main) if main > 0.0 => main,
        _ => lrs.iter().copied().fold(0.0, f64::max),
    }
}

/// Scales the `rates` of the [reference](reference_rate) group to each group. If all of `lrs` are 0,
/// they are placeholders for a schedule that brings its own rate, and every group gets that.
pub(crate) fn in_proportion(rates: Rates, lrs: &[f64]) -> Vec<Rates> {
    let reference = reference_rate(lrs);
    let ratio = |lr: f64| if reference > 0.0 { lr / reference } else { 1.0 };
    lrs.iter().map(|&lr| Rates { lr: rates.lr * ratio(lr), ..rates }).collect()
}

impl<F: FnMut(u64) -> f64> Schedule for F {
    fn rates(&mut self, ticks: u64, lr: f64) -> Rates {
        Rates::new(lr * self(ticks))
    }
}

/// PyTorch's `CosineAnnealingLR`: half a cosine from the optimizer's rate down. The trainer
/// supplies the length.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cosine {
    eta_min: f64,
    t_max: Option<u64>,
    length: u64,
}

impl Cosine {
    /// Falls to 0 over the whole run.
    pub fn new() -> Self {
        Self::default()
    }

    /// The rate at the end. As in PyTorch, every group ends at this rate, even one that starts below it.
    pub fn eta_min(self, eta_min: f64) -> Self {
        Self { eta_min, ..self }
    }

    /// Reaches the end after this many ticks, and stays there.
    pub fn t_max(self, ticks: u64) -> Self {
        Self { t_max: Some(ticks), ..self }
    }
}

impl Schedule for Cosine {
    fn prepare(&mut self, planned_ticks: Option<u64>) -> Result<()> {
        ensure!(self.eta_min >= 0.0, "Cosine's eta_min must be 0 or more, not {}", self.eta_min);
        self.length = self.t_max.or(planned_ticks).ok_or_else(|| {
            Error::invalid(
                "Cosine needs the run's length, which isn't known: set max_steps, or its t_max",
            )
        })?;
        Ok(())
    }

    fn settings(&self) -> Option<Value> {
        Some(json!({ "kind": "Cosine", "eta_min": self.eta_min, "t_max": self.t_max }))
    }

    fn rates(&mut self, ticks: u64, lr: f64) -> Rates {
        let done = (ticks as f64 / self.length.max(1) as f64).min(1.0);
        Rates::new(self.eta_min + (lr - self.eta_min) * (1.0 + (PI * done).cos()) / 2.0)
    }

    fn group_rates(&mut self, ticks: u64, lrs: &[f64]) -> Vec<Rates> {
        lrs.iter().map(|&lr| self.rates(ticks, lr)).collect()
    }
}

struct Constant;

impl Schedule for Constant {
    fn settings(&self) -> Option<Value> {
        Some(json!({ "kind": "constant" }))
    }

    fn rates(&mut self, _: u64, lr: f64) -> Rates {
        Rates::new(lr)
    }
}

/// A straight rise to the rate with which another schedule, or a constant one, then starts.
pub struct Warmup {
    ticks: u64,
    then: Box<dyn Schedule>,
}

impl Warmup {
    /// The first tick has `1 / ticks` of the rate.
    pub fn new(ticks: u64) -> Self {
        Self { ticks, then: Box::new(Constant) }
    }

    /// What follows, over the rest of the run.
    pub fn then(self, schedule: impl Schedule + 'static) -> Self {
        Self { then: Box::new(schedule), ..self }
    }

    fn ramp(&self, ticks: u64, rates: Rates) -> Rates {
        Rates { lr: rates.lr * ((ticks as f64 + 1.0) / self.ticks as f64).min(1.0), ..rates }
    }
}

impl Schedule for Warmup {
    fn prepare(&mut self, planned_ticks: Option<u64>) -> Result<()> {
        self.then.prepare(planned_ticks.map(|ticks| ticks.saturating_sub(self.ticks)))
    }

    fn rates(&mut self, ticks: u64, lr: f64) -> Rates {
        let rates = self.then.rates(ticks.saturating_sub(self.ticks), lr);
        self.ramp(ticks, rates)
    }

    fn group_rates(&mut self, ticks: u64, lrs: &[f64]) -> Vec<Rates> {
        let all = self.then.group_rates(ticks.saturating_sub(self.ticks), lrs);
        all.into_iter().map(|rates| self.ramp(ticks, rates)).collect()
    }

    fn settings(&self) -> Option<Value> {
        Some(json!({ "kind": "Warmup", "ticks": self.ticks, "then": self.then.settings()? }))
    }

    fn monitor(&self) -> Option<&str> {
        self.then.monitor()
    }

    fn observe(&mut self, metrics: &Metrics) {
        self.then.observe(metrics);
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        self.then.stateful()
    }
}

/// Any of Burn's schedulers. Its base rate replaces the optimizer's, and groups keep their ratios.
///
/// ```
/// use burn::optim::lr_scheduler::step::StepLrSchedulerConfig;
/// use nilas_core::{BurnSchedule, Schedule};
///
/// let mut schedule = BurnSchedule::new(StepLrSchedulerConfig::new(1.0, 10).init().unwrap());
/// assert_eq!(schedule.rates(10, 1.0).lr, 0.1);
/// ```
pub struct BurnSchedule {
    scheduler: ModuleLrScheduler,
    /// The rates that it has given, and the last of them.
    given: (u64, f64),
}

impl BurnSchedule {
    /// Takes what a scheduler's `init` gave, or your own `LrScheduler`.
    pub fn new(scheduler: impl Into<ModuleLrScheduler>) -> Self {
        Self { scheduler: scheduler.into(), given: (0, 0.0) }
    }
}

impl Schedule for BurnSchedule {
    fn rates(&mut self, ticks: u64, _: f64) -> Rates {
        while self.given.0 <= ticks {
            self.given = (self.given.0 + 1, self.scheduler.step().base());
        }
        Rates::new(self.given.1)
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(self)
    }
}

impl Stateful for BurnSchedule {
    fn state(&self) -> Result<Value> {
        let record = self.scheduler.to_record().into_bytes().map_err(Error::failed)?;
        Ok(serde_json::to_value((self.given, &record[..]))?)
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        let (given, record): (_, Vec<u8>) = serde_json::from_value(state)?;
        let record = LrSchedulerRecord::from_bytes(Bytes::from_bytes_vec(record));
        self.scheduler = self.scheduler.clone().load_record(record.map_err(Error::invalid)?);
        self.given = given;
        Ok(())
    }
}
