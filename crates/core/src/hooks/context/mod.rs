mod logging;
mod manual;
mod requests;
mod status;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use burn::module::Module;
use burn::tensor::{Device, FloatDType, Shape, Tensor};
use serde::{Deserialize, Serialize};

use crate::base::panic::catch_panic;
use crate::persist::loop_state::Stop;
use crate::persist::ownership::Ownership;
use crate::persist::writer::FileRequests;
use crate::report::logger::Media;
use crate::report::metrics::{MetricBuffer, Period};
use crate::step::Stepper;
use crate::{Metrics, Precision, Progress, Ranks, Result, Seed, Stage, ensure};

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
    /// The type of the running step's tensors. It is `None` in a hook.
    pub step_dtype: Option<FloatDType>,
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
    /// In the trial of `training_step` before a fit: the losses that a manual step has given to
    /// `backward`. It is `None` in a real step.
    pub probed_losses: Option<Vec<Tensor<1>>>,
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
                step_dtype: None,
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
        self.check_all_ranks_are_here()?;
        let Some(sharding) = &self.stepper.sharding else { return Ok(work(task)) };
        self.outbox.communicates.set(true);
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
}
