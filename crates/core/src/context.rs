use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use burn::tensor::{Device, FloatDType, Tensor};
use serde::{Deserialize, Serialize};

use crate::batch_statistics::Rounds;
use crate::checkpoint::Contents;
use crate::metrics::{Ledger, Logged, MetricValue, Metrics};
use crate::optim::Updater;
use crate::{Activity, Image, Precision, Ranks, Rates, Result, Seed, ensure};

/// What a runner was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Training, with its validation.
    Fit,
    /// Validation alone.
    Validate,
    /// Testing.
    Test,
    /// Prediction.
    Predict,
}

/// How far a run has come. It is the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The current epoch, from 0. After a run, the number of epochs begun.
    pub epoch: u64,
    /// The micro-batches of this epoch that have gone into updates, over all ranks.
    pub epoch_batches: usize,
    /// The micro-batches so far on the busiest rank, over all epochs.
    pub total_batches: u64,
    /// The training samples so far, over all ranks and epochs.
    pub samples: u64,
    /// Updates attempted; with manual optimization, batches.
    pub global_step: u64,
    /// Updates applied, by all optimizers.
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
/// Ranks needn't make the same calls.
pub struct Context {
    pub(crate) stage: Stage,
    pub(crate) ranks: Ranks,
    pub(crate) rounds: Rounds,
    /// What this rank is doing, and whether all ranks are sure to do it too.
    operation: (&'static str, bool),
    pub(crate) precision: Box<dyn Precision>,
    pub(crate) progress: Progress,
    pub(crate) elapsed: Duration,
    pub(crate) loader_wait: Duration,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) device: Device,
    pub(crate) seed: Seed,
    pub(crate) log_dir: PathBuf,
    pub(crate) checkpoint_dir: PathBuf,
    pub(crate) resumed_from: Option<PathBuf>,
    pub(crate) epochs: Option<u64>,
    pub(crate) steps: Option<u64>,
    /// Or never. Monitors then check at the end of the epoch, and otherwise after each validation.
    pub(crate) validates_once_an_epoch: bool,
    pub(crate) batch_idx: usize,
    pub(crate) batch_count: Option<usize>,
    pub(crate) sanity_checking: bool,
    pub(crate) updaters: Vec<Updater>,
    pub(crate) manual: bool,
    /// The step of the update in flight.
    pub(crate) stepped_at: u64,
    /// The losses that went into the update in flight, then those of the coming one.
    pub(crate) losses: [Vec<Tensor<1>>; 2],
    pub(crate) warned_of_half_loss: bool,
    pub(crate) gradient_norm: Option<f64>,
    pub(crate) loss_scale: f32,
    pub(crate) loss: Option<Tensor<1>>,
    pub(crate) ledger: Ledger,
    pub(crate) images: Vec<(String, Image)>,
    /// Monitored names, each with what monitors it.
    pub(crate) required_metrics: Vec<(String, String)>,
    pub(crate) expected_metrics: BTreeSet<String>,
    pub(crate) best_checkpoint: Option<(PathBuf, Option<f64>)>,
    pub(crate) requests: Requests,
}

/// What ranks have asked for since they last agreed.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Requests {
    pub stop: Option<String>,
    pub save: Vec<(Contents, PathBuf)>,
    /// Checkpoints to delete once the new ones are whole.
    pub remove: Vec<PathBuf>,
}

impl Context {
    pub(crate) fn new(
        stage: Stage,
        ranks: Ranks,
        precision: Box<dyn Precision>,
        device: Device,
        seed: Seed,
    ) -> Self {
        Self {
            rank: ranks.rank(),
            world_size: ranks.world_size(),
            rounds: Rounds::new(&ranks),
            operation: ("", false),
            loss_scale: precision.loss_scale(),
            stage,
            ranks,
            precision,
            progress: Progress::default(),
            elapsed: Duration::ZERO,
            loader_wait: Duration::ZERO,
            device,
            seed,
            log_dir: PathBuf::new(),
            checkpoint_dir: PathBuf::new(),
            resumed_from: None,
            epochs: None,
            steps: None,
            validates_once_an_epoch: true,
            batch_idx: 0,
            batch_count: None,
            sanity_checking: false,
            updaters: Vec::new(),
            manual: false,
            stepped_at: 0,
            losses: Default::default(),
            warned_of_half_loss: false,
            gradient_norm: None,
            loss: None,
            ledger: Ledger::default(),
            images: Vec::new(),
            required_metrics: Vec::new(),
            expected_metrics: BTreeSet::new(),
            best_checkpoint: None,
            requests: Requests::default(),
        }
    }

    /// Tells the watchdog that this rank has come to `operation`.
    pub(crate) fn enter(&mut self, operation: &'static str, on_all_ranks: bool) {
        self.operation = (operation, on_all_ranks);
        self.ranks.0.note(Some(Activity { step: self.progress.global_step, operation }));
    }

    /// The collectives, in a hook that all ranks reach. Steps and the hooks around a batch aren't
    /// such, since ranks can have different numbers of batches.
    pub fn ranks(&self) -> Result<&Ranks> {
        let (operation, on_all_ranks) = self.operation;
        ensure!(
            on_all_ranks,
            "not every rank reaches {operation}, so it can't communicate; use log, on_step_end or a hook at an epoch's end"
        );
        Ok(&self.ranks)
    }

    /// Records a number, or a tensor of one value, without waiting for the device.
    ///
    /// Values are reduced by name over all ranks. Those of training steps are written every
    /// `log_every_n_steps`; all others once an epoch, as a mean weighted by batch size. The result
    /// takes options: `context.log("loss", &loss).prog_bar(true)`.
    pub fn log(&mut self, name: &str, value: impl Into<MetricValue>) -> &mut Logged {
        self.ledger.log(name, value.into())
    }

    /// Gives the loggers a picture. Only rank 0's are kept, and none from the sanity check.
    pub fn log_image(&mut self, name: &str, image: Image) {
        if self.rank == 0 && !self.sanity_checking {
            self.images.push((name.to_owned(), image));
        }
    }

    /// Says in `on_fit_start` that `reader` will monitor a metric. The run then fails after its
    /// first step unless that step or the sanity check has logged it, or it is
    /// [expected](Self::expect_metric).
    pub fn require_metric(&mut self, name: &str, reader: &str) {
        self.required_metrics.push((name.to_owned(), reader.to_owned()));
    }

    /// Promises in `on_fit_start` a monitored metric that is first logged after the first step.
    pub fn expect_metric(&mut self, name: &str) {
        self.expected_metrics.insert(name.to_owned());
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

    /// Has a checkpoint taken at the next step boundary, and written in the background. It is on
    /// disk by `on_fit_end`.
    pub fn request_checkpoint(&mut self, path: impl Into<PathBuf>) {
        self.requests.save.push((Contents::Everything, path.into()));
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

    /// The checkpoint that this fit went on from. It is set after `on_fit_start`.
    pub fn resumed_from(&self) -> Option<&Path> {
        self.resumed_from.as_deref()
    }

    /// What the runner was asked to do.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// How long the stage had run, over all its starts, at the last step boundary,
    /// by rank 0's clock. It is the same on
    /// every rank, so they all decide alike by it.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// How long this rank has waited for the current step's training batches.
    pub fn loader_wait(&self) -> Duration {
        self.loader_wait
    }

    /// How many steps the run will take unless it is stopped: Lightning's
    /// `estimated_stepping_batches`.
    pub fn planned_steps(&self) -> Option<u64> {
        self.steps
    }

    /// The samples in the current micro-batch.
    pub fn batch_size(&self) -> usize {
        self.ledger.samples
    }

    /// Which of several evaluation sources the current batch is from.
    pub fn dataloader_idx(&self) -> usize {
        self.ledger.source.unwrap_or(0)
    }

    /// The length of the last applied update's gradient, unscaled and before clipping.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.gradient_norm
    }

    /// How many epochs the run will take unless it is stopped.
    pub fn planned_epochs(&self) -> Option<u64> {
        self.epochs
    }

    /// The current batch's place among this rank's in this training or validation epoch.
    pub fn batch_idx(&self) -> usize {
        self.batch_idx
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

    /// The first optimizer's rates at the latest update attempted; from `on_before_optimizer_step`,
    /// at the coming one.
    pub fn rates(&self) -> Option<Rates> {
        self.updaters.first()?.rates().next()
    }

    /// The type that autocast sets for steps. Hooks run without it.
    pub fn compute_dtype(&self) -> FloatDType {
        self.precision.compute_dtype()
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
