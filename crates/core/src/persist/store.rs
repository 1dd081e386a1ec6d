//! A run's hold on its folders, and the checkpoints that it can resume from. Only rank 0 has one.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::checkpoint::{Checkpoint, Manifest};
use super::record::Record;
use crate::base::notice::warn;
use crate::files::atomic;
use crate::{Error, Result};

/// The newest, and one to fall back on.
const KEPT: usize = 2;

/// Gives a process that was just killed a moment to let go. `None` if another job holds the folder.
pub(super) fn lock(folder: &Path) -> Result<Option<File>> {
    atomic::check_writable(folder)?;
    let path = folder.join(".lock");
    let file = File::options().create(true).append(true).open(&path);
    let file = file.map_err(|cause| Error::write_failed(&path, cause))?;
    let deadline = Instant::now() + Duration::from_secs(3);
    // A file system without locks gives another error, and is used without.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() > deadline {
            return Ok(None);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(Some(file))
}

pub(super) fn hold(folder: &Path) -> Result<File> {
    lock(folder)?
        .ok_or_else(|| Error::invalid(format!("another job is using {}", folder.display())))
}

/// The checkpoints in `folder` with their serial numbers, the newest first.
pub(super) fn checkpoints_in(folder: &Path) -> Vec<(u32, PathBuf)> {
    let numbered = |entry: std::fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_suffix(".ckpt")?.parse().ok()?, entry.path()))
    };
    let mut all: Vec<_> =
        std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(numbered).collect();
    all.sort_by(|a, b| b.cmp(a));
    all
}

/// The manifest of the newest checkpoint in `folder` that has a whole one.
pub(super) fn newest_manifest(folder: &Path) -> Option<Manifest> {
    checkpoints_in(folder).into_iter().find_map(|(_, path)| Manifest::read(&path).ok())
}

#[derive(Clone)]
pub(crate) struct Store {
    pub log_dir: PathBuf,
    /// Where the checkpoints to resume from are.
    pub folder: PathBuf,
    pub record: Record,
    pub record_path: PathBuf,
    pub(super) _locks: Arc<[File; 2]>,
}

impl Store {
    /// The run's newest checkpoint that is whole.
    pub fn newest(&self) -> Result<(PathBuf, Checkpoint)> {
        let mut failures = Vec::new();
        for (_, path) in checkpoints_in(&self.folder) {
            match Checkpoint::open(&path) {
                Err(error) => failures.push((path, error)),
                Ok(checkpoint) if checkpoint.manifest.run_id != self.record.id => {}
                Ok(checkpoint) => {
                    for (damaged, error) in failures {
                        warn(format!("{error}; going on from the one before"));
                        // Otherwise it would count as one of those that are kept.
                        let _ = std::fs::rename(&damaged, self.folder.join("damaged"));
                    }
                    return Ok((path, checkpoint));
                }
            }
        }
        let causes: String = failures.iter().map(|(_, error)| format!("; {error}")).collect();
        Err(Error::invalid(format!(
            "{} holds a run, but no checkpoint in {} is whole{causes}. To start afresh, choose another \
             folder, or delete this one",
            self.log_dir.display(),
            self.folder.display()
        )))
    }

    /// The path of the newest checkpoint, whole or not.
    pub fn newest_path(&self) -> Option<PathBuf> {
        checkpoints_in(&self.folder).into_iter().next().map(|(_, path)| path)
    }

    /// Once the run is known to go on: records it, and clears away what a killed one had half written.
    pub fn begin(&self) -> Result<()> {
        atomic::remove_drafts(&self.folder);
        atomic::remove_drafts(&self.log_dir);
        // Drafts in a folder that other runs share may be theirs, and under way.
        if let Some(parent) =
            self.folder.parent().filter(|parent| parent.starts_with(&self.log_dir))
        {
            atomic::remove_drafts(parent);
        }
        self.record.write(&self.record_path)
    }

    /// Has `write` make the newest checkpoint, and removes old ones.
    pub fn add(&mut self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let earlier = checkpoints_in(&self.folder);
        let serial = earlier.first().map_or(1, |(newest, _)| newest.saturating_add(1));
        write(&self.folder.join(format!("{serial:06}.ckpt")))?;
        // The checkpoint counts even if the record can't be written, as on a full disk of logs.
        if self.record.outset.take().is_some()
            && let Err(error) = self.record.write(&self.record_path)
        {
            warn(error);
        }
        for (_, path) in earlier.iter().skip(KEPT - 1) {
            // A command that names this checkpoint reads its settings from it on each start.
            let is_named = self.record.origin.as_deref().is_some_and(|origin| {
                origin.canonicalize().is_ok_and(|real| path.canonicalize().ok() == Some(real))
            });
            if !is_named {
                atomic::remove(path);
            }
        }
        Ok(())
    }
}
