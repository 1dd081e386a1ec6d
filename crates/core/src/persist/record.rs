//! `run.json`: which run a log folder belongs to.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checkpoint::FORMAT_VERSION;
use super::format_1::StoredKey;
use crate::report::logger::Marks;
use crate::{Error, Result, ensure, files};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    format_version: u64,
    /// Tells this run's checkpoints from another's.
    pub id: String,
    /// The runs that had this folder before it was taken back to one of their checkpoints.
    #[serde(default)]
    pub earlier_ids: Vec<String>,
    #[serde(flatten)]
    pub key: StoredKey,
    /// Whether it was told to start afresh, so that no older version is to go on in its place.
    #[serde(default)]
    pub is_afresh: bool,
    /// The job that last trained it, if a launcher or a scheduler can restart that job.
    #[serde(default)]
    pub job: Option<String>,
    /// The checkpoint that it was told to start from.
    pub origin: Option<PathBuf>,
    #[serde(default)]
    pub origin_checksum: Option<String>,
    /// Until it has a checkpoint of its own: where the logs stood when it began.
    pub outset: Option<LogPosition>,
    /// Where they stood at the checkpoint with this checksum, which lacks the marks of some loggers.
    #[serde(default)]
    pub resumed: Option<(String, LogPosition)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct LogPosition {
    pub log_marks: Marks,
}

/// An id that no other run has.
pub(crate) fn new_run_id() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{:016x}", RandomState::new().hash_one((SystemTime::now(), std::process::id())))
}

impl Record {
    pub fn new(key: StoredKey) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            id: new_run_id(),
            earlier_ids: Vec::new(),
            key,
            is_afresh: false,
            job: None,
            origin: None,
            origin_checksum: None,
            outset: Some(LogPosition::default()),
            resumed: None,
        }
    }

    /// `None` if there is no such file. The inner error is for one that is damaged.
    pub fn read(path: &Path) -> Result<Option<Result<Self>>> {
        let text = match std::fs::read(path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|cause| Error::read_failed(path, cause))?,
        };
        let json: Value = match serde_json::from_slice(&text) {
            Ok(json) => json,
            Err(cause) => return Ok(Some(Err(Error::read_failed(path, cause)))),
        };
        let version = json["format_version"].as_u64();
        ensure!(version <= Some(FORMAT_VERSION), "{} is of a later Nilas", path.display());
        Ok(Some(Self::deserialize(json).map_err(|cause| Error::read_failed(path, cause))))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let current = Self { format_version: FORMAT_VERSION, ..self.clone() };
        files::write(path, &serde_json::to_vec_pretty(&current)?)
    }

    /// Whether the run with this id has had this folder.
    pub fn has_had(&self, id: &str) -> bool {
        self.id == id || self.earlier_ids.iter().any(|earlier| earlier == id)
    }
}
