//! Asking the loop to stop, and to write or remove checkpoints.

use std::path::{Path, PathBuf};

use super::Context;
use crate::FileOwner;
use crate::persist::checkpoint::Contents;
use crate::persist::loop_state::Stop;

impl Context {
    /// Ends training on all ranks at the next step boundary. The epoch is still validated.
    pub fn request_stop(&mut self, reason: impl Into<String>) {
        self.outbox.depends_on_position.set(true);
        self.outbox.requests.stop.get_or_insert(Stop { reason: reason.into(), ..Stop::default() });
    }

    /// Has a checkpoint taken at the next step boundary, and written in the background. It is on
    /// disk by `on_fit_end`.
    pub fn request_checkpoint(&mut self, path: impl Into<PathBuf>) {
        self.request_file(Contents::Everything, path.into());
    }

    /// As [`request_checkpoint`](Self::request_checkpoint), without all that only resuming needs.
    pub fn request_weights(&mut self, path: impl Into<PathBuf>) {
        self.request_file(Contents::WeightsOnly, path.into());
    }

    fn request_file(&mut self, contents: Contents, path: PathBuf) {
        self.outbox.depends_on_position.set(true);
        self.files.claim(path.clone());
        self.outbox.requests.files.save.insert((contents, path));
    }

    /// Has a checkpoint removed once those that are requested with it are whole. A file that this
    /// run didn't write is left alone.
    pub fn request_removal(&mut self, path: impl Into<PathBuf>) {
        self.outbox.depends_on_position.set(true);
        let path = path.into();
        if self.files.give_up(&path) {
            self.outbox.requests.files.remove.insert(path);
        }
    }

    /// Whose checkpoint is at `path`.
    pub fn file_owner(&self, path: &Path) -> FileOwner {
        self.files.owner(path, self.progress().global_step, self.run.first_step)
    }

    /// Whether the run is still at the step that it resumed at, and an earlier start saved `path` there.
    pub(crate) fn has_file_of_resumed_step(&self, path: &Path) -> bool {
        let step = self.progress().global_step;
        self.resumed_from().is_some()
            && step == self.run.first_step
            && self.files.is_of_earlier_start(path, step)
    }

    /// In `on_fit_end` on rank 0: offers a checkpoint as the report's
    /// [`best_model_path`](crate::FitReport::best_model_path). The first with a score is taken.
    pub fn offer_best_checkpoint(&mut self, path: impl Into<PathBuf>, score: Option<f64>) {
        let best = &mut self.outbox.best_checkpoint;
        if best.as_ref().is_none_or(|(_, known)| known.is_none() && score.is_some()) {
            *best = Some((path.into(), score));
        }
    }
}
