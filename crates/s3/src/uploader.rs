//! A thread that copies the latest snapshot, and tries until it has.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nilas_core::internal::{guarded, warn};
use nilas_core::{Error, Result};

use crate::bucket::Bucket;
use crate::snapshot::{OpenFile, Version};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

struct State {
    /// A newer snapshot takes its place, so a slow line falls behind by one at most.
    next: Option<Vec<OpenFile>>,
    is_busy: bool,
    last_progress: Instant,
    last_error: Option<Error>,
    is_dropped: bool,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    /// Waits while `goes_on`, for `limit` at most.
    fn wait(
        &self,
        limit: Duration,
        goes_on: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.lock(), limit, goes_on);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

pub(crate) struct Uploader(Arc<Shared>);

impl Uploader {
    /// `known` has the objects that are there, with the versions that needn't be sent again.
    pub fn start(bucket: Bucket, known: BTreeMap<String, Option<Version>>) -> Result<Self> {
        let state = State {
            next: None,
            is_busy: false,
            last_progress: Instant::now(),
            last_error: None,
            is_dropped: false,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() });
        let worker = Worker { shared: Arc::clone(&shared), bucket, known };
        std::thread::Builder::new().name("nilas-s3".into()).spawn(|| worker.work())?;
        Ok(Self(shared))
    }

    pub fn submit(&self, snapshot: Vec<OpenFile>) {
        self.0.change(|state| state.next = Some(snapshot));
    }

    /// Waits until all is sent, or nothing has been for as long as `patience`.
    pub fn wait(&self, patience: Duration) -> Result<()> {
        let has_work = |state: &mut State| state.is_busy || state.next.is_some();
        self.0.lock().last_progress = Instant::now();
        loop {
            let left = patience.saturating_sub(self.0.lock().last_progress.elapsed());
            let mut state = self.0.wait(left, has_work);
            if !has_work(&mut state) {
                return Ok(());
            } else if state.last_progress.elapsed() >= patience {
                return Err(state
                    .last_error
                    .clone()
                    .unwrap_or_else(|| Error::failed("the server doesn't answer")));
            }
        }
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        self.0.change(|state| state.is_dropped = true);
    }
}

struct Worker {
    shared: Arc<Shared>,
    bucket: Bucket,
    known: BTreeMap<String, Option<Version>>,
}

impl Worker {
    fn work(mut self) {
        let mut pause = Duration::ZERO;
        let mut unsent = None;
        loop {
            let limit = if unsent.is_some() { pause } else { LONGEST_PAUSE };
            let mut state =
                self.shared.wait(limit, |state| state.next.is_none() && !state.is_dropped);
            if state.is_dropped {
                return;
            }
            let Some(snapshot) = state.next.take().or(unsent.take()) else { continue };
            state.is_busy = true;
            drop(state);
            let error = guarded(|| self.send(&snapshot)).err();
            if let Some(error) = &error {
                if pause.is_zero() {
                    warn(format!("{error}. Training goes on, and the upload is tried again"));
                }
                pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
                unsent = Some(snapshot);
            } else {
                pause = Duration::ZERO;
            }
            self.shared
                .change(|state| (state.is_busy, state.last_error) = (error.is_some(), error));
        }
    }

    fn send(&mut self, snapshot: &[OpenFile]) -> Result<()> {
        let progress = || self.shared.lock().last_progress = Instant::now();
        for OpenFile { name, file, version } in snapshot {
            if self.known.get(name) != Some(&Some(*version)) {
                // A resume cuts logs back to its checkpoint.
                let len = version.len.min(file.metadata()?.len());
                self.bucket.upload(name, file, len, &progress)?;
                self.known.insert(name.clone(), Some(*version));
                progress();
            }
        }
        // Only now that their successors are there.
        let is_gone = |name: &&String| snapshot.iter().all(|file| file.name != **name);
        for name in self.known.keys().filter(is_gone).cloned().collect::<Vec<_>>() {
            // What others have put beside the run isn't ours to delete.
            if name.ends_with(".ckpt") || self.known[&name].is_some() {
                self.bucket.delete(&name)?;
            }
            self.known.remove(&name);
        }
        Ok(())
    }
}
