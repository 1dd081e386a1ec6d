//! Records how the job that trained a run has ended, since only an interrupted job reuses a finished fit.
//!
//! Rank 0 puts an empty file beside the run's checkpoints, keeps it locked, and removes it when the
//! program ends normally. So a job that is killed needn't do anything to count as interrupted.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::exit_hook::call_at_exit;
use crate::base::mutex::lock;
use crate::files::atomic;
use crate::{Error, Result};

/// Rank 0's file.
const STARTED: &str = ".job-started";
/// Another rank leaves this file if it exits with an error, which rank 0 may not live to see.
const FAILED: &str = ".job-failed";
/// A program may make thousands of fits, and a process may open about a thousand files.
const MOST_LOCKS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum JobStatus {
    Running,
    Interrupted,
    /// It exited with status 0 and without a requeue. Runs that an earlier release stored have this too.
    EndedNormally,
}

struct Job {
    /// A forked child inherits the exit handler, and must leave the files alone.
    process: u32,
    /// On rank 0: the folders that it has marked, with their locks.
    marked: Vec<(PathBuf, Option<File>)>,
    /// On the other ranks: the folders that rank 0 has marked.
    followed: Vec<PathBuf>,
    is_interrupted: bool,
}

static JOB: Mutex<Job> =
    Mutex::new(Job { process: 0, marked: Vec::new(), followed: Vec::new(), is_interrupted: false });

/// The status of the last job that used this folder of checkpoints.
pub(crate) fn status_of(folder: &Path) -> JobStatus {
    let started = folder.join(STARTED);
    let file = File::options().append(true).open(&started);
    let is_locked = file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    if is_locked || is_marked_by_this_job(folder) {
        JobStatus::Running
    } else if started.exists() || folder.join(FAILED).exists() {
        JobStatus::Interrupted
    } else {
        JobStatus::EndedNormally
    }
}

/// A job that has made many fits no longer holds the locks of the first ones.
fn is_marked_by_this_job(folder: &Path) -> bool {
    let Ok(folder) = std::path::absolute(folder) else { return false };
    lock(&JOB).marked.iter().any(|(marked, _)| *marked == folder)
}

/// On rank 0: marks this folder of checkpoints as this job's, until the program ends normally.
pub(crate) fn mark(folder: &Path) -> Result<()> {
    // The program may change its working directory before it exits.
    let folder = std::path::absolute(folder)?;
    let path = folder.join(STARTED);
    let file = File::options().create(true).read(true).append(true).open(&path);
    let file = file.map_err(|cause| Error::write_failed(&path, cause))?;
    // A file system without locks is used without.
    let _ = file.lock_shared();
    atomic::remove(&folder.join(FAILED));
    update(|job| {
        job.marked.push((folder, Some(file)));
        if let Some((_, oldest_lock)) = job.marked.iter_mut().rev().nth(MOST_LOCKS) {
            *oldest_lock = None;
        }
    });
    Ok(())
}

/// On another rank: has a failure of this process recorded in a folder that rank 0 marks.
pub(crate) fn follow(folder: &Path) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    update(|job| job.followed.push(folder));
    Ok(())
}

/// Notes that the job was requeued or ended by a signal, whatever status the program then exits with.
pub(crate) fn note_interruption() {
    update(|job| job.is_interrupted = true);
}

fn update(change: impl FnOnce(&mut Job)) {
    let mut job = lock(&JOB);
    job.process = std::process::id();
    change(&mut job);
    call_at_exit(record_exit);
}

fn record_exit(status: i32) {
    let job = lock(&JOB);
    if job.process != std::process::id() {
        return;
    }
    // Nobody is left to hear of an error, and the program may have removed the folder itself.
    if status != 0 {
        for folder in &job.followed {
            let _ = File::create(folder.join(FAILED));
        }
    } else if !job.is_interrupted {
        for (folder, _) in &job.marked {
            let _ = std::fs::remove_file(folder.join(STARTED));
        }
    }
}
