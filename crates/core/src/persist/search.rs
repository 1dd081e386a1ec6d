//! Finds the folders of the run that is starting, and the checkpoint that it goes on from.

mod versions;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use super::checkpoint::Manifest;
use super::decision::{Decision, Place, Position, SavedRun, StartingRun, decide};
use super::format_1::{Keys, StoredKey};
use super::job_status::{JobStatus, status_of};
use super::loop_state::{LoopState, Phase};
use super::record::Record;
use super::store::{Store, checkpoints_in, hold, lock, newest_manifest};
use crate::base::notice::{short_list, warn};
use crate::{Error, LogDir, Result, ensure};

/// Where a fit starts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resume {
    /// At the newest whole checkpoint of the same run, if there is one.
    #[default]
    Auto,
    /// At step 0, in a folder that holds no run.
    Never,
    /// At this checkpoint; once the run has saved one of its own, at that.
    From(PathBuf),
}

impl FromStr for Resume {
    type Err = Error;

    /// `auto`, `never`, or a path.
    fn from_str(text: &str) -> Result<Self> {
        Ok(match text {
            "auto" => Self::Auto,
            "never" => Self::Never,
            path => Self::From(path.into()),
        })
    }
}

crate::deserialize_by_parsing!(Resume);

pub(crate) const IN_A_NAMED_FOLDER: &str = "choose another folder, or delete this one";

/// The run that is starting, and where to look for it.
pub(crate) struct Search<'a> {
    pub location: LogDir,
    pub checkpoint_dir: Option<&'a Path>,
    pub resume: &'a Resume,
    /// Which of its runner's fits this is, from 1.
    pub fit: u32,
    pub keys: &'a Keys,
    /// Its key is replaced by whichever of `keys` suits each saved run.
    pub starting: &'a StartingRun,
    /// Whether it says so when it finds a damaged record.
    pub warns: bool,
    /// The job's id, which stays the same when it is restarted.
    pub job: Option<&'a str>,
    /// Whether a launcher or a scheduler has started the job again.
    pub is_restart: bool,
    /// A version that an earlier stage of this runner has made, which a new run takes.
    pub unused_version: Option<&'a Path>,
}

/// What a search has found.
pub(crate) struct Found {
    pub store: Store,
    pub start: Start,
    /// Why the run starts afresh, if it does so beside an unfinished one.
    pub notice: Option<String>,
}

pub(crate) enum Start {
    Afresh,
    /// At the run's own newest checkpoint, with the rule that it was found by.
    Own(Place),
    /// At the checkpoint that the user named.
    Origin(PathBuf),
}

/// A run that a log folder holds.
struct Occupant {
    record: Record,
    /// Of its newest checkpoint.
    newest: Option<Manifest>,
    /// Where that is.
    folder: Option<PathBuf>,
}

impl Occupant {
    fn has_saved(&self) -> bool {
        self.newest.is_some() || self.record.outset.is_none()
    }
}

/// The saved run and the starting one, ready to be compared. `manifest` is of a checkpoint of the former.
pub(crate) fn pair(
    key: &StoredKey,
    manifest: Option<&Manifest>,
    keys: &Keys,
    starting: &StartingRun,
) -> (SavedRun, StartingRun) {
    let state = manifest.and_then(|manifest| Some((manifest, LoopState::read(manifest, "").ok()?)));
    // A record is rewritten as a run starts, but what was trained is what the checkpoint says.
    let [saved_key, starting_key] =
        state.as_ref().map_or(key, |(_, state)| &state.key).beside(keys);
    let mut saved = SavedRun { key: saved_key, ..SavedRun::default() };
    if let Some((manifest, state)) = state {
        let progress = LoopState::progress_before_stop(manifest).unwrap_or(manifest.progress);
        saved.position = Position {
            epochs: progress.epoch,
            steps: progress.global_step,
            elapsed: state.elapsed,
        };
        saved.has_ended = matches!(state.phase, Phase::Finished | Phase::Closing);
        saved.stop = state.stop;
    }
    (saved, StartingRun { key: starting_key, ..starting.clone() })
}

fn goes_on(decision: &Decision) -> bool {
    matches!(decision, Decision::Resume(_) | Decision::Finished(_))
}

impl Search<'_> {
    fn suffix(fit: u32) -> String {
        if fit > 1 { format!("-{fit}") } else { String::new() }
    }

    fn record_path(log_dir: &Path, fit: u32) -> PathBuf {
        log_dir.join(format!("run{}.json", Self::suffix(fit)))
    }

    /// The folders that may hold checkpoints to resume from. Runs that share a `checkpoint_dir` have
    /// one each: `resume`, `resume.2` and so on.
    fn folders(&self, log_dir: &Path, fit: u32) -> Vec<PathBuf> {
        let name = format!("resume{}", Self::suffix(fit));
        let Some(shared) = self.checkpoint_dir else {
            return vec![log_dir.join("checkpoints").join(name)];
        };
        let number = |entry: std::fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(&name)?.strip_prefix('.')?.parse::<u16>().ok()
        };
        let highest =
            std::fs::read_dir(shared).into_iter().flatten().flatten().filter_map(number).max();
        // The last one is yet to be made.
        let others =
            (2..=u32::from(highest.unwrap_or(1)) + 1).map(|number| format!("{name}.{number}"));
        [name.clone()].into_iter().chain(others).map(|name| shared.join(name)).collect()
    }

    fn origin(&self) -> Option<&Path> {
        match self.resume {
            Resume::From(path) => Some(path),
            Resume::Auto | Resume::Never => None,
        }
    }

    /// A record made from what a checkpoint says, for a run whose own is lost or damaged.
    fn recover(&self, folder: &Path) -> Option<Occupant> {
        let manifest = newest_manifest(folder)?;
        let mut record = Record::new(LoopState::read(&manifest, "").ok()?.key);
        record.id = manifest.run_id.clone();
        record.outset = None;
        // Going back to the named checkpoint would lose all that the run has done since.
        record.origin = self.origin().map(Path::to_owned);
        Some(Occupant { record, newest: Some(manifest), folder: Some(folder.to_owned()) })
    }

    fn occupant(&self, log_dir: &Path, fit: u32) -> Result<Option<Occupant>> {
        let record_path = Self::record_path(log_dir, fit);
        let folders = self.folders(log_dir, fit);
        let damage = match Record::read(&record_path)? {
            Some(Ok(record)) => {
                let newest = |folder: PathBuf| {
                    let manifest =
                        newest_manifest(&folder).filter(|manifest| manifest.run_id == record.id)?;
                    Some((manifest, folder))
                };
                let (newest, folder) = folders.into_iter().find_map(newest).unzip();
                return Ok(Some(Occupant { record, newest, folder }));
            }
            Some(Err(damage)) => Some(damage),
            None => None,
        };
        let names_this_record = |occupant: &Occupant| {
            let state =
                occupant.newest.as_ref().and_then(|newest| LoopState::read(newest, "").ok());
            state.and_then(|state| state.record_path) == std::path::absolute(&record_path).ok()
        };
        let mut recovered = folders.iter().filter_map(|folder| self.recover(folder));
        let found =
            recovered.find(|occupant| self.checkpoint_dir.is_none() || names_this_record(occupant));
        match (damage.filter(|_| self.warns), &found) {
            (Some(damage), Some(_)) => {
                warn(format!("{damage}; its checkpoints are used in its place"))
            }
            (Some(damage), None) => {
                warn(format!("{damage}; no checkpoint of that run is to be found"))
            }
            (None, _) => {}
        }
        Ok(found)
    }

    /// The occupant and the starting run, ready to be compared.
    fn compare(&self, occupant: &Occupant, log_dir: &Path) -> (SavedRun, StartingRun) {
        let of = |occupant: &Occupant| {
            pair(&occupant.record.key, occupant.newest.as_ref(), self.keys, self.starting)
        };
        let (mut saved, starting) = of(occupant);
        let has_record = |fit: &u32| Self::record_path(log_dir, *fit).exists();
        let last_fit = (self.fit + 1..).take_while(has_record).last();
        let sequel = last_fit.and_then(|fit| self.occupant(log_dir, fit).ok().flatten());
        saved.was_interrupted = match occupant.folder.as_deref().map(status_of) {
            Some(JobStatus::Running) => false,
            Some(JobStatus::Interrupted) => true,
            // A later fit in this folder can be resumed only by way of this one.
            Some(JobStatus::EndedNormally) | None => {
                sequel.is_some_and(|sequel| !of(&sequel).0.has_ended)
            }
        };
        (saved, starting)
    }

    fn judge(&self, occupant: &Occupant, log_dir: &Path, place: Place) -> Decision {
        let (saved, starting) = self.compare(occupant, log_dir);
        decide(&saved, &starting, place)
    }

    /// A sentence that says how to resume the occupant in spite of its differences, if that works.
    fn advice_to_name_checkpoint(&self, occupant: &Occupant) -> String {
        let (saved, starting) =
            pair(&occupant.record.key, occupant.newest.as_ref(), self.keys, self.starting);
        let checkpoints = occupant.folder.as_deref().map(checkpoints_in).unwrap_or_default();
        let newest = checkpoints.into_iter().find(|(_, path)| Manifest::read(path).is_ok());
        match (decide(&saved, &starting, Place::Checkpoint), newest) {
            (Decision::Resume(_), Some((_, path))) => {
                format!(". To continue from it all the same, set resume to {}", path.display())
            }
            _ => String::new(),
        }
    }

    /// Whether the occupant began at the checkpoint that is named now, or at any if none is.
    fn has_same_origin(&self, record: &Record) -> bool {
        let Some(origin) = self.origin() else { return true };
        // The run may have replaced or removed that file itself.
        let is_another_file = Manifest::read(origin).is_ok_and(|manifest| {
            manifest.run_id != record.id
                && record.origin_checksum.as_ref().is_some_and(|was| *was != manifest.checksum)
        });
        record.origin.as_deref() == Some(origin) && !is_another_file
    }

    /// Whether a run on disk would be resumed or reused. It changes nothing.
    pub fn would_resume(&self) -> bool {
        let resumes = |log_dir: &Path, place| {
            let occupant =
                self.occupant(log_dir, self.fit).ok().flatten().filter(Occupant::has_saved);
            occupant.is_some_and(|occupant| goes_on(&self.judge(&occupant, log_dir, place)))
        };
        let origin =
            self.origin().and_then(|path| Manifest::read(path).ok()).and_then(|manifest| {
                let key = LoopState::read(&manifest, "").ok()?.key;
                let (saved, starting) = pair(&key, Some(&manifest), self.keys, self.starting);
                Some(goes_on(&decide(&saved, &starting, Place::Checkpoint)))
            });
        *self.resume != Resume::Never
            && (origin == Some(true)
                || self
                    .location
                    .named_folder()
                    .is_some_and(|folder| resumes(&folder, Place::Folder))
                || self.location.versions().iter().any(|version| resumes(version, Place::Version)))
    }

    /// Takes the run's folders.
    pub fn open(&self) -> Result<Found> {
        match self.location.named_folder() {
            Some(_) => self.open_named_folder(),
            None => self.open_version(),
        }
    }

    fn open_named_folder(&self) -> Result<Found> {
        let log_dir = self.location.claim()?;
        let held = hold(&log_dir)?;
        let Some(occupant) = self.occupant(&log_dir, self.fit)? else {
            let own = &self.folders(&log_dir, self.fit)[0];
            if self.checkpoint_dir.is_none() && !checkpoints_in(own).is_empty() {
                // None of them is whole, which the store then reports.
                let mut record = self.new_record();
                record.outset = None;
                return self.go_on(
                    log_dir,
                    held,
                    Occupant { record, newest: None, folder: None },
                    Place::Folder,
                );
            }
            return self.begin_beside(log_dir, held, Vec::new());
        };
        // A run that never saved leaves nothing to protect, so its folder may be used with other settings.
        let is_worth_keeping = occupant.has_saved() || !occupant.record.earlier_ids.is_empty();
        let holds =
            |what: &str| format!("{} holds {what} ({IN_A_NAMED_FOLDER})", log_dir.display());
        if *self.resume == Resume::Never {
            ensure!(!is_worth_keeping, "{}, and resume is never", holds("a run"));
            return self.begin_anew(log_dir, held, Some(occupant));
        }
        let decision = self.judge(&occupant, &log_dir, Place::Folder);
        if goes_on(&decision) && self.has_same_origin(&occupant.record) {
            return self.go_on(log_dir, held, occupant, Place::Folder);
        }
        let decision = match self.origin() {
            Some(origin) => self.judge_takeover(&occupant, origin),
            None => decision,
        };
        match decision {
            Decision::Refuse(differences) if is_worth_keeping => {
                let advice = self.advice_to_name_checkpoint(&occupant);
                let error = Error::invalid(short_list(&differences, "; ")).followed_by(advice);
                Err(error.context(holds("another run")))
            }
            _ => self.begin_anew(log_dir, held, Some(occupant)),
        }
    }

    /// A named checkpoint takes a folder back to it, if the model is the same. With other data, it
    /// must be a checkpoint of that folder's run, or it would replace an unrelated one.
    fn judge_takeover(&self, occupant: &Occupant, origin: &Path) -> Decision {
        let (saved, starting) = pair(&occupant.record.key, None, self.keys, self.starting);
        let is_own =
            Manifest::read(origin).is_ok_and(|named| occupant.record.has_had(&named.run_id));
        match starting.key.data_change_since(&saved.key) {
            Some(change) if !is_own => Decision::Refuse(vec![change]),
            _ => decide(&saved, &starting, Place::Checkpoint),
        }
    }

    fn new_record(&self) -> Record {
        let mut record = Record::new(StoredKey::Current(Box::new(self.keys.current.clone())));
        record.is_afresh = *self.resume == Resume::Never;
        record.origin = self.origin().map(Path::to_owned);
        record.origin_checksum =
            self.origin().and_then(|path| Some(Manifest::read(path).ok()?.checksum));
        record
    }

    fn store(
        &self,
        log_dir: PathBuf,
        held: File,
        record: Record,
        folder: Option<PathBuf>,
    ) -> Result<Store> {
        let (folder, folder_held) = match folder {
            Some(folder) => (folder.clone(), hold(&folder)?),
            None => self.free_folder(&log_dir, &record)?,
        };
        let record_path = Self::record_path(&log_dir, self.fit);
        Ok(Store { log_dir, folder, record, record_path, _locks: Arc::new([held, folder_held]) })
    }

    /// A folder for checkpoints that holds none of another run's.
    fn free_folder(&self, log_dir: &Path, record: &Record) -> Result<(PathBuf, File)> {
        loop {
            for folder in self.folders(log_dir, self.fit) {
                if self.checkpoint_dir.is_none() {
                    return Ok((folder.clone(), hold(&folder)?));
                }
                let is_free = || match newest_manifest(&folder) {
                    Some(newest) => record.has_had(&newest.run_id),
                    None => checkpoints_in(&folder).is_empty(),
                };
                // Another job may have saved while this one waited for the lock.
                if is_free()
                    && let Some(held) = lock(&folder)?.filter(|_| is_free())
                {
                    return Ok((folder, held));
                }
            }
        }
    }

    fn go_on(
        &self,
        log_dir: PathBuf,
        held: File,
        occupant: Occupant,
        place: Place,
    ) -> Result<Found> {
        let start = match &occupant.record.origin {
            _ if occupant.has_saved() => Start::Own(place),
            Some(origin) => Start::Origin(origin.clone()),
            None => Start::Afresh,
        };
        Ok(Found {
            store: self.store(log_dir, held, occupant.record, occupant.folder)?,
            start,
            notice: None,
        })
    }

    /// The runs in a shared `checkpoint_dir` whose log folders are gone, as on a new machine.
    fn orphans(&self, log_dir: &Path) -> Vec<Occupant> {
        if self.checkpoint_dir.is_none() || *self.resume != Resume::Auto {
            return Vec::new();
        }
        let is_orphan = |occupant: &Occupant| {
            let state =
                occupant.newest.as_ref().and_then(|newest| LoopState::read(newest, "").ok());
            let record = state.and_then(|state| Record::read(&state.record_path?).ok()??.ok());
            record.is_none_or(|record| !record.has_had(&occupant.record.id))
        };
        let folders = self.folders(log_dir, self.fit);
        folders.iter().filter_map(|folder| self.recover(folder)).filter(is_orphan).collect()
    }

    /// Starts a run in a folder, in place of any `earlier` one.
    fn begin_anew(&self, log_dir: PathBuf, held: File, earlier: Option<Occupant>) -> Result<Found> {
        let mut record = self.new_record();
        if let Some(earlier) = earlier {
            record.earlier_ids = earlier.record.earlier_ids.clone();
            if earlier.has_saved() {
                record.earlier_ids.push(earlier.record.id);
            } else {
                record.id = earlier.record.id;
                record.outset = earlier.record.outset;
            }
        }
        let start = self.origin().map_or(Start::Afresh, |path| Start::Origin(path.to_owned()));
        Ok(Found { store: self.store(log_dir, held, record, None)?, start, notice: None })
    }
}
