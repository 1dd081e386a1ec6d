//! From the settings and the sizes of the data to the length of a fit and its validations.

use std::time::Duration;

use super::options::{FitOptions, Limit, ValCheckInterval};
use crate::persist::decision::Limits;
use crate::persist::loop_state::Sizes;
use crate::{Error, Result, ensure};

/// The micro-batches of an epoch that are used, over all ranks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Extent {
    /// Numbers from this one on are left out.
    pub end: usize,
    /// Whether the source has that many.
    exact: bool,
    /// What `end` would be if the source had no end.
    limit: usize,
}

impl Extent {
    /// What the limit of this `name` leaves of the `available` batches.
    pub fn new(
        (name, limit): (&str, Limit),
        available: Option<usize>,
        ranks: usize,
    ) -> Result<Self> {
        let end = available.unwrap_or(usize::MAX);
        let whole = Self { end, exact: available.is_some(), limit: usize::MAX };
        Ok(match limit {
            Limit::All | Limit::Fraction(1.0) => whole,
            Limit::Fraction(0.0) => whole.at_most(0),
            Limit::Batches(batches) => whole.at_most(batches.saturating_mul(ranks)),
            Limit::Fraction(fraction) => {
                ensure!(
                    whole.exact,
                    "{name} can't be a fraction of data whose length isn't known; give a count of batches"
                );
                let count = whole.end;
                let batches = (whole.end as f64 * fraction) as usize;
                ensure!(
                    batches > 0 || count == 0,
                    "{name} is {fraction} of {count} batches, which is none; give a fraction of at \
                     least {:.4}, or a count from 1 to {}",
                    (1e4 / count as f64 + 1e-9).ceil().min(1e4) / 1e4,
                    count.div_ceil(ranks)
                );
                whole.at_most(batches)
            }
        })
    }

    pub fn count(self) -> Option<usize> {
        self.exact.then_some(self.end)
    }

    pub fn at_most(self, batches: usize) -> Self {
        Self { end: self.end.min(batches), limit: self.limit.min(batches), ..self }
    }

    /// The same limit, on an epoch whose length isn't known.
    pub fn without_count(self) -> Self {
        Self { end: self.limit, exact: false, ..self }
    }

    /// Whether the limit lets any batch through.
    pub fn is_wanted(self) -> bool {
        self.limit > 0
    }
}

/// The error for a source of an evaluation that has no samples. `index` is its place among `sources`.
pub(super) fn no_samples(index: usize, sources: usize) -> Error {
    let source = if sources > 1 { format!("source {}", index + 1) } else { "the data".to_owned() };
    Error::invalid(format!(
        "{source} has no samples to evaluate: it is empty, or drop_last has left out its only batch"
    ))
}

/// When an epoch that is validated at all is validated.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum ValidationInterval {
    #[default]
    EpochEnd,
    /// After every this many of a rank's batches in the epoch.
    Batches(u64),
    /// The same, counted over the whole run.
    TotalBatches(u64),
    Time(Duration),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Plan {
    pub train: Extent,
    /// Of each source. Empty if there is no validation.
    pub validation: Vec<Extent>,
    pub validation_interval: ValidationInterval,
    pub sizes: Sizes,
    pub limits: Limits,
    /// How many epochs and updates the run will have, if the data keeps its length.
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
}

impl Plan {
    pub fn new(
        options: &FitOptions,
        available: Option<usize>,
        validation: &[Option<usize>],
        world_size: usize,
        inherited: Option<Sizes>,
    ) -> Result<Self> {
        let ranks = inherited.map_or(world_size, |sizes| sizes.ranks);
        let limit = |own| options.overfit_batches.map_or(own, |limit| ("overfit_batches", limit));
        let train = Extent::new(
            limit(("limit_train_batches", options.limit_train_batches)),
            available,
            ranks,
        )?;
        let train = match inherited.filter(|_| ranks != world_size) {
            Some(sizes) if options.limit_train_batches != Limit::All => {
                Extent::new(("", Limit::Batches(sizes.per_epoch)), available, 1)?
            }
            _ => train,
        };
        ensure!(
            train.end > 0,
            "there are no training batches: the data is empty, drop_last has left out its only \
             batch, or limit_train_batches is 0"
        );
        let extent = |count: &Option<usize>| match options.limit_val_batches {
            Limit::Batches(0) | Limit::Fraction(0.0) => Ok(Extent::default()),
            own => Extent::new(limit(("limit_val_batches", own)), *count, ranks),
        };
        let mut validation = validation.iter().map(extent).collect::<Result<Vec<_>>>()?;
        let is_empty = |extent: &Extent| extent.is_wanted() && extent.end == 0;
        if let Some(index) = validation.iter().position(is_empty) {
            return Err(no_samples(index, validation.len()).context("validation"));
        }
        if validation.iter().all(|extent| extent.end == 0) {
            validation.clear();
        }

        let per_update = inherited
            .map_or(options.accumulate_grad_batches.saturating_mul(ranks), |sizes| {
                sizes.per_update
            });
        let per_epoch = train.count().map(|batches| batches.div_ceil(per_update) as u64);
        let limits = options.limits();
        let max_epochs = limits.max_epochs;
        let least = |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).min();
        let epochs_of_steps =
            options.max_steps.zip(per_epoch).map(|(steps, each)| steps.div_ceil(each));
        let steps_of_epochs =
            max_epochs.zip(per_epoch).map(|(epochs, each)| epochs.saturating_mul(each));
        Ok(Self {
            validation_interval: match validation.is_empty() {
                true => ValidationInterval::EpochEnd,
                false => {
                    validation_interval(options, train.count().map(|count| count.div_ceil(ranks)))?
                }
            },
            train,
            validation,
            sizes: Sizes { ranks, per_update, per_epoch: train.end },
            limits,
            epochs: least(max_epochs, epochs_of_steps),
            steps: least(options.max_steps, steps_of_epochs),
        })
    }
}

fn validation_interval(options: &FitOptions, batches: Option<usize>) -> Result<ValidationInterval> {
    Ok(match options.val_check_interval {
        ValCheckInterval::Epoch | ValCheckInterval::Fraction(1.0) => ValidationInterval::EpochEnd,
        ValCheckInterval::Time(time) => ValidationInterval::Time(time),
        ValCheckInterval::Batches(count) if options.check_val_every_n_epoch.is_none() => {
            ValidationInterval::TotalBatches(count as u64)
        }
        ValCheckInterval::Batches(count) => {
            let batches = batches.unwrap_or(usize::MAX);
            ensure!(
                count <= batches,
                "val_check_interval is {count}, but an epoch has {batches} batches on each rank; \
                 lower it, or set check_val_every_n_epoch to none to count across epochs"
            );
            ValidationInterval::Batches(count as u64)
        }
        ValCheckInterval::Fraction(fraction) => {
            ensure!(
                batches.is_some(),
                "val_check_interval can't be a fraction of data whose length isn't known; give a count of batches"
            );
            ValidationInterval::Batches(((batches.unwrap_or(0) as f64 * fraction) as u64).max(1))
        }
    })
}
