use serde::Serialize;

use crate::{Result, ensure};

const BINS: usize = 64;

/// How some values are spread, for [`Context::log_histogram`](crate::Context::log_histogram).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Histogram {
    /// The bins' bounds, from the least value to the greatest: one more than there are bins.
    pub edges: Vec<f64>,
    /// The values in each bin, which has its lower bound, and the last one its upper bound too.
    pub counts: Vec<u64>,
    /// Of the values.
    pub sum: f64,
    /// Of the values' squares.
    pub sum_of_squares: f64,
}

impl Histogram {
    /// Counts finite `values` in 64 equal bins, or in one if they are all the same.
    pub fn of(values: &[f32]) -> Result<Self> {
        ensure!(!values.is_empty(), "a histogram needs at least one value");
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "a histogram's values must be finite"
        );
        let values = || values.iter().copied().map(f64::from);
        let least = values().fold(f64::INFINITY, f64::min);
        let range = values().fold(least, f64::max) - least;
        let bins = if range > 0.0 { BINS } else { 1 };
        let mut counts = vec![0; bins];
        for value in values() {
            let bin = if range > 0.0 { (value - least) / range * bins as f64 } else { 0.0 };
            counts[(bin as usize).min(bins - 1)] += 1;
        }
        Ok(Self {
            edges: (0..=bins).map(|edge| least + range * edge as f64 / bins as f64).collect(),
            counts,
            sum: values().sum(),
            sum_of_squares: values().map(|value| value * value).sum(),
        })
    }
}
