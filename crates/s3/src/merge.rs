//! Decides what to do where a folder and its copy differ.
//!
//! No name or number in the folder says which side is further: the steps in the checkpoints do. A file
//! is dropped only if it is known to be out of date. Any other that has to make way is set aside.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use nilas_core::Result;
use nilas_core::internal::{CheckpointHeader, is_checkpoint};

use crate::bucket::Listing;
use crate::folder::{Files, has_checkpoint_extension, starts_with};
use crate::ledger::Ledger;

pub(crate) struct Comparison<'a> {
    pub folder: &'a Path,
    /// Has the objects that are `differing`.
    pub downloads: &'a Path,
    pub local: &'a Files,
    pub remote: &'a Listing,
    /// The objects whose local files are missing or have other contents.
    pub differing: &'a BTreeSet<&'a str>,
    pub ledger: &'a Ledger,
}

#[derive(Default)]
pub(crate) struct Plan {
    /// The files to keep out of the run's way, each with the path that it has now.
    pub set_aside: BTreeMap<String, PathBuf>,
    /// The local files to remove.
    pub remove: Vec<String>,
    /// The downloads to put into the folder.
    pub install: Vec<String>,
    /// Whether the run continues from the folder, and not from the copy.
    pub keeps_local: bool,
}

/// The side whose files the run continues from.
#[derive(Clone, Copy, PartialEq)]
enum Lead {
    Local,
    Remote,
    /// Neither side has trained further, so each file comes from the side that changed it.
    Neither,
}

/// The checkpoints that one run has in one folder.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Series {
    folder: PathBuf,
    run_id: String,
}

/// The checkpoints of one side.
#[derive(Default)]
struct Checkpoints {
    /// The series and the step of each one.
    files: BTreeMap<String, (Series, u64)>,
    furthest: BTreeMap<Series, u64>,
}

impl Checkpoints {
    fn read<'a>(names: impl Iterator<Item = &'a String>, path: impl Fn(&str) -> PathBuf) -> Self {
        let mut all = Self::default();
        for name in names.filter(|name| has_checkpoint_extension(name)) {
            // One that is damaged, or another framework's, counts as any other file.
            let Ok(header) = CheckpointHeader::read(&path(name)) else { continue };
            let series =
                Series { folder: Path::new(name).with_file_name(""), run_id: header.run_id };
            let furthest = all.furthest.entry(series.clone()).or_default();
            *furthest = header.step.max(*furthest);
            all.files.insert(name.clone(), (series, header.step));
        }
        all
    }

    /// The folders in which it has a checkpoint that `other` hasn't reached.
    fn folders_ahead_of(&self, other: &Self) -> BTreeSet<&Path> {
        let ahead =
            self.furthest.iter().filter(|(series, step)| other.furthest.get(series) < Some(step));
        ahead.map(|(series, _)| series.folder.as_path()).collect()
    }

    /// Whether the file `name` is a checkpoint that `other` has reached or passed.
    fn is_reached_by(&self, name: &str, other: &Self) -> bool {
        self.files.get(name).is_some_and(|(series, step)| other.furthest.get(series) >= Some(step))
    }
}

impl Comparison<'_> {
    fn local_path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The file that has the contents of the object `name`.
    fn remote_path(&self, name: &str) -> PathBuf {
        if self.differing.contains(name) {
            self.downloads.join(name)
        } else {
            self.local_path(name)
        }
    }

    /// Whether someone else has written the object `name` since this machine last saw it.
    fn has_changed_remotely(&self, name: &str) -> bool {
        !self.ledger.entries.get(name).is_some_and(|entry| entry.knows(&self.remote[name]))
    }

    /// Whether the local file `name` has changed since this machine last copied it.
    fn has_changed_locally(&self, name: &str) -> bool {
        self.ledger.copied_version(name).as_ref() != self.local.get(name)
    }

    pub fn plan(&self) -> Result<Plan> {
        let mut plan = Plan::default();
        if self.differing.is_empty() {
            return Ok(plan);
        }
        let ours = Checkpoints::read(self.local.keys(), |name| self.local_path(name));
        let theirs = Checkpoints::read(self.remote.keys(), |name| self.remote_path(name));
        let has_other_writer = self.differing.iter().any(|name| self.has_changed_remotely(name));
        let mut folders_behind = theirs.folders_ahead_of(&ours);
        // A new checkpoint that can't be read may be a later release's, and any number of steps ahead.
        let unreadable = self.differing.iter().filter(|&&name| {
            has_checkpoint_extension(name)
                && !theirs.files.contains_key(name)
                && self.has_changed_remotely(name)
                && is_checkpoint(&self.remote_path(name))
        });
        folders_behind.extend(unreadable.filter_map(|name| Path::new(name).parent()));
        let is_ahead = !ours.folders_ahead_of(&theirs).is_empty();
        let lead = match (is_ahead, !folders_behind.is_empty()) {
            (false, false) => Lead::Neither,
            (false, true) => Lead::Remote,
            (true, false) => Lead::Local,
            // Each side has work that the other lacks. Other machines continue from the copy.
            (true, true) if has_other_writer => Lead::Remote,
            (true, true) => Lead::Local,
        };
        plan.keeps_local = lead == Lead::Local;

        for &name in self.differing {
            let (local, download) = (self.local_path(name), self.remote_path(name));
            let exists = self.local.contains_key(name);
            let is_foreign = self.has_changed_remotely(name);
            let has_step = theirs.files.contains_key(name);
            let has_grown_here = exists && starts_with(&local, &download)?;
            let takes_remote = match lead {
                Lead::Remote => true,
                Lead::Local => !exists && is_foreign && !has_step,
                Lead::Neither if exists => is_foreign && !has_grown_here,
                // A file that was deleted here comes back, unless it is empty and so only a marker.
                Lead::Neither => is_foreign || self.remote[name].len > 0,
            };
            if takes_remote {
                plan.install.push(name.to_owned());
                let is_last_copy = self.has_changed_locally(name)
                    || (ours.files.contains_key(name) && !ours.is_reached_by(name, &theirs));
                if exists && is_last_copy && !starts_with(&download, &local)? {
                    plan.set_aside.insert(name.to_owned(), local);
                }
            } else {
                // The next upload replaces or deletes the object.
                let has_successor =
                    if has_step { theirs.is_reached_by(name, &ours) } else { exists };
                if !has_grown_here && (is_foreign || !has_successor) {
                    plan.set_aside.insert(name.to_owned(), download);
                }
            }
        }

        let only_local = self.local.keys().filter(|name| !self.remote.contains_key(*name));
        for name in only_local.filter(|_| lead != Lead::Local) {
            let was_deleted_there = has_other_writer && !self.has_changed_locally(name);
            // The run could resume from such a checkpoint in place of the copy's.
            let is_rival = ours
                .files
                .get(name)
                .is_some_and(|(series, _)| folders_behind.contains(series.folder.as_path()));
            if was_deleted_there || is_rival {
                plan.remove.push(name.clone());
                if !(was_deleted_there && ours.is_reached_by(name, &theirs)) {
                    plan.set_aside.insert(name.clone(), self.local_path(name));
                }
            }
        }
        // An empty file is a marker, and has nothing to lose.
        plan.set_aside.retain(|_, path| !path.metadata().is_ok_and(|file| file.len() == 0));
        Ok(plan)
    }
}
