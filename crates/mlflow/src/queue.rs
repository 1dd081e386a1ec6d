//! What is to be sent, on disk. `docs/services.md` describes the files.

use std::fs::{File, OpenOptions};
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use nilas_core::files::{read_text, write};
use nilas_core::{Error, Result};
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u64 = 2;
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
    /// `file` is absolute, or relative to the queue's folder.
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
    /// The bytes of the queue that the server has, apart from files.
    pub sent: u64,
    /// Where the first file is, before `sent`, that the server lacks. Version 1 had no such files.
    #[serde(default)]
    pub first_unsent_file: Option<u64>,
}

fn new_tag(start_time: u64) -> String {
    use std::hash::{BuildHasher, RandomState};
    format!("{start_time:x}{:016x}", RandomState::new().hash_one(std::process::id()))
}

impl State {
    pub fn new(server: String, experiment: String, run_name: Option<String>, now: u64) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            tag: new_tag(now),
            server,
            experiment,
            run_name,
            start_time: now,
            sent: 0,
            first_unsent_file: None,
        }
    }

    /// Has the whole queue sent again.
    pub fn start_over(&mut self) {
        (self.sent, self.first_unsent_file) = (0, None);
    }

    /// Has the whole queue sent to a new run. The old one may be restored, so it keeps its tag to itself.
    pub fn replace_run(&mut self) {
        self.start_over();
        self.tag = new_tag(self.start_time);
    }

    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(STATE);
        if !path.exists() {
            return Ok(None);
        }
        let state: Self = serde_json::from_str(&read_text(&path)?)
            .map_err(|cause| Error::reading(&path, cause))?;
        if !(1..=FORMAT_VERSION).contains(&state.format_version) {
            return Err(Error::reading(
                &path,
                format!("its format is version {}", state.format_version),
            ));
        }
        Ok(Some(Self { format_version: FORMAT_VERSION, ..state }))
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
