//! Carries logged values from the device to their reductions.
//!
//! A value is *open* when logged, *sent* once its copy to the host is queued, and *tallied* when
//! that has arrived. The loop tallies one batch late, so it never waits for the newest work.

use std::collections::BTreeMap;

use nilas_kernels::internal::Readback;
use serde::{Deserialize, Serialize};

use super::tally::{Tallies, Tally};
use super::{Logged, MetricValue, Metrics, Options, Reduction, Source};
use crate::{Ranks, Result, ensure};

/// Where `log` was called, which sets its defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Scope {
    #[default]
    Closed,
    TrainBatch,
    TrainStep,
    TrainEpoch,
    EvaluationBatch,
    EvaluationEpoch,
}

/// What a reduction spans.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Period {
    Step,
    TrainEpoch,
    Evaluation,
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub scope: Scope,
    /// Of the current batch.
    pub samples: usize,
    /// The number of the update that the current batch goes into.
    pub step: u64,
    /// Which evaluation source is being read, if there are several.
    pub source: Option<usize>,
    pub reduced: Metrics,
    /// Those of them that this training epoch has given.
    fresh: Metrics,
    pub shown: Metrics,
    open: Vec<Logged>,
    sent: Vec<(Vec<Logged>, Readback)>,
    /// With the step that they are of.
    of_step: (u64, Tallies),
    of_train_epoch: Tallies,
    of_evaluation: Tallies,
}

/// What a checkpoint keeps of one rank's ledger. Values are bits, since JSON has no NaN.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LedgerState {
    of_train_epoch: Tallies,
    /// The reduced, the fresh and the shown.
    metrics: [BTreeMap<String, u64>; 3],
}

impl Ledger {
    pub fn state(&mut self) -> Result<LedgerState> {
        self.send()?;
        self.tally()?;
        let bits = |metrics: &Metrics| {
            metrics.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect()
        };
        Ok(LedgerState {
            of_train_epoch: self.of_train_epoch.clone(),
            metrics: [&self.reduced, &self.fresh, &self.shown].map(bits),
        })
    }

    /// Takes this rank's part of what any number of ranks had.
    pub fn restore(&mut self, states: Vec<LedgerState>, rank: usize, ranks: usize) -> Result<()> {
        if let Some(first) = states.first() {
            let values = |bits: &BTreeMap<String, u64>| {
                bits.iter().map(|(name, bits)| (name.clone(), f64::from_bits(*bits))).collect()
            };
            [self.reduced, self.fresh, self.shown] = first.metrics.each_ref().map(values);
        }
        let own = states.into_iter().skip(rank).step_by(ranks);
        own.flat_map(|state| state.of_train_epoch.0)
            .try_for_each(|(name, tally)| self.of_train_epoch.add(&name, tally))
    }

    pub fn log(&mut self, name: &str, value: MetricValue) -> &mut Logged {
        let on_step = matches!(self.scope, Scope::TrainBatch | Scope::TrainStep);
        let in_batch = matches!(self.scope, Scope::TrainBatch | Scope::EvaluationBatch);
        self.open.push_mut(Logged {
            name: name.to_owned(),
            value: value.0,
            options: Options {
                on_step,
                on_epoch: !on_step,
                prog_bar: false,
                logger: true,
                reduction: Reduction::Mean,
            },
            weight: if in_batch { self.samples } else { 1 },
            scope: self.scope,
            step: self.step,
            source: self.source,
        })
    }

    /// Checks what user code has just logged.
    pub fn check(&self) -> Result<()> {
        for Logged { name, value, options, scope, .. } in &self.open {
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
            if let Source::Device(tensor) = value {
                let [count] = tensor.dims();
                ensure!(
                    count == 1,
                    "the metric {name:?} holds {count} values; log their mean or sum"
                );
            }
        }
        Ok(())
    }

    /// Queues the copy of the open values, and lets go of their tensors.
    pub fn send(&mut self) -> Result<()> {
        if self.open.is_empty() {
            return Ok(());
        }
        let mut tensors = Vec::new();
        let mut entries = std::mem::take(&mut self.open);
        // Those that wait for the copy go first, in its order.
        entries.sort_by_key(|entry| matches!(entry.value, Source::Host(_)));
        for entry in &mut entries {
            match std::mem::replace(&mut entry.value, Source::Host(f64::NAN)) {
                Source::Device(tensor) => tensors.push(*tensor),
                number => entry.value = number,
            }
        }
        self.sent.push((entries, Readback::start(tensors)?));
        Ok(())
    }

    /// Waits for the values that were sent, and tallies them.
    pub fn tally(&mut self) -> Result<()> {
        for (entries, readback) in std::mem::take(&mut self.sent) {
            let mut copied = readback.wait()?.into_iter();
            for Logged { mut name, value, options, weight, scope, step, source } in entries {
                if let Some(index) = source {
                    name = format!("{name}/dataloader_idx_{index}");
                }
                let Source::Host(number) = value else { unreachable!("`send` took the tensors") };
                let value = copied.next().unwrap_or(number);
                let tally = Tally::new(value, weight, options);
                if options.on_step {
                    if self.of_step.0 != step {
                        self.of_step = (step, Tallies::default());
                    }
                    self.of_step.1.add(&name, tally)?;
                    if options.prog_bar {
                        self.shown.insert(name.clone(), value);
                    }
                }
                match scope {
                    Scope::EvaluationBatch | Scope::EvaluationEpoch => {
                        self.of_evaluation.add(&name, tally)?
                    }
                    _ => self.of_train_epoch.add(&name, tally)?,
                }
            }
        }
        Ok(())
    }

    /// Reduces a period's values so far over all ranks, and returns those for the loggers.
    pub fn reduce(&mut self, period: Period, ranks: &Ranks) -> Result<Metrics> {
        self.send()?;
        self.tally()?;
        let own = match period {
            Period::Step if self.of_step.0 != self.step => Default::default(),
            Period::Step => self.of_step.1.0.clone(),
            Period::TrainEpoch => self.of_train_epoch.0.clone(),
            Period::Evaluation => self.of_evaluation.0.clone(),
        };
        let mut all = Tallies::default();
        for (name, tally) in ranks.gather("metrics", own)?.into_iter().flatten() {
            all.add(&name, tally)?;
        }
        let mut row = Metrics::new();
        for (name, tally) in all.0 {
            let (options, value) = (tally.options, tally.value());
            let suffix = if period == Period::Step { "step" } else { "epoch" };
            let column = if options.on_step && options.on_epoch {
                format!("{name}_{suffix}")
            } else {
                name.clone()
            };
            if period == Period::Step || options.on_epoch {
                if options.logger {
                    row.insert(column.clone(), value);
                }
                if options.prog_bar && period != Period::Step {
                    self.shown.insert(column.clone(), value);
                }
            }
            for name in [column, name] {
                self.fresh.insert(name.clone(), value);
                self.reduced.insert(name, value);
            }
        }
        Ok(row)
    }

    /// Forgets what a hook that failed had logged.
    pub fn discard_open(&mut self) {
        self.open.clear();
    }

    pub fn end_evaluation(&mut self) {
        self.of_evaluation = Tallies::default();
    }

    /// Returns the metrics that the epoch gave.
    pub fn end_epoch(&mut self) -> Metrics {
        self.of_train_epoch = Tallies::default();
        std::mem::take(&mut self.fresh)
    }
}
