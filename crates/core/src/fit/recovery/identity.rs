//! What makes two runs the same run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Values by the name that an error gives them.
type Facts = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Identity {
    /// The model's shapes and the data. No checkpoint resumes with others.
    pub substance: Facts,
    /// With others, a folder's run doesn't go on, but a checkpoint that is named does.
    pub hyperparameters: Facts,
    /// With others, a folder that is named goes on, and otherwise a new version starts.
    pub settings: Facts,
    /// Settings for each rank: what each is, and that times the ranks. One of the two must stay.
    pub shared_out: BTreeMap<String, [String; 2]>,
}

fn differences(saved: &Facts, current: &Facts) -> Vec<String> {
    let mut names: Vec<_> = saved.keys().chain(current.keys()).collect();
    names.sort();
    names.dedup();
    let describe = |name: &String| {
        let [was, is] =
            [saved, current].map(|facts| facts.get(name).map_or("absent", String::as_str));
        (was != is).then(|| format!("{name} was {was} and is now {is}"))
    };
    names.into_iter().filter_map(describe).collect()
}

impl Identity {
    /// Checks that the run `saved` can go on as this one.
    pub fn check(&self, saved: &Self, with_hyperparameters: bool) -> Result<()> {
        const SHOWN: usize = 6;
        let mut found = Vec::new();
        if with_hyperparameters {
            found = differences(&saved.hyperparameters, &self.hyperparameters);
        }
        found.extend(differences(&saved.substance, &self.substance));
        if found.len() > SHOWN {
            let more = format!("and {} more differences", found.drain(SHOWN..).count());
            found.push(more);
        }
        if found.is_empty() { Ok(()) } else { Err(Error::invalid(found.join("; "))) }
    }

    pub fn is_same_command(&self, saved: &Self) -> bool {
        let stays = |(name, now): (&String, &[String; 2])| {
            saved.shared_out.get(name).is_some_and(|was| was[0] == now[0] || was[1] == now[1])
        };
        self.check(saved, true).is_ok()
            && self.settings == saved.settings
            && self.shared_out.iter().all(stays)
    }
}
