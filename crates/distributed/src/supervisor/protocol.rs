//! What the supervisor and its ranks tell each other.
//!
//! All sockets of a job lie in a folder that only its user can enter.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The variables through which a rank learns its place.
pub(crate) const LOCAL_RANK: &str = "NILAS_RANK";
pub(crate) const RESTARTS: &str = "NILAS_RESTARTS";
pub(crate) const FOLDER: &str = "NILAS_JOB_FOLDER";

/// The supervisor's only word: first that all ranks have arrived, then that a failure is the job's.
pub(crate) const GO: u8 = b'!';

/// A folder for temporary files whose path leaves room in a socket's, of about a hundred bytes.
pub(crate) fn socket_parent() -> PathBuf {
    Some(std::env::temp_dir())
        .filter(|usual| usual.as_os_str().len() <= 56)
        .unwrap_or("/tmp".into())
}

pub(crate) fn supervisor_socket(folder: &Path) -> PathBuf {
    folder.join("supervisor")
}

/// One line of JSON from a rank.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// With its number on this machine.
    Arrived(usize),
    /// With where it is.
    Pulse(String),
    Failed {
        message: String,
        /// What a program should exit with.
        status: u8,
        /// It only lost a peer, whose own fate is the better explanation.
        bystander: bool,
    },
}
