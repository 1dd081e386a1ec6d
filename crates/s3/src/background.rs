//! A thread that uploads the latest snapshot, and tries until it has.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nilas_core::internal::{Watched, warn};
use nilas_core::{Error, Result};

use crate::bucket::Bucket;
use crate::folder::{Files, RUN_FILE};
use crate::ledger::Ledger;
use crate::snapshot::Snapshot;
use crate::upload::{Failure, Upload};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

struct State {
    /// A newer snapshot takes its place, so a slow line falls behind by one at most.
    next: Option<Snapshot>,
    /// The files that the prefix had after the latest attempt.
    copied: Arc<Files>,
    is_busy: bool,
    last_progress: Instant,
    failure: Option<Failure>,
    is_dropped: bool,
}

impl State {
    fn check_is_only_writer(&self) -> Result<()> {
        match &self.failure {
            Some(Failure::OtherWriter(error)) => Err(error.clone()),
            Some(Failure::Passing(_)) | None => Ok(()),
        }
    }

    fn has_work(&mut self) -> bool {
        (self.is_busy || self.next.is_some()) && self.check_is_only_writer().is_ok()
    }
}

pub(crate) struct Background {
    state: Arc<Watched<State>>,
    folder: PathBuf,
}

impl Background {
    pub fn start(bucket: Bucket, folder: PathBuf, ledger: Ledger) -> Result<Self> {
        let state = Arc::new(Watched::new(State {
            next: None,
            copied: Arc::new(ledger.copied_files()),
            is_busy: false,
            last_progress: Instant::now(),
            failure: None,
            is_dropped: false,
        }));
        let worker = Worker { state: Arc::clone(&state), bucket, folder: folder.clone(), ledger };
        std::thread::Builder::new().name("nilas-s3".into()).spawn(|| worker.work())?;
        Ok(Self { state, folder })
    }

    /// Has the folder uploaded as it is now.
    pub fn submit(&self) -> Result<()> {
        self.state.lock().check_is_only_writer()?;
        let copied = Arc::clone(&self.state.lock().copied);
        let snapshot = Snapshot::take(&self.folder, &copied)?;
        // Without its run.json the copy would be refused as someone else's files.
        if snapshot.files.contains_key(RUN_FILE) {
            self.state.change(|state| state.next = Some(snapshot));
        }
        Ok(())
    }

    /// Waits until all is sent, or nothing has been for as long as `patience`.
    pub fn wait(&self, patience: Duration) -> Result<()> {
        self.state.lock().last_progress = Instant::now();
        loop {
            let left = patience.saturating_sub(self.state.lock().last_progress.elapsed());
            let mut state = self.state.wait_while(left, State::has_work);
            if !state.has_work() {
                return state.check_is_only_writer();
            }
            if state.last_progress.elapsed() >= patience {
                let error = match &state.failure {
                    Some(Failure::Passing(error) | Failure::OtherWriter(error)) => error.clone(),
                    None => Error::failed("the server doesn't answer"),
                };
                return Err(error.context(format!(
                    "the run is safe in {}, but its copy is behind; once the server takes uploads \
                     again, the same command sends the rest",
                    self.folder.display()
                )));
            }
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.state.change(|state| (state.is_dropped, state.next) = (true, None));
    }
}

struct Worker {
    state: Arc<Watched<State>>,
    bucket: Bucket,
    folder: PathBuf,
    ledger: Ledger,
}

impl Worker {
    fn work(mut self) {
        let mut pause = Duration::ZERO;
        let mut unsent = None;
        loop {
            let limit = if unsent.is_some() { pause } else { LONGEST_PAUSE };
            let mut state =
                self.state.wait_while(limit, |state| state.next.is_none() && !state.is_dropped);
            if state.is_dropped || state.check_is_only_writer().is_err() {
                return;
            }
            let Some(snapshot) = state.next.take().or(unsent.take()) else { continue };
            state.is_busy = true;
            drop(state);
            let failure = self.upload(&snapshot).err();
            if self.state.lock().is_dropped {
                return;
            }
            if let Some(Failure::Passing(error)) = &failure {
                if pause.is_zero() {
                    warn(format!("{error}. Training goes on, and the upload is tried again"));
                }
                pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                unsent = Some(snapshot);
            } else {
                pause = Duration::ZERO;
                // Its links must be gone before the program may end.
                drop(snapshot);
            }
            let copied = Arc::new(self.ledger.copied_files());
            self.state.change(|state| {
                (state.is_busy, state.failure, state.copied) = (unsent.is_some(), failure, copied);
            });
        }
    }

    fn upload(&mut self, snapshot: &Snapshot) -> std::result::Result<(), Failure> {
        let on_progress = || self.state.lock().last_progress = Instant::now();
        let is_cancelled = || self.state.lock().is_dropped;
        let outcome =
            Upload::new(&self.bucket, snapshot, &mut self.ledger, &on_progress, &is_cancelled)
                .run();
        // Once it is cancelled, another fit may have the folder.
        if !is_cancelled() {
            // With an older ledger, the next start only compares more files.
            let _ = self.ledger.write(&self.folder);
        }
        outcome
    }
}
