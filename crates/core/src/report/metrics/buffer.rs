//! Carries logged values from the device to their reductions.
//!
//! A value is *open* when logged, *sent* once its copy to the host is queued, and *arrived* when
//! that is done. The loop waits one batch late, so it never waits for the newest work. Arrived
//! values are tallied once their step is sure to count.

use std::collections::{BTreeMap, HashSet};

use burn::tensor::Tensor;
use nilas_kernels::device::Readback;
use serde::{Deserialize, Serialize};

use super::limit::{BatchesLeft, SampleLimit};
use super::logged::{Entry, Logged, MetricValue, Metrics, Options, Reduction, Scope, Source};
use super::metric::{Score, Statistics};
use super::scorer::{Scorer, Scores};
use super::tally::{Tallies, Tally};
use crate::{Ranks, Result, ensure};

/// Each checkpoint and each row of a CSV file grows with the number of names.
const MAX_NAMES: usize = 10_000;

/// What a reduction spans.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Period {
    Step,
    TrainEpoch,
    Evaluation,
}

#[derive(Default)]
pub(crate) struct MetricBuffer {
    pub scope: Scope,
    /// The weight of the current batch.
    pub weight: usize,
    /// The number of the update that the current batch goes into.
    pub step: u64,
    /// Which evaluation source is being read, if there are several.
    pub source: Option<usize>,
    pub reduced: Metrics,
    /// The step at which each of them was reduced.
    pub reduced_at: BTreeMap<String, u64>,
    /// Those of them that this training epoch has given.
    fresh: Metrics,
    /// Those for the progress bar.
    pub shown: Metrics,
    names: HashSet<String>,
    open: Vec<Logged>,
    /// How many of `open` have been checked.
    checked: usize,
    /// Where the current batch's start in `open`.
    batch_start: usize,
    /// Each entry with the number of its values in the copy.
    sent: Vec<(Vec<(Logged, usize)>, Readback)>,
    arrived: Vec<(Logged, Vec<f64>)>,
    /// With the step that they are of.
    of_step: (u64, Tallies),
    of_train_epoch: Tallies,
    of_evaluation: Tallies,
    scorer: Scorer,
    /// The training epoch's scores at the checkpoint that was resumed.
    saved_scores: Scores,
    sample_limit: SampleLimit,
}

/// What a checkpoint keeps of one rank's metrics. Values are bits, since JSON has no NaN.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MetricState {
    of_train_epoch: Tallies,
    /// The reduced, the fresh and the shown.
    metrics: [BTreeMap<String, u64>; 3],
    #[serde(default)]
    reduced_at: BTreeMap<String, u64>,
    /// In the first rank's state: the scores of all ranks' statistics.
    #[serde(default, skip_serializing_if = "Scores::is_empty")]
    scores: Scores,
}

impl MetricBuffer {
    pub fn new(world_size: usize) -> Self {
        Self { sample_limit: SampleLimit::new(world_size), ..Self::default() }
    }

    /// Adds the scores to all ranks' `states`. A metric's code can't be saved, and a run that is
    /// resumed after an epoch's last batch doesn't log it again before the epoch ends.
    pub fn add_scores(&self, states: &mut [MetricState]) -> Result<()> {
        let mut all = Tallies::default();
        for state in &*states {
            all.merge(&state.of_train_epoch)?;
        }
        let mut scores = self.saved_scores.clone();
        for (name, outcome) in self.scorer.known(&all) {
            // An error mustn't cost the checkpoint. The epoch's end reports it.
            match outcome {
                Ok(score) => scores.insert(name, score),
                Err(_) => scores.remove(&name),
            };
        }
        if let Some(first) = states.first_mut() {
            first.scores = scores;
        }
        Ok(())
    }

    pub fn state(&mut self) -> Result<MetricState> {
        self.tally_all()?;
        let bits = |metrics: &Metrics| {
            metrics.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect()
        };
        Ok(MetricState {
            of_train_epoch: self.of_train_epoch.clone(),
            metrics: [&self.reduced, &self.fresh, &self.shown].map(bits),
            reduced_at: self.reduced_at.clone(),
            scores: Scores::new(),
        })
    }

    /// Takes this rank's part of what any number of ranks had, after `steps` steps.
    pub fn restore(&mut self, states: &[MetricState], steps: u64, ranks: &Ranks) -> Result<()> {
        *self = Self { scorer: std::mem::take(&mut self.scorer), ..Self::new(ranks.world_size()) };
        if let Some(first) = states.first() {
            let values = |bits: &BTreeMap<String, u64>| {
                bits.iter().map(|(name, bits)| (name.clone(), f64::from_bits(*bits))).collect()
            };
            [self.reduced, self.fresh, self.shown] = first.metrics.each_ref().map(values);
            self.reduced_at = first.reduced_at.clone();
            self.saved_scores = first.scores.clone();
            // Format 1 didn't keep the steps, so what this epoch has given is taken to be of the latest.
            for name in self.fresh.keys() {
                self.reduced_at.entry(name.clone()).or_insert(steps);
            }
        }
        for state in states.iter().skip(ranks.rank()).step_by(ranks.world_size()) {
            self.of_train_epoch.merge(&state.of_train_epoch)?;
        }
        Ok(())
    }

    pub fn begin_batch(&mut self, samples: usize) {
        self.weight = samples;
        self.batch_start = self.open.len();
    }

    /// Tells it how many batches are to come, as one begins.
    pub fn expect_batches(&mut self, left: BatchesLeft) {
        self.sample_limit.begin_batch(left);
    }

    /// Changes the weight of the current batch, also in what it has logged so far.
    pub fn set_weight(&mut self, weight: usize) {
        self.weight = weight;
        for entry in self.open.iter_mut().skip(self.batch_start).filter(|entry| entry.follows_batch)
        {
            entry.weight = weight;
        }
    }

    pub fn log(&mut self, name: &str, value: MetricValue) -> &mut Logged {
        let on_step = matches!(self.scope, Scope::TrainBatch | Scope::TrainStep);
        let in_batch = matches!(self.scope, Scope::TrainBatch | Scope::EvaluationBatch);
        self.open.push_mut(Logged {
            name: name.to_owned(),
            value: value.source,
            metric: value.metric,
            options: Options {
                on_step,
                on_epoch: !on_step,
                prog_bar: false,
                logger: true,
                reduction: Reduction::Mean,
            },
            weight: if in_batch { self.weight } else { 1 },
            follows_batch: in_batch,
            scope: self.scope,
            step: self.step,
            source: self.source,
        })
    }

    /// Checks what user code has just logged.
    pub fn check(&mut self) -> Result<()> {
        for Logged { name, value, metric, options, scope, .. } in &self.open[self.checked..] {
            ensure!(
                *scope != Scope::Closed,
                "{name:?} can't be logged here: no step or epoch is under way"
            );
            ensure!(
                !["", "step", "epoch"].contains(&name.as_str()),
                "a metric can't be named {name:?}"
            );
            ensure!(
                options.on_step || options.on_epoch,
                "{name:?} is logged neither on_step nor on_epoch"
            );
            ensure!(
                !options.on_step || matches!(scope, Scope::TrainBatch | Scope::TrainStep),
                "{name:?} can't be logged on_step outside a training step"
            );
            ensure!(
                metric.is_none() || options.reduction == Reduction::Mean,
                "{name:?} is computed from all its samples, and takes no reduce_fx"
            );
            if let (Source::Device(tensor), None) = (value, metric) {
                let [count] = tensor.dims();
                ensure!(
                    count == 1,
                    "the metric {name:?} holds {count} values; log their mean or sum"
                );
            }
            if let (Source::Device(tensor), Some(described)) = (value, metric)
                && described.metric.is_joined()
            {
                self.sample_limit.check_ahead(name, *scope, tensor.dims()[0])?;
            }
            if !self.names.contains(name) {
                ensure!(
                    self.names.len() < MAX_NAMES,
                    "{name:?} is one name too many: a run can log {MAX_NAMES} different metrics"
                );
                self.names.insert(name.clone());
            }
        }
        self.checked = self.open.len();
        Ok(())
    }

    /// How many values have been logged and not yet sent.
    pub fn open_entries(&self) -> usize {
        self.open.len()
    }

    /// Those from the `first` on, and their tensors.
    pub fn entries_from(&self, first: usize) -> (Vec<Entry>, Vec<Option<Tensor<1>>>) {
        let split = |logged: &Logged| {
            let (number, tensor) = match &logged.value {
                Source::Host(number) => (Some(number.to_bits()), None),
                Source::Device(tensor) => (None, Some(Tensor::clone(tensor))),
            };
            let weight = (!logged.follows_batch).then_some(logged.weight);
            let (name, metric) = (logged.name.clone(), logged.metric.clone());
            (Entry { name, number, metric, options: logged.options, weight }, tensor)
        };
        self.open.iter().skip(first).map(split).unzip()
    }

    pub fn log_again(&mut self, entry: &Entry, tensor: Option<Tensor<1>>) {
        let number = entry.number.map_or(f64::NAN, f64::from_bits);
        let logged = self.log(&entry.name, tensor.map_or(number.into(), MetricValue::from));
        logged.options = entry.options;
        logged.metric = entry.metric.clone();
        if let Some(weight) = entry.weight {
            logged.batch_size(weight);
        }
    }

    /// Forgets what was logged since the last [`check`](Self::check) that passed.
    pub fn discard_unchecked(&mut self) {
        self.open.truncate(self.checked);
    }

    /// Forgets the current step's values, since the step isn't to count.
    pub fn discard_step(&mut self) -> Result<()> {
        self.discard_unchecked();
        self.send()?;
        self.receive()?;
        self.arrived.clear();
        Ok(())
    }

    /// Queues the copy of the open values, and lets go of their tensors.
    pub fn send(&mut self) -> Result<()> {
        if self.open.is_empty() {
            return Ok(());
        }
        let mut tensors = Vec::with_capacity(self.open.len());
        let mut entries = Vec::with_capacity(self.open.len());
        self.checked = 0;
        self.batch_start = 0;
        let mut open = std::mem::take(&mut self.open);
        // Those that wait for the copy go first, in its order.
        open.sort_by_key(|entry| matches!(entry.value, Source::Host(_)));
        for mut entry in open {
            let mut count = 0;
            match std::mem::replace(&mut entry.value, Source::Host(f64::NAN)) {
                Source::Device(tensor) => {
                    [count] = tensor.dims();
                    tensors.extend((count > 0).then_some(*tensor));
                }
                number => entry.value = number,
            }
            entries.push((entry, count));
        }
        self.sent.push((entries, Readback::start(tensors)?));
        Ok(())
    }

    /// Waits for the values that were sent, and tallies all but the current training step's.
    pub fn receive(&mut self) -> Result<()> {
        for (entries, readback) in std::mem::take(&mut self.sent) {
            let mut copied = readback.wait()?.into_iter();
            for (entry, count) in entries {
                let Source::Host(number) = entry.value else {
                    unreachable!("`send` took the tensors")
                };
                let values = match (count, &entry.metric) {
                    (0, None) => vec![number],
                    _ => copied.by_ref().take(count).collect(),
                };
                self.arrived.push((entry, values));
            }
        }
        let is_of_this_step = |(entry, _): &(Logged, Vec<f64>)| {
            entry.step == self.step && matches!(entry.scope, Scope::TrainBatch | Scope::TrainStep)
        };
        let settled = self.arrived.iter().rposition(|entry| !is_of_this_step(entry));
        self.tally(settled.map_or(0, |last| last + 1))
    }

    fn tally_all(&mut self) -> Result<()> {
        self.send()?;
        self.receive()?;
        self.tally(self.arrived.len())
    }

    /// Tallies the first `count` values that have arrived.
    fn tally(&mut self, count: usize) -> Result<()> {
        for (entry, values) in self.arrived.drain(..count) {
            let Logged { mut name, metric, options, weight, scope, step, source, .. } = entry;
            if let Some(index) = source {
                name = format!("{name}/dataloader_idx_{index}");
            }
            if options.on_step && options.prog_bar {
                let score = match &metric {
                    Some(described) => described.metric.compute(&values),
                    None => Ok(Score::One(values[0])),
                };
                let score = score.map_err(|error| error.context(format!("the metric {name:?}")))?;
                for (part, bits) in score.into_bits() {
                    self.shown.insert(format!("{name}{part}"), f64::from_bits(bits));
                }
            }
            let tally = match &metric {
                Some(described) => {
                    self.scorer.learn(described);
                    Tally::of(Statistics::new(described, values), options)
                }
                None => Tally::new(values[0], weight, options),
            };
            if options.on_step {
                if self.of_step.0 != step {
                    self.of_step = (step, Tallies::default());
                }
                self.of_step.1.add(&name, &tally)?;
            }
            let tallies = match scope {
                Scope::EvaluationBatch | Scope::EvaluationEpoch => &mut self.of_evaluation,
                _ => &mut self.of_train_epoch,
            };
            tallies.add(&name, &tally)?;
            if metric.is_some_and(|described| described.metric.is_joined()) {
                self.sample_limit.check_kept(&name, scope, tallies.joined_values())?;
            }
        }
        Ok(())
    }

    /// Reduces a period's values so far over all ranks, after `steps` steps. Returns those for the loggers.
    pub fn reduce(&mut self, period: Period, steps: u64, ranks: &Ranks) -> Result<Metrics> {
        self.tally_all()?;
        let own = match period {
            Period::Step if self.of_step.0 != self.step => Tallies::default(),
            Period::Step => self.of_step.1.clone(),
            Period::TrainEpoch => self.of_train_epoch.clone(),
            Period::Evaluation => self.of_evaluation.clone(),
        };
        let mut all = Tallies::default();
        for tallies in ranks.gather("metrics", own)? {
            all.merge(&tallies)?;
        }
        let mut scores = self.scorer.agreed(&all, &self.saved_scores, ranks)?;
        let mut row = Metrics::new();
        for (name, tally) in all.0 {
            let options = tally.options;
            let parts = match tally.statistics {
                Some(_) => scores.remove(&name).unwrap_or_default(),
                None => Score::One(tally.value()).into_bits(),
            };
            ensure!(
                parts.len() <= MAX_NAMES,
                "{name:?} has {} parts, and a run can log {MAX_NAMES} different metrics",
                parts.len()
            );
            let suffix = match period {
                _ if !(options.on_step && options.on_epoch) => "",
                Period::Step => "_step",
                _ => "_epoch",
            };
            for (part, bits) in parts {
                let (column, value) = (format!("{name}{suffix}{part}"), f64::from_bits(bits));
                if period == Period::Step || options.on_epoch {
                    if options.logger {
                        row.insert(column.clone(), value);
                    }
                    if options.prog_bar && period != Period::Step {
                        self.shown.insert(column.clone(), value);
                    }
                }
                for name in [column, format!("{name}{part}")] {
                    self.fresh.insert(name.clone(), value);
                    self.reduced_at.insert(name.clone(), steps);
                    self.reduced.insert(name, value);
                }
            }
        }
        Ok(row)
    }

    pub fn end_evaluation(&mut self) {
        self.of_evaluation = Tallies::default();
    }

    /// Keeps a value out of what [`end_epoch`](Self::end_epoch) returns, and tells whether there was one.
    pub fn take_fresh(&mut self, name: &str) -> bool {
        self.fresh.remove(name).is_some()
    }

    /// Returns the metrics that the epoch gave.
    pub fn end_epoch(&mut self) -> Metrics {
        self.of_train_epoch = Tallies::default();
        self.saved_scores.clear();
        std::mem::take(&mut self.fresh)
    }
}
