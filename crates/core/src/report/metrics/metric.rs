//! Metrics that aren't means, and the statistics that they are computed from.

use std::fmt::Debug;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Result, ensure};

/// A score of all samples together, which the mean of the batches' scores would get wrong.
///
/// Each batch logs statistics, with [`MetricValue::of`](crate::MetricValue::of). They are added up
/// over batches and ranks, and saved in checkpoints. The `Debug` text tells metrics apart, so it
/// must show every setting, and nothing that changes.
///
/// ```
/// use burn::tensor::Tensor;
/// use nilas_core::metrics::{Metric, Score};
/// use nilas_core::{MetricValue, Result};
///
/// #[derive(Debug)]
/// struct Dice;
///
/// impl Metric for Dice {
///     fn compute(&self, statistics: &[f64]) -> Result<Score> {
///         Ok(Score::One(2.0 * statistics[0] / statistics[1]))
///     }
/// }
///
/// fn dice(mask: Tensor<3>, truth: Tensor<3>) -> MetricValue {
///     let (overlap, area) = ((mask.clone() * truth.clone()).sum(), (mask + truth).sum());
///     MetricValue::of(Dice, Tensor::cat(vec![overlap, area], 0))
/// }
/// ```
pub trait Metric: Debug + Send + Sync + 'static {
    /// The score that these statistics give.
    fn compute(&self, statistics: &[f64]) -> Result<Score>;

    /// Whether the batches' statistics are put end to end, in no set order, in place of being
    /// added up. That is for a score that needs every sample, such as a median.
    fn is_joined(&self) -> bool {
        false
    }
}

/// What a [`Metric`] gives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Score {
    /// It is logged under the metric's name.
    One(f64),
    /// Each is logged as `name/part`.
    Parts(Vec<(String, f64)>),
}

/// A score by what follows the metric's name. Values are bits, since JSON has no NaN.
pub(super) type ScoreBits = Vec<(String, u64)>;

impl Score {
    pub(super) fn into_bits(self) -> ScoreBits {
        match self {
            Self::One(value) => vec![(String::new(), value.to_bits())],
            Self::Parts(parts) => parts
                .into_iter()
                .map(|(part, value)| (format!("/{part}"), value.to_bits()))
                .collect(),
        }
    }
}

/// A metric with its `Debug` text.
#[derive(Clone)]
pub(super) struct Described {
    pub description: String,
    pub metric: Arc<dyn Metric>,
}

impl PartialEq for Described {
    fn eq(&self, other: &Self) -> bool {
        self.description == other.description
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Statistics {
    /// The description of the metric that they are for.
    pub of: String,
    pub is_joined: bool,
    #[serde(with = "base64_values")]
    pub values: Vec<f64>,
}

impl Statistics {
    pub fn new(described: &Described, values: Vec<f64>) -> Self {
        Self { of: described.description.clone(), is_joined: described.metric.is_joined(), values }
    }

    pub fn add(&mut self, name: &str, more: &Self) -> Result<()> {
        ensure!(
            self.of == more.of,
            "the metric {name:?} is logged both as {} and as {}",
            self.of,
            more.of
        );
        if self.is_joined {
            self.values.extend(&more.values);
            return Ok(());
        }
        ensure!(
            self.values.len() == more.values.len(),
            "the metric {name:?} has {} statistics in one batch and {} in another",
            self.values.len(),
            more.values.len()
        );
        for (total, value) in self.values.iter_mut().zip(&more.values) {
            *total += value;
        }
        Ok(())
    }
}

/// Exact for every value, and shorter than decimals.
mod base64_values {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(values: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
        let text = String::deserialize(deserializer)?;
        let bytes = BASE64_STANDARD.decode(text).map_err(D::Error::custom)?;
        match bytes.as_chunks() {
            (values, []) => Ok(values.iter().copied().map(f64::from_le_bytes).collect()),
            _ => Err(D::Error::custom("a metric's statistics are cut short")),
        }
    }
}
