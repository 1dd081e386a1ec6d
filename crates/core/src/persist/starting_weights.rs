//! Knows the weights that a run started from.

use std::collections::{BTreeMap, BTreeSet};

use burn::module::ParamId;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::api::weights::{note_fit, was_loaded, was_trained};
use crate::{AnyTensor, Result, Weights};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StartingWeights(BTreeMap<String, Summary>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Summary {
    hash: u64,
    count: usize,
    mean: f64,
    deviation: f64,
    /// Whether the values came from a file or an earlier fit, so that others can't be another draw.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_loaded: bool,
}

/// How two sets of starting weights compare, at the paths that both have.
#[derive(Debug, PartialEq)]
pub(crate) enum Likeness {
    Same,
    /// They differ, at this path first, but no more than two draws of one initializer would.
    AnotherDraw(String),
    Different(String),
}

impl Summary {
    fn of(values: &[f32]) -> Self {
        let mut hash = Xxh3::new();
        let mut sums = [0.0; 2];
        for chunk in values.chunks(4096) {
            hash.update(&chunk.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
            // A mask may hold infinities, and JSON can't.
            for value in
                chunk.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value))
            {
                sums = [sums[0] + value, sums[1] + value * value];
            }
        }
        let [mean, square] = sums.map(|sum| sum / values.len().max(1) as f64);
        let is_constant = values.windows(2).all(|pair| pair[0] == pair[1]);
        let deviation = if is_constant { 0.0 } else { (square - mean * mean).max(0.0).sqrt() };
        Self { hash: hash.digest(), count: values.len(), mean, deviation, is_loaded: false }
    }

    /// Whether the means and deviations are within six standard errors. `None` if too few values tell.
    fn is_like(&self, other: &Self) -> Option<bool> {
        let deviation = self.deviation.max(other.deviation);
        // Rounding to bf16 moves a value by up to this share.
        let rounding = self.mean.abs() / 128.0;
        let allowed = 6.0 * deviation * (2.0 / self.count as f64).sqrt() + rounding;
        let is_near = (self.mean - other.mean).abs() <= allowed
            && (self.deviation - other.deviation).abs() <= allowed;
        let is_clear = self.count >= 8 || (self.count > 1 && deviation == 0.0);
        (is_near || is_clear)
            .then_some(is_near && (self.deviation == 0.0) == (other.deviation == 0.0))
    }
}

impl StartingWeights {
    /// It waits for the device.
    pub fn of(weights: &Weights) -> Result<Self> {
        let mut floats = Self::default();
        weights.iter().try_for_each(|(path, tensor)| floats.add(path, tensor))?;
        let Self(mut summaries) = floats;
        for (path, tensor) in weights.discrete() {
            let data = tensor.to_data()?;
            let values: Vec<_> = data.iter::<i64>().map(|value| value as f32).collect();
            let summary = Summary { hash: xxh3_64(data.as_bytes()), ..Summary::of(&values) };
            summaries.insert(path.to_owned(), summary);
        }
        Ok(Self(summaries))
    }

    pub fn add(&mut self, path: &str, tensor: &AnyTensor) -> Result<()> {
        self.0.insert(path.to_owned(), Summary::of(&tensor.clone().into_vec()?));
        Ok(())
    }

    pub fn extend(&mut self, others: &Self) {
        self.0.extend(others.0.clone());
    }

    /// Notes which of the task's `weights` were loaded from a file, or come from an earlier fit.
    pub fn mark_loaded(&mut self, weights: &Weights) {
        for ((path, _), id) in weights.iter().zip(weights.ids()) {
            if let Some(summary) = self.0.get_mut(path) {
                summary.is_loaded = was_loaded(id) || was_trained(id, summary.hash);
            }
        }
    }

    /// Lets the process's later fits tell which of the task's `weights` this one has changed.
    pub fn note_fit(&self, weights: &Weights) {
        self.hashes_of(weights).for_each(|(_, id, hash)| note_fit(id, hash));
    }

    /// The paths of those of the task's `weights` that an earlier fit has changed.
    pub fn trained_earlier<'a>(&self, weights: &'a Weights) -> BTreeSet<&'a str> {
        let trained = self.hashes_of(weights).filter(|&(_, id, hash)| was_trained(id, hash));
        trained.map(|(path, ..)| path).collect()
    }

    fn hashes_of<'a>(&self, weights: &'a Weights) -> impl Iterator<Item = (&'a str, ParamId, u64)> {
        let all = weights.iter().zip(weights.ids());
        all.filter_map(|((path, _), id)| Some((path, id, self.0.get(path)?.hash)))
    }

    /// A hash of all the weights but those at these paths.
    pub fn hash_without(&self, paths: &BTreeSet<&str>) -> u64 {
        let mut hash = Xxh3::new();
        for (_, summary) in self.0.iter().filter(|(path, _)| !paths.contains(path.as_str())) {
            hash.update(&summary.hash.to_le_bytes());
        }
        hash.digest()
    }

    /// Loaded weights must be equal to the bit, unless another precision `may_have_rounded` them.
    pub fn compare(&self, other: &Self, may_have_rounded: bool) -> Likeness {
        let mut first = None;
        let mut is_like = false;
        for (path, own) in &self.0 {
            let Some(theirs) = other.0.get(path).filter(|theirs| theirs.hash != own.hash) else {
                continue;
            };
            if (own.is_loaded || theirs.is_loaded) && !may_have_rounded {
                return Likeness::Different(path.clone());
            }
            first.get_or_insert(path);
            match own.is_like(theirs) {
                Some(false) => return Likeness::Different(path.clone()),
                Some(true) => is_like = true,
                None => {}
            }
        }
        match first {
            None => Likeness::Same,
            Some(path) if is_like => Likeness::AnotherDraw(path.clone()),
            Some(path) => Likeness::Different(path.clone()),
        }
    }
}
