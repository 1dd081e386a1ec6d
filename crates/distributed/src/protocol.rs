//! What the supervisor and its ranks tell each other.
//!
//! All sockets of a job lie in a folder that only its user can enter.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use nilas_core::{Error, Result};
use serde::{Deserialize, Serialize};

const RANK: &str = "NILAS_RANK";
const RESTARTS: &str = "NILAS_RESTARTS";
const FOLDER: &str = "NILAS_JOB_FOLDER";

/// The supervisor's only word: first that all ranks have arrived, then that a failure is the job's.
pub(crate) const GO: u8 = b'!';

/// A rank's place in a job, which it gets through the environment.
pub(crate) struct Placement {
    pub rank: usize,
    pub folder: PathBuf,
    pub restarts: u64,
}

impl Placement {
    /// `None` in a process that isn't a rank.
    pub fn from_environment() -> Result<Option<Self>> {
        let Some(folder) = std::env::var_os(FOLDER) else { return Ok(None) };
        let rank = std::env::var(RANK).ok().and_then(|rank| rank.parse().ok());
        let rank = rank
            .ok_or_else(|| Error::invalid(format!("{FOLDER} is set, but {RANK} is no number")))?;
        let restarts =
            std::env::var(RESTARTS).ok().and_then(|count| count.parse().ok()).unwrap_or(0);
        Ok(Some(Self { rank, folder: folder.into(), restarts }))
    }

    pub fn environment(&self) -> [(&'static str, OsString); 3] {
        [
            (RESTARTS, self.restarts.to_string().into()),
            (RANK, self.rank.to_string().into()),
            (FOLDER, self.folder.clone().into()),
        ]
    }
}

pub(crate) fn supervisor_socket(folder: &Path) -> PathBuf {
    folder.join("supervisor")
}

pub(crate) fn rank_socket(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}"))
}

/// One line of JSON from a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// This rank now listens for its peers.
    Arrived(usize),
    Failed {
        message: String,
        /// What a program should exit with.
        status: u8,
        /// It only lost a peer, whose own fate is the better explanation.
        bystander: bool,
    },
}
