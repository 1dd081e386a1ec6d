//! What is to be sent, on disk. `docs/services.md` describes the files.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use nilas_core::files::{read_text, write};
use nilas_core::{Error, Result};
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u64 = 1;
const EVENTS: &str = "queue.jsonl";
const STATE: &str = "state.json";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Event {
    Parameters(Vec<(String, String)>),
    /// Values are bits, since JSON has no NaN.
    Metrics {
        time: u64,
        step: u64,
        values: Vec<(String, u64)>,
    },
    /// `file` is absolute, or within the queue's folder.
    Artifact {
        name: String,
        file: PathBuf,
    },
    Status {
        time: u64,
        status: String,
    },
}

/// Which run the queue is for, and how much of it the server has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct State {
    format_version: u64,
    /// The run is tagged with it, and so is found even if the answer to its creation was lost.
    pub tag: String,
    pub server: String,
    pub experiment: String,
    pub run_name: Option<String>,
    pub start_time: u64,
    /// In bytes of the queue.
    pub sent: u64,
}

impl State {
    pub fn new(server: String, experiment: String, run_name: Option<String>, now: u64) -> Self {
        use std::hash::{BuildHasher, RandomState};
        let tag = format!("{now:x}{:016x}", RandomState::new().hash_one(std::process::id()));
        Self {
            format_version: FORMAT_VERSION,
            tag,
            server,
            experiment,
            run_name,
            start_time: now,
            sent: 0,
        }
    }

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(STATE);
        if !path.exists() {
            return Ok(None);
        }
        let state: Self = serde_json::from_str(&read_text(&path)?)
            .map_err(|cause| Error::reading(&path, cause))?;
        if state.format_version != FORMAT_VERSION {
            return Err(Error::reading(
                &path,
                format!("its format is version {}", state.format_version),
            ));
        }
        Ok(Some(state))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        write(&folder.join(STATE), &serde_json::to_vec_pretty(self)?)
    }
}

/// The end of the queue that is written to.
#[derive(Debug)]
pub(crate) struct Queue {
    path: PathBuf,
    file: File,
    pub len: u64,
}

impl Queue {
    /// Drops a last line that a crash cut short.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(EVENTS);
        let open = || {
            std::fs::create_dir_all(folder)?;
            let file = OpenOptions::new().create(true).append(true).read(true).open(&path)?;
            let (mut reader, mut line, mut len) = (BufReader::new(&file), Vec::new(), 0);
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                len += line.len() as u64;
                line.clear();
            }
            file.set_len(len)?;
            std::io::Result::Ok((file, len))
        };
        let (file, len) = open().map_err(|cause| Error::writing(&path, cause))?;
        Ok(Self { path, file, len })
    }

    pub fn push(&mut self, event: &Event) -> Result<()> {
        let mut line = serde_json::to_vec(event)?;
        line.push(b'\n');
        if let Err(cause) = self.file.write_all(&line) {
            // Half a line would spoil the next one.
            let _ = self.file.set_len(self.len);
            return Err(Error::writing(&self.path, cause));
        }
        self.len += line.len() as u64;
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Error::writing(&self.path, cause))
    }
}

/// The events in these bytes of the queue, each with the offset after it.
pub(crate) fn events(
    folder: &Path,
    from: u64,
    to: u64,
) -> Result<impl Iterator<Item = Result<(Event, u64)>>> {
    let path = folder.join(EVENTS);
    let mut file = File::open(&path).map_err(|cause| Error::reading(&path, cause))?;
    file.seek(SeekFrom::Start(from))?;
    let mut offset = from;
    let lines = BufReader::new(std::io::Read::take(file, to.saturating_sub(from))).lines();
    Ok(lines.map(move |line| {
        let line = line.map_err(|cause| Error::reading(&path, cause))?;
        offset += line.len() as u64 + 1;
        Ok((serde_json::from_str(&line).map_err(|cause| Error::reading(&path, cause))?, offset))
    }))
}
