//! A run's folders on rank 0: which it takes, its hold on them, and the checkpoints to resume from.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Resume;
use super::identity::Identity;
use crate::{Checkpoint, Error, FitOptions, LogDir, Result, ensure, files};

const FORMAT_VERSION: u64 = 1;
/// The newest, and one to fall back on.
const KEPT: usize = 2;
const AFRESH: &str = "choose another folder, or delete this one";

/// What `run.json` holds.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Record {
    format_version: u64,
    /// Tells this run's checkpoints from another's.
    pub id: String,
    identity: Identity,
    /// The checkpoint that it was told to start from.
    origin: Option<PathBuf>,
    /// Until it has a checkpoint of its own.
    pub outset: Option<Outset>,
}

/// How a run found its folder, which it goes back to if it is ended before its first checkpoint.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Outset {
    pub log_marks: Vec<Value>,
    /// Those of the callbacks that know which files were there.
    pub states: BTreeMap<String, Value>,
}

#[derive(Clone)]
pub(super) struct Store {
    pub log_dir: PathBuf,
    pub folder: PathBuf,
    pub record: Record,
    record_path: PathBuf,
    _locks: std::sync::Arc<Vec<File>>,
}

/// Gives a process that was just killed a moment to let go. `None` if another job holds the folder.
fn lock(folder: &Path) -> Result<Option<File>> {
    files::check_writable(folder)?;
    let path = folder.join(".lock");
    let file = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .map_err(|cause| Error::writing(&path, cause))?;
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

fn hold(folder: &Path) -> Result<File> {
    lock(folder)?
        .ok_or_else(|| Error::invalid(format!("another job is using {}", folder.display())))
}

fn read_record(path: &Path) -> Result<Option<Record>> {
    let text = match std::fs::read(path) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|cause| Error::reading(path, cause))?,
    };
    let record: Record =
        serde_json::from_slice(&text).map_err(|cause| Error::reading(path, cause))?;
    ensure!(record.format_version == FORMAT_VERSION, "{} is of a later Nilas", path.display());
    Ok(Some(record))
}

/// The newest first.
fn serials(folder: &Path) -> Vec<u32> {
    let serial =
        |entry: std::fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".ckpt")?.parse().ok();
    let mut serials: Vec<u32> =
        std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(serial).collect();
    serials.sort_by(|a, b| b.cmp(a));
    serials
}

impl Store {
    /// Takes the folders of a runner's `fit`-th fit, and finds the checkpoint that it goes on from.
    pub fn open(
        location: &LogDir,
        fit: u32,
        options: &FitOptions,
        identity: &Identity,
    ) -> Result<(Self, Option<(PathBuf, Checkpoint)>)> {
        let suffix = if fit > 1 { format!("-{fit}") } else { String::new() };
        let record_name = format!("run{suffix}.json");
        let folder_in = |log_dir: &Path| {
            options
                .checkpoint_dir
                .clone()
                .unwrap_or_else(|| log_dir.join("checkpoints"))
                .join(format!("resume{suffix}"))
        };
        let afresh = options.resume == Some(Resume::Never);
        let origin = match &options.resume {
            Some(Resume::From(path)) => Some(path.clone()),
            _ => None,
        };
        let goes_on = |version: &PathBuf| {
            let record = read_record(&version.join(&record_name)).ok()??;
            let is_whole = record.outset.is_some() || !serials(&folder_in(version)).is_empty();
            let is_ours =
                is_whole && record.origin == origin && identity.is_same_command(&record.identity);
            is_ours.then(|| Some((version.clone(), lock(version).ok()??)))?
        };
        let (log_dir, first_lock) =
            match location.versions().iter().filter(|_| !afresh).find_map(goes_on) {
                Some(found) => found,
                None => location.claim().and_then(|folder| Ok((folder.clone(), hold(&folder)?)))?,
            };
        let (folder, record_path) = (folder_in(&log_dir), log_dir.join(record_name));
        let (earlier, has_checkpoints) = (read_record(&record_path), !serials(&folder).is_empty());
        // The checkpoints say all that a damaged record would.
        let earlier =
            earlier.or_else(|error| if has_checkpoints { Ok(None) } else { Err(error) })?;
        // A run that never saved leaves nothing to protect, so its folder may be used with other settings.
        let saved = earlier.as_ref().filter(|earlier| earlier.outset.is_none() || has_checkpoints);
        let occupied = if has_checkpoints { &folder } else { &log_dir };
        let holds = |what: &str| format!("{} holds {what} ({AFRESH})", occupied.display());
        ensure!(
            !afresh || (saved.is_none() && !has_checkpoints),
            "{}, and resume is never",
            holds("a run")
        );
        if let Some(earlier) = saved {
            identity
                .check(&earlier.identity, origin.is_none())
                .map_err(|error| error.context(holds("another run")))?;
        }

        let id = format!(
            "{:016x}",
            xxhash_rust::xxh3::xxh3_64(format!("{:?}", (SystemTime::now(), &log_dir)).as_bytes())
        );
        let mut record = Record {
            format_version: FORMAT_VERSION,
            id,
            identity: identity.clone(),
            origin,
            outset: Some(Outset::default()),
        };
        let is_new_origin = earlier.as_ref().is_none_or(|earlier| earlier.origin != record.origin);
        let has_saved = saved.is_some();
        if let Some(earlier) = earlier {
            record.id = earlier.id;
            record.outset = earlier.outset.or(record.outset);
        }
        let _locks = vec![first_lock, hold(&folder)?].into();
        let store = Self { log_dir, folder, record, record_path, _locks };
        let checkpoint = match &store.record.origin {
            Some(path) if is_new_origin || !has_saved => {
                Some((path.clone(), Checkpoint::read(path)?))
            }
            _ if has_checkpoints || has_saved => Some(store.newest()?),
            _ => None,
        };
        Ok((store, checkpoint))
    }

    fn path(&self, serial: u32) -> PathBuf {
        self.folder.join(format!("{serial:06}.ckpt"))
    }

    fn newest(&self) -> Result<(PathBuf, Checkpoint)> {
        let mut failures = Vec::new();
        for path in serials(&self.folder).into_iter().map(|serial| self.path(serial)) {
            match Checkpoint::read(&path) {
                Err(error) => failures.push((path, error)),
                Ok(checkpoint) => {
                    for (damaged, error) in failures {
                        crate::notify(&format!("warning: {error}; going on from the one before"));
                        // Otherwise it would count as one of those that are kept.
                        let _ = std::fs::rename(&damaged, self.folder.join("damaged"));
                    }
                    return Ok((path, checkpoint));
                }
            }
        }
        let causes: String = failures.iter().map(|(_, error)| format!("; {error}")).collect();
        Err(Error::invalid(format!(
            "{} holds a run, but no checkpoint in {} is whole{causes}. To start afresh, {AFRESH}",
            self.log_dir.display(),
            self.folder.display()
        )))
    }

    /// Once the run is known to go on: records it, and clears away what a killed one had half written.
    pub fn begin(&self) -> Result<()> {
        for folder in self.folder.ancestors().take(2).chain([self.log_dir.as_path()]) {
            files::remove_drafts(folder);
        }
        self.write_record()
    }

    fn write_record(&self) -> Result<()> {
        files::write(&self.record_path, &serde_json::to_vec_pretty(&self.record)?)
    }

    /// Has `write` make the newest checkpoint, and removes old ones.
    pub fn add(&mut self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let earlier = serials(&self.folder);
        write(&self.path(earlier.first().map_or(1, |newest| newest.saturating_add(1))))?;
        if self.record.outset.take().is_some() {
            self.write_record()?;
        }
        earlier.into_iter().skip(KEPT - 1).for_each(|serial| files::remove(&self.path(serial)));
        Ok(())
    }
}
