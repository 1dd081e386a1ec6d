//! The state of one stage.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::tensor::FloatDType;

use nilas_kernels::compile::{Access, Replayer, Scope};

use super::plan::{Extent, Plan};
use super::runner::Runner;
use crate::AnyTensor;
use crate::api::batches::Heartbeat;
use crate::api::bookmark::Bookmarks;
use crate::api::weights::Switches;
use crate::base::random::seed_device;
use crate::base::redact::recordable;
use crate::persist::checkpoint::{Contents, Entries, Snapshot};
use crate::persist::decision::Position;
use crate::persist::format_1::Keys;
use crate::persist::frozen::Fingerprints;
use crate::persist::loop_state::{LoopState, Phase, Sizes, Stop};
use crate::persist::signals::SignalListener;
use crate::persist::writer::{FileRequests, PartWriter, Writer};
use crate::report::metrics::Entry;
use crate::sharding::Sharding;
use crate::{
    BatchSource, Compile, Context, Effect, Error, Metrics, Progress, Result, Seed, Share, Stage,
    Task,
};
use burn::tensor::Shape;

pub(super) type Source<'a, T> = &'a mut dyn BatchSource<Batch = <T as Task>::Batch>;

pub(super) struct Run<'a, T> {
    /// Its precision is with the context's stepper.
    pub runner: &'a mut Runner<T>,
    pub task: &'a mut T,
    pub context: Context,
    pub plan: Plan,
    pub course: Course,
    pub saving: Saving,
    pub listeners: Listeners,
    pub replay: Replay,
    /// An error that is held back until the run has been saved.
    pub failure: Option<Error>,
}

/// How the fit has gone so far.
pub(super) struct Course {
    pub phase: Phase,
    /// Set once the ranks have agreed to stop.
    pub stop: Option<Stop>,
    /// The step and the time of the last validation.
    pub validated: (Option<u64>, Duration),
    pub started: Instant,
    /// How long it had run before it was resumed.
    pub earlier_time: Duration,
    /// The sizes that it had then.
    pub inherited: Option<Sizes>,
    /// Whether hooks have begun.
    pub is_set_up: bool,
    /// Whether a training step has been compiled, and is of a kind that replay covers.
    pub can_replay: bool,
    pub bookmarks: Bookmarks,
    /// What has been warned of, so that it is said once.
    pub warned: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Saving {
    pub keys: Keys,
    pub writer: Writer,
    pub unpublished: Option<Unpublished>,
    /// On every rank, if the run keeps checkpoints to resume from.
    pub signals: Option<SignalListener>,
    /// The step and the time of the latest of those.
    pub latest: (u64, Duration),
    /// During a validation or an epoch's end: the run as it was before, to be saved if that breaks off.
    pub restore_point: Option<RestorePoint>,
    /// The run as it was when it stopped within an epoch, which a longer one goes on from.
    pub before_stop: Option<RestorePoint>,
    /// On rank 0, if frozen weights aren't saved: the weights that the program supplied.
    pub first_weights: Fingerprints,
    /// For each state, the most nulls with which it has been seen to come back.
    pub checked_nulls: BTreeMap<String, usize>,
}

/// All of a run at a step boundary but its optimizers' tensors, which only steps change.
#[derive(Clone)]
pub(super) struct RestorePoint {
    pub progress: Progress,
    /// With this rank's metrics alone.
    pub state: LoopState,
    /// Whether `state` has the loggers' marks. Taking them syncs files, so it is put off.
    pub has_marks: bool,
    pub weights: Entries,
    /// Those of the precision, the schedules, the callbacks and the task.
    pub parts: Entries,
    /// The one of them that holds other weights.
    pub averaged: Option<String>,
}

/// What is known of `training_step`, under `compile = "replay"`.
#[derive(Default)]
pub(super) struct Replay {
    pub replayer: Replayer<Notes>,
    /// Those that the step was recorded with.
    pub switches: Switches,
    /// Whether the user's other code has had the task since the last `training_step`.
    pub access: Option<Access>,
    /// How many steps in a row have been traced.
    pub traces_in_a_row: u32,
}

/// What a step does on the host that its replays do again.
#[derive(PartialEq)]
pub(super) struct Notes {
    pub logged: Vec<Entry>,
    pub batch_weight: Option<usize>,
}

/// Which hooks anyone has given a body, as far as is known. Each is assumed until it has been called.
pub(super) struct Listeners {
    pub update_applied: bool,
    pub before_optimizer_step: bool,
    /// Those whose `on_train_epoch_start` has a body, and who keep no state.
    pub stateless_epoch_hooks: Vec<String>,
}

impl<'a, T: Task> Run<'a, T> {
    pub fn new(runner: &'a mut Runner<T>, task: &'a mut T, context: Context) -> Self {
        Self {
            runner,
            task,
            context,
            plan: Plan::default(),
            course: Course {
                bookmarks: Bookmarks::default(),
                phase: Phase::BeforeEpoch,
                stop: None,
                validated: Default::default(),
                started: Instant::now(),
                earlier_time: Duration::ZERO,
                inherited: None,
                is_set_up: false,
                can_replay: false,
                warned: BTreeSet::new(),
            },
            saving: Saving::default(),
            listeners: Listeners {
                update_applied: true,
                before_optimizer_step: true,
                stateless_epoch_hooks: Vec::new(),
            },
            replay: Replay::default(),
            failure: None,
        }
    }

    fn position(&self) -> Position {
        let progress = self.context.progress();
        Position {
            epochs: progress.epoch,
            steps: progress.global_step,
            elapsed: self.context.elapsed(),
        }
    }

    /// Whether no further step is made.
    pub fn is_over(&self) -> bool {
        self.plan.limits.are_reached(self.position(), self.course.stop.is_some())
    }

    /// Why it stops before its limits, if it is to.
    pub fn reason_to_stop(&self) -> Option<String> {
        let limits = &self.plan.limits;
        match (&self.course.stop, limits.max_time) {
            (Some(stop), _) => Some(stop.reason.clone()),
            (None, Some(limit)) if limits.is_late(self.position()) => {
                Some(format!("max_time ({limit:?}) has passed"))
            }
            (None, _) => None,
        }
    }

    /// Whether a signal or a failure has the run saved. Past the last checkpoint, the weights may be
    /// an average that training can't go on from.
    pub fn can_resume(&self) -> bool {
        self.saving.signals.is_some() && self.course.phase != Phase::Closing
    }

    pub fn sharding(&self) -> Option<&Sharding> {
        self.context.stepper.sharding.as_ref()
    }

    /// Whether the task holds only a shard of this weight.
    pub fn is_sharded(&self, path: &str) -> bool {
        self.sharding().is_some_and(|sharding| sharding.has(path))
    }

    /// The shape of a weight, of which the task may hold a shard.
    pub fn whole_shape(&self, path: &str, weight: &AnyTensor) -> Shape {
        self.sharding()
            .and_then(|sharding| sharding.table.whole_shape(path))
            .cloned()
            .unwrap_or_else(|| weight.shape())
    }

    /// After this rank's steps, and before it communicates: sends the others the shards that theirs need.
    pub fn serve_other_ranks(&mut self) -> Result<()> {
        self.sharding().map_or(Ok(()), |sharding| sharding.serve(self.task))
    }

    /// Whether this rank has any tensors to put in a checkpoint.
    pub fn saves_tensors(&self) -> bool {
        self.context.rank() == 0 || self.sharding().is_some()
    }

    /// Whether the run is set up to write any checkpoints.
    pub fn saves(&self) -> bool {
        let mut effects = self.runner.callbacks.iter().map(|callback| callback.effect());
        self.runner.options.resume.is_some()
            || effects.any(|effect| matches!(effect, Effect::Saving(_)))
    }

    /// Holds an error back until the next step boundary, if the run can be saved there.
    pub fn defer(&mut self, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) if self.can_resume() => {
                self.context.metrics.discard_unchecked();
                self.failure.get_or_insert(error);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Starts compiling what this thread queues, if steps are compiled.
    pub fn compile_scope(&mut self) -> Result<Scope> {
        if self.runner.options.compile == Compile::Off
            || self.context.compute_dtype() == FloatDType::F64
        {
            return Ok(Scope::uncompiled(self.context.device())?);
        }
        Ok(Scope::begin(self.context.device())?)
    }

    /// Whether the next `training_step` is to be replayed, or traced for that. The first isn't, so
    /// that it is known by then whether this device's steps are compiled.
    pub fn replays(&self) -> bool {
        self.runner.options.compile == Compile::Replay
            && self.course.can_replay
            && !self.replay.replayer.has_given_up()
    }

    /// The program's settings, with the task's own hyperparameters over them. Logs, checkpoints and
    /// the run's key all take them from here, so credentials are redacted here.
    pub fn hyperparameters(&self) -> serde_json::Value {
        let own = self.task.hyperparameters();
        let Some(mut all) = self.runner.options.settings.clone() else { return recordable(own) };
        match own {
            serde_json::Value::Object(fields) => all.extend(fields),
            serde_json::Value::Null => {}
            other => drop(all.insert("task".into(), other)),
        }
        recordable(all.into())
    }

    fn wants_order(&self) -> bool {
        match self.context.stage() {
            Stage::Fit => self.runner.options.overfit_batches.is_some(),
            stage => stage == Stage::Predict,
        }
    }

    /// This rank's part of the current epoch of one of the `sources`, from the micro-batch numbered `start`.
    pub fn share(&self, (sources, index): (&str, usize), extent: Extent, start: usize) -> Share {
        let context = &self.context;
        let seed = self.runner.options.seed.derive(sources, index as u64);
        let ranks = context.world_size();
        let mut share = Share::new(seed, context.progress().epoch, context.device())
            .of_rank(context.rank(), ranks);
        share.first += start.saturating_sub(context.rank()).div_ceil(ranks) * ranks;
        share.end = extent.end;
        share.in_order = self.wants_order();
        if context.compute_dtype() == FloatDType::F64 {
            share.float_dtype = FloatDType::F64;
        }
        share.began_in_format_1 = context.files.began_in_format_1;
        let all_ranks = context.run.ranks.clone();
        let step = context.progress().global_step;
        share.heartbeat =
            Heartbeat(Some(Arc::new(move || all_ranks.note(step, "the wait for a batch"))));
        share
    }

    /// Tells hooks how many batches this rank has in `extent`, and that `start` of all ranks' are done.
    pub fn begin_batches(&mut self, extent: Extent, start: usize) {
        let ranks = self.context.world_size();
        let own = |count: usize| count.saturating_sub(self.context.rank()).div_ceil(ranks);
        self.context.position.batch_count = extent.count().map(own);
        self.context.position.batch_idx = start / ranks;
    }

    /// Makes the micro-batch of this `number` the current one.
    pub fn begin_batch(&mut self, share: &Share, number: usize, samples: usize) {
        self.set_seed(share.seed.derive("step", number as u64));
        self.context.position.batch_idx = number / share.stride;
        self.context.position.batch_size = samples;
        self.context.metrics.begin_batch(samples);
        self.context.metrics.expect_batches(self.plan.batches_left(&self.context, number));
        self.context.stepper.rounds.set_weight(samples);
    }

    /// Gives what follows draws that depend on `purpose` and the run's position alone, and not on
    /// what was drawn before, which a resumed run hasn't drawn.
    pub fn seed_by_position(&mut self, purpose: &str) {
        let Progress { epoch, global_step, .. } = *self.context.progress();
        self.set_seed(self.runner.options.seed.derive(purpose, epoch).derive("step", global_step));
    }

    pub fn set_seed(&mut self, seed: Seed) {
        self.context.position.seed = seed;
        seed_device(self.context.device(), seed.derive("device", 0));
    }

    /// Has the loggers' marks taken for the restore point, if it has none.
    pub fn mark_restore_point(&mut self) {
        if let Some(point) = self.saving.restore_point.as_mut().filter(|point| !point.has_marks) {
            point.state.log_marks = self.runner.loggers.marks();
            point.has_marks = true;
        }
    }

    pub fn write_metrics(&mut self, row: &Metrics) -> Result<()> {
        if row.is_empty() {
            return Ok(());
        }
        self.mark_restore_point();
        let progress = self.context.progress();
        self.runner.loggers.log(progress.epoch, progress.global_step.saturating_sub(1), row);
        self.check_loggers()
    }

    pub fn check_loggers(&mut self) -> Result<()> {
        let failure = self.runner.loggers.take_failure();
        self.defer(failure.map_or(Ok(()), Err))
    }
}

/// A sharded checkpoint whose parts are being written.
pub(super) struct Unpublished {
    pub parts: PartWriter,
    /// Those of all ranks.
    pub part_paths: Vec<PathBuf>,
    /// On rank 0.
    pub snapshots: Vec<(Contents, Snapshot)>,
    pub files: FileRequests,
    pub is_resumable: bool,
}
