use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burn::tensor::{Device, Tensor};
use serde::{Deserialize, Serialize};

use crate::metrics::{Ledger, Logged, MetricValue, Metrics};
use crate::{Rates, Seed};

/// How far a run has come. It is the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The current epoch, from 0. After a run, the number of epochs begun.
    pub epoch: u64,
    /// The micro-batches of this epoch that have gone into updates, over all ranks.
    pub epoch_batches: usize,
    /// Updates attempted.
    pub global_step: u64,
    /// Updates applied, which is the schedule's position.
    ///
    /// The step doesn't wait for the device's verdict, so this and `skipped_updates` count an
    /// update from the next backward pass, or the next time that metrics are reduced.
    pub applied_updates: u64,
    /// Updates skipped because the gradient wasn't finite.
    pub skipped_updates: u64,
    /// Training samples that failed and were left out.
    pub skipped_samples: u64,
}

/// What steps and hooks see of a run, and how they log and make requests.
///
/// Nothing here communicates, so ranks needn't make the same calls.
pub struct Context {
    pub(crate) progress: Progress,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) device: Device,
    pub(crate) seed: Seed,
    pub(crate) log_dir: PathBuf,
    pub(crate) epochs: Option<u64>,
    pub(crate) batch_index: usize,
    pub(crate) batch_count: Option<usize>,
    pub(crate) sanity_checking: bool,
    pub(crate) rates: Option<Rates>,
    pub(crate) loss_scale: f32,
    pub(crate) loss: Option<Tensor<1>>,
    pub(crate) ledger: Ledger,
    pub(crate) requests: Requests,
}

/// What ranks have asked for since they last agreed.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Requests {
    pub stop: Option<String>,
    pub save: Vec<PathBuf>,
    /// Checkpoints to delete once the new ones are whole.
    pub remove: Vec<PathBuf>,
}

impl Context {
    pub(crate) fn new(rank: usize, world_size: usize, device: Device, seed: Seed) -> Self {
        Self {
            progress: Progress::default(),
            rank,
            world_size,
            device,
            seed,
            log_dir: PathBuf::new(),
            epochs: None,
            batch_index: 0,
            batch_count: None,
            sanity_checking: false,
            rates: None,
            loss_scale: 1.0,
            loss: None,
            ledger: Ledger::default(),
            requests: Requests::default(),
        }
    }

    /// Records a number, or a tensor of one value, without waiting for the device.
    ///
    /// Values are reduced by name over all ranks. Those of training steps are written every
    /// `log_every_n_steps`; all others once an epoch, as a mean weighted by batch size. The result
    /// takes options: `context.log("loss", &loss).prog_bar(true)`.
    pub fn log(&mut self, name: &str, value: impl Into<MetricValue>) -> &mut Logged {
        self.ledger.log(name, value.into())
    }

    /// The latest reduced value of each metric, the same on every rank. After an epoch, that of a
    /// training step's metric is its mean over the epoch.
    pub fn metrics(&self) -> &Metrics {
        &self.ledger.reduced
    }

    /// The latest values that were logged for the progress bar. A training step's are this rank's own.
    pub fn progress_bar_metrics(&self) -> &BTreeMap<String, f64> {
        &self.ledger.shown
    }

    /// Ends training on all ranks at the next step boundary. The epoch is still validated.
    pub fn request_stop(&mut self, reason: impl Into<String>) {
        self.requests.stop.get_or_insert(reason.into());
    }

    /// Has a checkpoint written at the next step boundary.
    pub fn request_checkpoint(&mut self, path: impl Into<PathBuf>) {
        self.requests.save.push(path.into());
    }

    /// The seed of the current micro-batch. It depends on the run's seed, the epoch and the
    /// micro-batch's number alone. Burn's generator is seeded from it before each step.
    pub fn seed(&self) -> Seed {
        self.seed
    }

    /// How far the run has come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// How many epochs the run will take unless it is stopped.
    pub fn planned_epochs(&self) -> Option<u64> {
        self.epochs
    }

    /// The current batch's place among this rank's in this training or validation epoch.
    pub fn batch_index(&self) -> usize {
        self.batch_index
    }

    /// How many batches this rank has in this training or validation epoch, if that is known.
    pub fn batch_count(&self) -> Option<usize> {
        self.batch_count
    }

    /// Whether the validation under way is the sanity check.
    pub fn sanity_checking(&self) -> bool {
        self.sanity_checking
    }

    /// The current micro-batch's unscaled loss, from `on_before_backward` to `on_train_batch_end`.
    pub fn loss(&self) -> Option<&Tensor<1>> {
        self.loss.as_ref()
    }

    /// The rates of the latest update attempted; from `on_before_optimizer_step`, of the coming one.
    pub fn rates(&self) -> Option<Rates> {
        self.rates
    }

    /// The loss scale of the latest backward pass.
    pub fn loss_scale(&self) -> f32 {
        self.loss_scale
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Where this rank computes. It has autodiff, except during validation.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The first logger's folder, or else `default_root_dir`.
    pub fn log_dir(&self) -> &Path {
        &self.log_dir
    }
}
