//! The queue's files that are still to be uploaded. They wait apart from the metrics, because a server
//! that takes metrics may well refuse files.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nilas_core::Result;

use crate::queue::{Event, State, events};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(15);

pub(crate) struct WaitingFile {
    /// Where its event starts in the queue.
    offset: u64,
    pub name: String,
    pub path: PathBuf,
}

#[derive(Default)]
pub(crate) struct WaitingFiles {
    files: VecDeque<WaitingFile>,
    /// The offset of the first file that the server has refused. The next start tries again from there.
    first_refused: Option<u64>,
    pub refusal: Option<String>,
    /// The latest failure of an upload that may work later.
    pub problem: Option<String>,
    failed_at: Option<Instant>,
}

impl WaitingFiles {
    /// The files that an earlier start didn't get to the server.
    pub fn read(folder: &Path, state: &State) -> Result<Self> {
        let mut waiting = Self::default();
        let Some(mut offset) = state.first_unsent_file else { return Ok(waiting) };
        for event in events(folder, offset, state.sent)? {
            let (event, end) = event?;
            if let Event::Artifact { name, file } = event {
                waiting.push(offset, name, folder.join(file));
            }
            offset = end;
        }
        Ok(waiting)
    }

    pub fn push(&mut self, offset: u64, name: String, path: PathBuf) {
        self.files.push_back(WaitingFile { offset, name, path });
    }

    pub fn pop(&mut self) -> Option<WaitingFile> {
        self.files.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Whether the pause after a failure is over.
    pub fn is_due(&self) -> bool {
        self.failed_at.is_none_or(|time| time.elapsed() >= PAUSE_AFTER_FAILURE)
    }

    /// The offset of the first file that the server lacks.
    pub fn first_offset(&self) -> Option<u64> {
        self.files.iter().map(|file| file.offset).chain(self.first_refused).min()
    }

    pub fn note_success(&mut self) {
        self.failed_at = None;
    }

    pub fn note_refusal(&mut self, file: &WaitingFile, cause: &str) {
        self.first_refused = self.first_refused.into_iter().chain([file.offset]).min();
        self.refusal.get_or_insert_with(|| format!("it refused {}: {cause}", file.name));
    }

    /// Puts `file` last, so that it doesn't hold the others up.
    pub fn try_later(&mut self, file: WaitingFile, cause: String) {
        self.problem = Some(format!("it failed to take {}: {cause}", file.name));
        self.failed_at = Some(Instant::now());
        self.files.push_back(file);
    }
}
