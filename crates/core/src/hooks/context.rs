use std::collections::{BTreeMap, BTreeSet};
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::time::Duration;

use burn::module::Module;
use burn::tensor::{Device, FloatDType, Shape, Tensor};
use serde::{Deserialize, Serialize};

use crate::base::panic::catch_panic;
use crate::persist::checkpoint::Contents;
use crate::persist::loop_state::Stop;
use crate::persist::ownership::Ownership;
use crate::persist::writer::FileRequests;
use crate::report::logger::Media;
use crate::report::metrics::{MetricBuffer, Period, Scope};
use crate::step::Stepper;
use crate::{
    Error, FileOwner, Histogram, Image, Logged, MetricValue, Metrics, Precision, Progress, Ranks,
    Rates, Result, Seed, Stage, ensure,
};

/// What steps and hooks see of a run, and how they log and make requests.
///
/// Ranks needn't make the same calls.
pub struct Context {
    pub(crate) run: RunInfo,
    pub(crate) position: Position,
    pub(crate) stepper: Stepper,
    pub(crate) metrics: MetricBuffer,
    pub(crate) outbox: Outbox,
    pub(crate) files: Ownership,
}

/// What holds for a whole stage.
pub(crate) struct RunInfo {
    pub stage: Stage,
    pub ranks: Ranks,
    pub device: Device,
    pub log_dir: PathBuf,
    pub checkpoint_dir: PathBuf,
    pub resumed_from: Option<PathBuf>,
    /// The step that it started or resumed at.
    pub first_step: u64,
    pub planned_epochs: Option<u64>,
    pub planned_steps: Option<u64>,
    pub validates_once_an_epoch: bool,
}

/// Where the loop is.
pub(crate) struct Position {
    pub progress: Progress,
    pub elapsed: Duration,
    pub loader_wait: Duration,
    pub seed: Seed,
    pub batch_idx: usize,
    pub batch_count: Option<usize>,
    pub batch_size: usize,
    pub loss: Option<Tensor<1>>,
    pub sanity_checking: bool,
    /// What this rank is doing, and whether all ranks are sure to do it too.
    pub(super) operation: (&'static str, bool),
}

/// What hooks have left for the loop.
#[derive(Default)]
pub(crate) struct Outbox {
    pub requests: Requests,
    pub media: Vec<(String, Media)>,
    /// Monitored names, each with what monitors it.
    pub required_metrics: Vec<(String, String)>,
    pub expected_metrics: BTreeSet<String>,
    pub best_checkpoint: Option<(PathBuf, Option<f64>)>,
    /// The address and size of whoever last ran a hook's default, empty body.
    pub ran_default_hook: Option<(usize, usize)>,
    /// Whether a hook has ever taken the collectives.
    pub communicates: std::cell::Cell<bool>,
    /// Whether something has been read or asked for that a replay of the step would miss.
    pub depends_on_position: std::cell::Cell<bool>,
}

/// What a rank has asked for since the ranks last agreed.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Requests {
    pub stop: Option<Stop>,
    pub files: FileRequests,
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
            stepper: Stepper::new(precision, &ranks),
            metrics: MetricBuffer::new(ranks.world_size()),
            run: RunInfo {
                stage,
                ranks,
                device,
                log_dir: PathBuf::new(),
                checkpoint_dir: PathBuf::new(),
                resumed_from: None,
                first_step: 0,
                planned_epochs: None,
                planned_steps: None,
                validates_once_an_epoch: true,
            },
            position: Position {
                progress: Progress::default(),
                elapsed: Duration::ZERO,
                loader_wait: Duration::ZERO,
                seed,
                batch_idx: 0,
                batch_count: None,
                batch_size: 0,
                loss: None,
                sanity_checking: false,
                operation: ("", false),
            },
            outbox: Outbox::default(),
            files: Ownership::new(),
        }
    }

    /// Tells the watchdog that this rank has come to `operation`.
    pub(crate) fn enter(&mut self, operation: &'static str, on_all_ranks: bool) {
        self.position.operation = (operation, on_all_ranks);
        self.run.ranks.note(self.progress().global_step, operation);
    }

    /// Reduces a period's metrics so far over all ranks, and returns those for the loggers.
    pub(crate) fn reduce(&mut self, period: Period) -> Result<Metrics> {
        self.metrics.reduce(period, self.position.progress.global_step, &self.run.ranks)
    }

    /// The collectives, in a hook that all ranks reach. Steps and the hooks around a batch aren't
    /// such, since ranks can have different numbers of batches.
    #[track_caller]
    pub fn ranks(&self) -> Result<&Ranks> {
        self.check_all_ranks_are_here()?;
        self.outbox.communicates.set(true);
        Ok(&self.run.ranks)
    }

    /// Runs `work` on the task with its whole weights, as a step has them, in a hook that all ranks
    /// reach. Under `shard_parameters` a hook otherwise sees shards. All ranks must call it, though each
    /// may do something else or nothing.
    #[track_caller]
    pub fn with_whole_weights<T: Module, R>(
        &self,
        task: &mut T,
        work: impl FnOnce(&T) -> R,
    ) -> Result<R> {
        self.ranks()?;
        let Some(sharding) = &self.stepper.sharding else { return Ok(work(task)) };
        let value = sharding.step(task, false, |task| catch_panic(|| work(task)));
        sharding.serve(task)?;
        value?
    }

    /// The shape of a weight, if the task holds only a shard of it.
    pub(crate) fn whole_shape(&self, path: &str) -> Option<&Shape> {
        self.stepper.sharding.as_ref()?.table.whole_shape(path)
    }

    #[track_caller]
    fn check_all_ranks_are_here(&self) -> Result<()> {
        let (operation, on_all_ranks) = self.position.operation;
        ensure!(
            on_all_ranks,
            "not every rank reaches {operation}, so it can't communicate; use log, on_step_end or a hook at an epoch's end"
        );
        Ok(())
    }

    /// Adds the gradient of `loss` to that of a [manual](crate::Optimization::manual) optimizer.
    /// Burn's graph is spent by it, so detach what another loss needs.
    #[track_caller]
    pub fn backward(
        &mut self,
        task: &impl Module,
        optimizer: &str,
        loss: &Tensor<1>,
    ) -> Result<()> {
        let caller = Location::caller();
        let mut attempt = || {
            let optimizer = self.manual_optimizer(optimizer)?;
            let loss = (self.stepper.check_loss(loss.clone())?, self.metrics.weight);
            let no_scope = nilas_kernels::compile::Scope::default();
            self.stepper.backward(
                task,
                optimizer,
                loss,
                (false, no_scope),
                &mut self.position.progress,
            )
        };
        attempt().map_err(|error| error.at(caller))
    }

    /// Applies a [manual](crate::Optimization::manual) optimizer's gradient, averaged over its
    /// samples on all ranks, and clears it. A rank that doesn't ask for the step still joins it.
    #[track_caller]
    pub fn step(&mut self, task: &mut impl Module, optimizer: &str) -> Result<()> {
        let caller = Location::caller();
        let optimizer = self.manual_optimizer(optimizer).map_err(|error| error.at(caller))?;
        let outcome =
            self.stepper.join_manual_updates(task, Some(optimizer), &mut self.position.progress);
        outcome.map_err(|error| error.at(caller))
    }

    fn manual_optimizer(&self, name: &str) -> Result<usize> {
        ensure!(
            self.stepper.is_manual(),
            "backward and step need Optimization::manual in configure_optimizers"
        );
        ensure!(
            self.metrics.scope == Scope::TrainBatch && self.position.loss.is_none(),
            "backward and step belong in training_step"
        );
        let names = || self.stepper.updaters().iter().map(|updater| updater.member.name.as_str());
        names().position(|known| known == name).ok_or_else(|| {
            let names: Vec<_> = names().collect();
            Error::invalid(format!("there is no optimizer {name:?}; there are {names:?}"))
        })
    }

    /// Has the current micro-batch count for this much in place of its number of samples: in the
    /// gradient, over accumulation and ranks, and in the means that it logs. Give it the number of
    /// tokens that the loss is a mean over. A batch of weight 0 gets no backward pass.
    ///
    /// Call it in the step, and with manual optimization before [`backward`](Self::backward).
    pub fn set_batch_weight(&mut self, weight: usize) {
        self.metrics.set_weight(weight);
        self.stepper.rounds.set_weight(weight);
    }

    /// Records a number, a tensor of one value or one of the [`metrics`](crate::metrics), without
    /// waiting for the device.
    ///
    /// Values are reduced by name over all ranks. Those of training steps are written every
    /// `log_every_n_steps`; all others once an epoch, as a mean weighted by batch size. The result
    /// takes options: `context.log("loss", &loss).prog_bar(true)`. A run can have 10,000 names.
    pub fn log(&mut self, name: &str, value: impl Into<MetricValue>) -> &mut Logged {
        self.metrics.log(name, value.into())
    }

    /// Gives the loggers a picture. Only rank 0's are kept, and none from the sanity check.
    pub fn log_image(&mut self, name: &str, image: Image) {
        self.log_media(name, Media::Image(image));
    }

    /// Gives rank 0's text, such as a model's answer, to TensorBoard and MLflow.
    pub fn log_text(&mut self, name: &str, text: impl Into<String>) {
        self.log_media(name, Media::Text(text.into()));
    }

    /// Gives rank 0's histogram to TensorBoard and MLflow.
    pub fn log_histogram(&mut self, name: &str, histogram: Histogram) {
        self.log_media(name, Media::Histogram(histogram));
    }

    fn log_media(&mut self, name: &str, media: Media) {
        self.outbox.depends_on_position.set(true);
        if self.rank() == 0 && !self.sanity_checking() {
            self.outbox.media.push((name.to_owned(), media));
        }
    }

    /// Says in `on_fit_start` that `reader` will monitor a metric. The run then fails after its
    /// first step unless that step or the sanity check has logged it, or it is
    /// [expected](Self::expect_metric).
    pub fn require_metric(&mut self, name: &str, reader: &str) {
        self.outbox.required_metrics.push((name.to_owned(), reader.to_owned()));
    }

    /// Promises in `on_fit_start` a monitored metric that is first logged after the first step.
    pub fn expect_metric(&mut self, name: &str) {
        self.outbox.expected_metrics.insert(name.to_owned());
    }

    /// The latest reduced value of each metric, the same on every rank. After an epoch, that of a
    /// training step's metric is its mean over the epoch.
    pub fn metrics(&self) -> &Metrics {
        self.outbox.depends_on_position.set(true);
        &self.metrics.reduced
    }

    /// The `global_step` that a metric's latest value is of. An earlier one means that the weights
    /// have changed since.
    pub fn metric_step(&self, name: &str) -> Option<u64> {
        self.outbox.depends_on_position.set(true);
        self.metrics.reduced_at.get(name).copied()
    }

    /// In `on_step_end`, on all ranks: brings [`metrics`](Self::metrics) up to date with this step's
    /// values, as otherwise happens every `log_every_n_steps`. It waits for the device.
    #[track_caller]
    pub fn reduce_step_metrics(&mut self) -> Result<()> {
        self.check_all_ranks_are_here()?;
        self.metrics.check()?;
        self.reduce(Period::Step).map(drop)
    }

    /// The latest values that were logged for the progress bar. A training step's are this rank's own.
    pub fn progress_bar_metrics(&self) -> &BTreeMap<String, f64> {
        self.outbox.depends_on_position.set(true);
        &self.metrics.shown
    }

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

    /// The seed of the current micro-batch. It depends on the run's seed, the epoch and the
    /// micro-batch's number alone. Burn's generator is seeded from it before each step. The hooks
    /// around a fit's epochs and validations each have one of their own, the same on every rank.
    pub fn seed(&self) -> Seed {
        self.outbox.depends_on_position.set(true);
        self.position.seed
    }

    /// How far the run has come.
    pub fn progress(&self) -> &Progress {
        self.outbox.depends_on_position.set(true);
        &self.position.progress
    }

    /// The checkpoint that this fit went on from. It is set after `on_fit_start`.
    pub fn resumed_from(&self) -> Option<&Path> {
        self.run.resumed_from.as_deref()
    }

    /// What the runner was asked to do.
    pub fn stage(&self) -> Stage {
        self.run.stage
    }

    /// How long the stage had run, over all its starts, at the last step boundary. It is by rank 0's
    /// clock, so all ranks decide alike by it.
    pub fn elapsed(&self) -> Duration {
        self.outbox.depends_on_position.set(true);
        self.position.elapsed
    }

    /// How long this rank has waited for the current step's training batches.
    pub fn loader_wait(&self) -> Duration {
        self.outbox.depends_on_position.set(true);
        self.position.loader_wait
    }

    /// How many steps the run will take unless it is stopped: Lightning's
    /// `estimated_stepping_batches`.
    pub fn planned_steps(&self) -> Option<u64> {
        self.run.planned_steps
    }

    /// How many epochs the run will take unless it is stopped.
    pub fn planned_epochs(&self) -> Option<u64> {
        self.run.planned_epochs
    }

    /// Whether each epoch is validated once, at its end, or else none is. Monitors then check at
    /// the end of the epoch, and otherwise after each validation.
    pub fn validates_once_an_epoch(&self) -> bool {
        self.run.validates_once_an_epoch
    }

    /// The samples in the current micro-batch.
    pub fn batch_size(&self) -> usize {
        self.position.batch_size
    }

    /// Which of several evaluation sources the current batch is from.
    pub fn dataloader_idx(&self) -> usize {
        self.metrics.source.unwrap_or(0)
    }

    /// The length of the last applied update's gradient, unscaled and before clipping.
    pub fn gradient_norm(&self) -> Option<f64> {
        self.outbox.depends_on_position.set(true);
        self.stepper.gradient_norm()
    }

    /// The current batch's place among this rank's in this training or validation epoch.
    pub fn batch_idx(&self) -> usize {
        self.outbox.depends_on_position.set(true);
        self.position.batch_idx
    }

    /// How many batches this rank has in this training or validation epoch, if that is known.
    pub fn batch_count(&self) -> Option<usize> {
        self.outbox.depends_on_position.set(true);
        self.position.batch_count
    }

    /// Whether the validation under way is the sanity check.
    pub fn sanity_checking(&self) -> bool {
        self.position.sanity_checking
    }

    /// The current micro-batch's unscaled loss, from `on_before_backward` to `on_train_batch_end`.
    pub fn loss(&self) -> Option<&Tensor<1>> {
        self.position.loss.as_ref()
    }

    /// The first optimizer's rates at the latest update attempted; from `on_before_optimizer_step`,
    /// at the coming one.
    pub fn rates(&self) -> Option<Rates> {
        self.outbox.depends_on_position.set(true);
        self.stepper.updaters().first()?.rates().next()
    }

    /// As [`rates`](Self::rates), for each optimizer by its name: its main rates, then each group's.
    pub fn all_rates(&self) -> Vec<(String, Vec<Rates>)> {
        self.outbox.depends_on_position.set(true);
        let updaters = self.stepper.updaters().iter();
        updaters.map(|updater| (updater.member.name.clone(), updater.rates().collect())).collect()
    }

    /// The type that autocast sets for steps. Hooks run without it.
    pub fn compute_dtype(&self) -> FloatDType {
        self.stepper.precision().compute_dtype()
    }

    /// The loss scale of the latest backward pass.
    pub fn loss_scale(&self) -> f32 {
        self.outbox.depends_on_position.set(true);
        self.stepper.loss_scale()
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.run.ranks.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.run.ranks.world_size()
    }

    /// Where this rank computes. It has autodiff, except during validation.
    pub fn device(&self) -> &Device {
        &self.run.device
    }

    /// The first logger's folder, or else `default_root_dir`.
    pub fn log_dir(&self) -> &Path {
        &self.run.log_dir
    }

    /// The `checkpoint_dir` setting, or else the log folder's `checkpoints`.
    pub fn checkpoint_dir(&self) -> &Path {
        &self.run.checkpoint_dir
    }
}
