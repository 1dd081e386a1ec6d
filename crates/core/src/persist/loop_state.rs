//! Where a fit stands, as a checkpoint keeps it.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checkpoint::{BEFORE_STOP, Manifest};
use super::format_1::StoredKey;
use crate::api::bookmark::Bookmark;
use crate::api::weights::Switches;
use crate::report::logger::Marks;
use crate::report::metrics::MetricState;
use crate::{Error, Progress, Result, ensure};

/// Its name among a checkpoint's states.
pub(crate) const LOOP: &str = "loop";

/// Where a fit is at a step boundary, and so where it goes on from a checkpoint taken there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Phase {
    #[default]
    BeforeEpoch,
    InEpoch,
    ValidationDue,
    Validated,
    AfterEpoch,
    Finished,
    /// After the last checkpoint.
    Closing,
}

/// What the number of ranks made of the settings. A run keeps these when it resumes on another
/// number, so that its updates have the same samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Sizes {
    /// Those that it began on, which settings for each rank are multiplied by.
    pub ranks: usize,
    /// The micro-batches in an update, over all ranks.
    pub per_update: usize,
    /// The most in an epoch.
    pub per_epoch: usize,
}

/// A request to stop.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stop {
    pub reason: String,
    /// The settings of the callback that asked, if it shows any.
    pub by: Option<Value>,
    /// How many callbacks the run had.
    pub callbacks: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LoopState {
    #[serde(flatten)]
    pub key: StoredKey,
    /// The `run.json` that was the run's.
    #[serde(default)]
    pub record_path: Option<PathBuf>,
    /// Such a run keeps that format's rule that a schedule looks at its metric once an epoch.
    #[serde(default = "began_in_format_1")]
    pub began_in_format_1: bool,
    pub sizes: Sizes,
    pub log_marks: Marks,
    pub switches: Switches,
    pub precision: String,
    #[serde(default)]
    pub loss_scale: Option<f32>,
    #[serde(default)]
    pub gradient_norm: Option<f64>,
    pub phase: Phase,
    #[serde(default)]
    pub stop: Option<Stop>,
    /// Format 1's form of `stop`.
    #[serde(default, skip_serializing)]
    pub stop_reason: Option<String>,
    pub elapsed: Duration,
    /// The step and the time of the last validation.
    pub validated: (Option<u64>, Duration),
    /// Those whose `on_train_epoch_start` does something, and who keep no state.
    #[serde(default)]
    pub stateless_epoch_hooks: Vec<String>,
    /// Each rank's.
    #[serde(alias = "ledgers")]
    pub metrics: Vec<MetricState>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bookmarks: Vec<Bookmark>,
}

fn began_in_format_1() -> bool {
    true
}

impl LoopState {
    /// The state under `prefix`, and the progress that goes with it.
    pub fn read(manifest: &Manifest, prefix: &str) -> Result<Self> {
        let state = manifest.states.get(&format!("{prefix}{LOOP}"));
        let state = state.ok_or_else(|| Error::invalid("it holds only weights"))?;
        let mut state = Self::deserialize(state).map_err(Error::invalid)?;
        let Sizes { ranks, per_update, per_epoch } = state.sizes;
        let times = [state.elapsed, state.validated.1].map(|time| time.as_secs());
        ensure!(
            ![ranks, per_update, per_epoch].contains(&0)
                && times.iter().all(|&time| time < 1 << 40),
            "its sizes are impossible"
        );
        if let Some(reason) = state.stop_reason.take() {
            state.stop = Some(Stop { reason, ..Stop::default() });
        }
        Ok(state)
    }

    /// Where an epoch that was cut short stood before it was ended early, if one was.
    pub fn progress_before_stop(manifest: &Manifest) -> Option<Progress> {
        manifest
            .progress_before_stop
            .filter(|_| manifest.states.contains_key(&format!("{BEFORE_STOP}{LOOP}")))
    }
}
