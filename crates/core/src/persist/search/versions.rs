//! Chooses among the `version_N` folders, and says why an unfinished run isn't resumed.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::{Found, Occupant, Resume, Search};
use crate::base::notice::short_list;
use crate::persist::decision::{
    Decision, ENDED_NORMALLY, LOSS_CHANGED, PROGRAM_CHANGED, Place, decide,
};
use crate::persist::job_status::{JobStatus, status_of};
use crate::persist::store::{checkpoints_in, hold, lock};
use crate::{Error, Result};

/// A run that has work left, or whose job was interrupted, and that this one can't resume.
pub(super) struct Rejected {
    folder: PathBuf,
    occupant: Occupant,
    differences: Vec<String>,
}

#[derive(Default)]
struct Survey {
    /// The versions that hold this run, the one to prefer first.
    matches: Vec<(PathBuf, Occupant)>,
    /// The newest first.
    rejected: Vec<Rejected>,
}

impl Search<'_> {
    /// Takes the version that holds this run, or else a new one.
    pub(super) fn open_version(&self) -> Result<Found> {
        let Survey { matches, mut rejected } =
            if *self.resume == Resume::Never { Survey::default() } else { self.survey() };
        for (version, occupant) in matches {
            if let Some(held) = lock(&version)? {
                return self.go_on(version, held, occupant, Place::Version);
            }
            let differences = vec!["another job is using it".to_owned()];
            rejected.insert(0, Rejected { folder: version, occupant, differences });
        }
        self.check_is_no_restart_of(&rejected)?;
        let log_dir =
            self.unused_version.map_or_else(|| self.location.claim(), |own| Ok(own.into()))?;
        let held = hold(&log_dir)?;
        self.begin_beside(log_dir, held, rejected)
    }

    /// Starts a run in a folder that holds none, unless a shared `checkpoint_dir` has its checkpoints.
    pub(super) fn begin_beside(
        &self,
        log_dir: PathBuf,
        held: File,
        mut rejected: Vec<Rejected>,
    ) -> Result<Found> {
        for occupant in self.orphans(&log_dir) {
            let (mut saved, starting) = self.compare(&occupant, &log_dir);
            let is_closed = saved.is_closed();
            // A folder that the user named stands for one run, however its job has ended.
            saved.was_interrupted |= self.location.named_folder().is_some();
            match decide(&saved, &starting, Place::Version) {
                Decision::Resume(_) | Decision::Finished(_) => {
                    return self.go_on(log_dir, held, occupant, Place::Version);
                }
                _ if is_closed => {}
                Decision::Fresh(differences) | Decision::Refuse(differences) => {
                    let folder = occupant.folder.clone().unwrap_or_default();
                    rejected.push(Rejected { folder, occupant, differences });
                }
            }
        }
        self.check_is_no_restart_of(&rejected)?;
        let mut found = self.begin_anew(log_dir, held, None)?;
        let saved = rejected.iter().filter(|run| run.occupant.newest.is_some());
        found.notice = saved.min_by_key(|run| run.differences.len()).map(|nearest| {
            let start = match self.origin() {
                Some(path) => format!("from {} again", path.display()),
                None => "afresh".to_owned(),
            };
            format!("Starting {start}: {}.", self.describe(nearest))
        });
        Ok(found)
    }

    fn survey(&self) -> Survey {
        let mut matches = Vec::new();
        let mut rejected = Vec::new();
        for version in self.location.versions() {
            let Ok(Some(occupant)) = self.occupant(&version, self.fit) else { continue };
            let began_elsewhere = occupant.record.origin.as_deref() != self.origin()
                || !self.has_same_origin(&occupant.record);
            if self.is_emptied(&version, &occupant) || (began_elsewhere && self.origin().is_some())
            {
                continue;
            }
            let (saved, starting) = self.compare(&occupant, &version);
            let (mut differences, notes) = match decide(&saved, &starting, Place::Version) {
                Decision::Resume(notes) | Decision::Finished(notes) => (Vec::new(), notes),
                Decision::Fresh(differences) | Decision::Refuse(differences) => {
                    (differences, Vec::new())
                }
            };
            if let Some(origin) = &occupant.record.origin
                && began_elsewhere
            {
                differences.push(format!("it began with resume set to {}", origin.display()));
            }
            // A run that was told to start afresh has replaced the older ones with its settings.
            let hides_older_ones = occupant.record.is_afresh
                && differences.iter().all(|difference| difference == ENDED_NORMALLY);
            if differences.is_empty() {
                let steps = occupant.newest.as_ref().map(|newest| newest.progress.global_step);
                let is_same_program = !notes.iter().any(|note| note == PROGRAM_CHANGED);
                matches.push(((is_same_program, steps), version, occupant));
            } else if !saved.is_closed() {
                rejected.push(Rejected { folder: version, occupant, differences });
            }
            if hides_older_ones {
                break;
            }
        }
        matches.sort_by_key(|(merit, ..)| std::cmp::Reverse(*merit));
        let matches = matches.into_iter().map(|(_, version, occupant)| (version, occupant));
        Survey { matches: matches.collect(), rejected }
    }

    /// Whether its checkpoints were deleted, which gives the run up.
    fn is_emptied(&self, version: &Path, occupant: &Occupant) -> bool {
        occupant.record.outset.is_none()
            && self
                .folders(version, self.fit)
                .iter()
                .all(|folder| checkpoints_in(folder).is_empty())
    }

    /// Nobody watches a job that is restarted, so starting afresh would lose its work unnoticed.
    fn check_is_no_restart_of(&self, rejected: &[Rejected]) -> Result<()> {
        match rejected.iter().find(|run| self.was_this_jobs(run)) {
            None => Ok(()),
            Some(own) => Err(Error::invalid(format!(
                "the job was restarted, and won't start its run afresh: {}",
                self.describe(own)
            ))),
        }
    }

    /// Whether this job was restarted, and had been training that run before. Other jobs' runs, as
    /// those of a sweep, must not keep it from starting.
    fn was_this_jobs(&self, run: &Rejected) -> bool {
        let Occupant { record, folder: Some(folder), .. } = &run.occupant else { return false };
        if !self.is_restart || status_of(folder) == JobStatus::Running {
            return false;
        }
        let [was, now] = record.key.beside(self.keys).map(|key| key.arguments());
        let is_same_job = record.job.as_deref() == self.job;
        (is_same_job && was == now)
            || (run.differences == [LOSS_CHANGED] && (is_same_job || record.job.is_none()))
    }

    fn describe(&self, run: &Rejected) -> String {
        let step = run.occupant.newest.as_ref().map_or(0, |newest| newest.progress.global_step);
        format!(
            "{} holds the run of an unfinished job, saved at step {step}, but {}{}",
            run.folder.display(),
            short_list(&run.differences, "; "),
            self.advice_to_name_checkpoint(&run.occupant)
        )
    }
}
