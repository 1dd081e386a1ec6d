//! Partial reductions, which merge by name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::logged::{Options, Reduction};
use super::metric::Statistics;
use crate::{Error, Result, ensure};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Tally {
    pub options: Options,
    #[serde(with = "bits")]
    total: f64,
    weight: usize,
    /// Those of a metric that isn't a mean, in place of `total`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub statistics: Option<Statistics>,
}

impl Tally {
    pub fn new(value: f64, weight: usize, options: Options) -> Self {
        let total = match options.reduction {
            // The mean of no tokens is NaN, and mustn't spoil the others'.
            Reduction::Mean if weight == 0 => 0.0,
            Reduction::Mean => value * weight as f64,
            _ => value,
        };
        Self { options, total, weight, statistics: None }
    }

    pub fn of(statistics: Statistics, options: Options) -> Self {
        Self { options, total: 0.0, weight: 0, statistics: Some(statistics) }
    }

    pub fn value(&self) -> f64 {
        match self.options.reduction {
            Reduction::Mean => self.total / self.weight as f64,
            _ => self.total,
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Tallies(pub BTreeMap<String, Tally>);

impl Tallies {
    pub fn add(&mut self, name: &str, more: &Tally) -> Result<()> {
        let Some(tally) = self.0.get_mut(name) else {
            self.0.insert(name.to_owned(), more.clone());
            return Ok(());
        };
        ensure!(
            tally.options == more.options,
            "the metric {name:?} is logged both with {:?} and with {:?}",
            tally.options,
            more.options
        );
        match (&mut tally.statistics, &more.statistics) {
            (None, None) => {}
            (Some(statistics), Some(more)) => return statistics.add(name, more),
            _ => {
                let fault = format!("{name:?} is logged both as a number and as a metric");
                return Err(Error::invalid(fault));
            }
        }
        tally.weight = tally.weight.saturating_add(more.weight);
        tally.total = match more.options.reduction {
            Reduction::Min if !more.total.is_nan() && !tally.total.is_nan() => {
                tally.total.min(more.total)
            }
            Reduction::Max if !more.total.is_nan() && !tally.total.is_nan() => {
                tally.total.max(more.total)
            }
            _ => tally.total + more.total,
        };
        Ok(())
    }

    /// Adds all of `more`.
    pub fn merge(&mut self, more: &Self) -> Result<()> {
        more.0.iter().try_for_each(|(name, tally)| self.add(name, tally))
    }

    /// How many values the metrics that keep every sample hold.
    pub fn joined_values(&self) -> usize {
        let statistics = self.0.values().filter_map(|tally| tally.statistics.as_ref());
        statistics.filter(|kept| kept.is_joined).map(|kept| kept.values.len()).sum()
    }
}

/// JSON has no NaN or infinity, and metrics do.
mod bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(value.to_bits())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        u64::deserialize(deserializer).map(f64::from_bits)
    }
}
