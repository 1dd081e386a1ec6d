//! Partial reductions, which merge by name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::logged::{Options, Reduction};
use crate::{Result, ensure};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Tally {
    pub options: Options,
    #[serde(with = "bits")]
    total: f64,
    weight: usize,
}

impl Tally {
    pub fn new(value: f64, weight: usize, options: Options) -> Self {
        let total = match options.reduction {
            // The mean of no tokens is NaN, and mustn't spoil the others'.
            Reduction::Mean if weight == 0 => 0.0,
            Reduction::Mean => value * weight as f64,
            _ => value,
        };
        Self { options, total, weight }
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
    pub fn add(&mut self, name: &str, more: Tally) -> Result<()> {
        let Some(tally) = self.0.get_mut(name) else {
            self.0.insert(name.to_owned(), more);
            return Ok(());
        };
        ensure!(
            tally.options == more.options,
            "the metric {name:?} is logged both with {:?} and with {:?}",
            tally.options,
            more.options
        );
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
