//! Which checkpoint files a run wrote itself, and so may replace or remove.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::checkpoint::Manifest;
use super::record::new_run_id;

/// What is at a path that a checkpoint might be saved to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileOwner {
    /// There is no file, or only one of this step or later, left by a start of this run that was killed.
    Nobody,
    /// This run has saved a checkpoint there, or asked for one.
    ThisRun,
    /// Any other file.
    Other,
}

pub(crate) struct Ownership {
    pub id: String,
    /// Of the runs that had its folder before it.
    pub earlier_ids: Vec<String>,
    /// Format 1's files of weights only have no id, so such a run has to trust its callbacks' lists.
    pub began_in_format_1: bool,
    /// Whether it last asked for each path to be saved or removed, which may not have happened yet.
    requested: HashMap<PathBuf, bool>,
}

impl Ownership {
    pub fn new() -> Self {
        Self {
            id: new_run_id(),
            earlier_ids: Vec::new(),
            began_in_format_1: false,
            requested: HashMap::new(),
        }
    }

    /// The step of the checkpoint at `path`, if this run wrote it.
    fn own_step(&self, path: &Path) -> Option<u64> {
        let manifest = Manifest::read(path).ok()?;
        let is_own = match manifest.run_id.as_str() {
            "" => self.began_in_format_1,
            id => id == self.id || self.earlier_ids.iter().any(|earlier| earlier == id),
        };
        is_own.then_some(manifest.progress.global_step)
    }

    /// Whether an earlier start of this run saved `path` at `step`, and this one hasn't asked for it.
    pub fn is_of_earlier_start(&self, path: &Path, step: u64) -> bool {
        !self.requested.contains_key(path) && self.own_step(path) == Some(step)
    }

    pub fn claim(&mut self, path: PathBuf) {
        self.requested.insert(path, true);
    }

    /// Returns whether the file is this run's to remove.
    pub fn give_up(&mut self, path: &Path) -> bool {
        let is_own =
            self.requested.get(path).copied().unwrap_or_else(|| self.own_step(path).is_some());
        if is_own {
            self.requested.insert(path.to_owned(), false);
        }
        is_own
    }

    /// For a run that is at `step`, and that started or resumed at `first_step`.
    pub fn owner(&self, path: &Path, step: u64, first_step: u64) -> FileOwner {
        if let Some(&is_saved) = self.requested.get(path) {
            return if is_saved { FileOwner::ThisRun } else { FileOwner::Nobody };
        }
        if path.symlink_metadata().is_err() {
            return FileOwner::Nobody;
        }
        match self.own_step(path) {
            None => FileOwner::Other,
            Some(saved_at) if saved_at >= step && saved_at > first_step => FileOwner::Nobody,
            Some(_) => FileOwner::ThisRun,
        }
    }
}
