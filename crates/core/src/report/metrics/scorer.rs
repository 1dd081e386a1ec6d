//! Turns statistics into scores, also on ranks that haven't logged the metric.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::metric::{Described, Metric, ScoreBits};
use super::tally::Tallies;
use crate::base::notice::warn;
use crate::{Error, Ranks, Result};

pub(super) type Scores = BTreeMap<String, ScoreBits>;

/// The metrics that this process has logged, by their descriptions.
#[derive(Default)]
pub(super) struct Scorer(HashMap<String, Arc<dyn Metric>>);

impl Scorer {
    pub fn learn(&mut self, described: &Described) {
        if !self.0.contains_key(&described.description) {
            self.0.insert(described.description.clone(), described.metric.clone());
        }
    }

    /// The outcomes of those of `tallies` whose metric it has.
    pub fn known(
        &self,
        tallies: &Tallies,
    ) -> BTreeMap<String, std::result::Result<ScoreBits, String>> {
        let mut outcomes = BTreeMap::new();
        for (name, tally) in &tallies.0 {
            let Some(statistics) = &tally.statistics else { continue };
            let Some(metric) = self.0.get(&statistics.of) else { continue };
            let outcome = match metric.compute(&statistics.values) {
                Ok(score) => Ok(score.into_bits()),
                Err(error) => Err(error.to_string()),
            };
            outcomes.insert(name.clone(), outcome);
        }
        outcomes
    }

    /// The scores of `all`, which every rank has alike. Statistics that a resume brought, and that
    /// no rank has added to, have their score in `saved`.
    pub fn agreed(&self, all: &Tallies, saved: &Scores, ranks: &Ranks) -> Result<Scores> {
        let names = || all.0.iter().filter(|(_, tally)| tally.statistics.is_some());
        if names().next().is_none() {
            return Ok(Scores::new());
        }
        let by_rank = ranks.gather("scores", self.known(all))?;
        let mut scores = Scores::new();
        for (name, _) in names() {
            let computed = by_rank.iter().find_map(|outcomes| outcomes.get(name).cloned());
            match computed.or_else(|| saved.get(name).cloned().map(Ok)) {
                Some(Ok(score)) => drop(scores.insert(name.clone(), score)),
                Some(Err(cause)) => {
                    return Err(Error::invalid(format!("the metric {name:?}: {cause}")));
                }
                None if ranks.rank() == 0 => warn(format!(
                    "{name:?} has no value this epoch: nothing has logged it since the resume"
                )),
                None => {}
            }
        }
        Ok(scores)
    }
}
