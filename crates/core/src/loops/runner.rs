mod loading;

use std::path::PathBuf;

use burn::tensor::{Device, FloatDType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::options::FitOptions;
use crate::api::weights::{for_training, note_drawn};
use crate::base::panic::guarded;
use crate::persist::starting_weights::StartingWeights;
use crate::report::logger::Loggers;
use crate::sharding::{GatheredParams, Sharding, ShardingOptions, copy_to_rank_zero};
use crate::{
    AnyTensor, Callback, FullPrecision, Logger, Precision, Progress, Ranks, Result, Task, Weights,
    ensure,
};

type Prepare<T> = Box<dyn Fn(&mut T) -> Result<()>>;
type Release<T> = Box<dyn Fn(&mut T, bool) -> bool>;

/// One rank's loops, with the parts that they run over.
pub struct Runner<T> {
    /// The loops' settings.
    pub options: FitOptions,
    /// Where this rank computes.
    pub device: Device,
    /// The compute type and the loss scale.
    pub precision: Box<dyn Precision>,
    /// The other ranks.
    pub ranks: Ranks,
    /// Called in this order.
    pub callbacks: Vec<Box<dyn Callback<T>>>,
    /// Called after a start hook that has a body. It may have replaced parameters, as `Param::map`
    /// does, and the new ones lack what the precision had attached.
    #[doc(hidden)]
    pub prepare_again: Option<Prepare<T>>,
    /// Called before a start hook, with whether that is `setup`, so that the hook can attach LoRA
    /// adapters. It returns whether it has released the task, which is then prepared again.
    #[doc(hidden)]
    pub release: Option<Release<T>>,
    pub(super) loggers: Loggers,
    /// Where the last fit ended, which later rows of metrics are logged at.
    pub(super) progress: Progress,
    /// The fits so far that kept checkpoints to resume from.
    pub(super) fits: u32,
    /// It is set while the task holds shards.
    pub(super) sharding: Option<Sharding>,
    /// The lazy parameters that the last sharded stage left in its task.
    left_in_task: Option<GatheredParams>,
    /// The checkpoint that the next stage is to evaluate.
    requested_checkpoint: Option<PathBuf>,
    /// The starting weights of the sharded parameters, noted while each was whole.
    pub(super) sharded_starting_weights: StartingWeights,
}

impl<T: Task> Runner<T> {
    /// One rank in `f32`, with no callbacks or loggers.
    pub fn new(device: &Device) -> Self {
        Self {
            options: FitOptions::default(),
            device: if device.is_autodiff() { device.clone() } else { device.clone().autodiff() },
            precision: Box::new(FullPrecision),
            ranks: Ranks::default(),
            callbacks: Vec::new(),
            prepare_again: None,
            release: None,
            loggers: Loggers::default(),
            progress: Progress::default(),
            fits: 0,
            sharding: None,
            left_in_task: None,
            requested_checkpoint: None,
            sharded_starting_weights: StartingWeights::default(),
        }
    }

    /// Adds a logger, which rank 0 alone calls.
    pub fn add_logger(&mut self, logger: Box<dyn Logger>) {
        self.loggers.add(logger);
    }

    /// Moves `task` to the device. Burn draws a parameter's values at its first use, so any that
    /// are still to be drawn are drawn now, from the run's seed. Each stage begins with this.
    pub fn place(&self, task: &mut T) {
        self.device.seed(self.options.seed.derive("weights", 0).0);
        Weights::of(task);
        *task = for_training(task.clone().fork(&self.device));
    }

    /// Runs `work` on the task once that is [placed](Self::place). Under `shard_parameters` the task
    /// holds shards meanwhile, and afterwards parameters that gather at their first use.
    #[doc(hidden)]
    pub fn with_placed<R>(
        &mut self,
        task: &mut T,
        work: impl FnOnce(&mut Self, &mut T) -> Result<R>,
    ) -> Result<R> {
        self.placed(task, self.options.resume.is_some(), work)
    }

    /// As [`with_placed`](Self::with_placed), without noting the weights that a fit would start from.
    #[doc(hidden)]
    pub fn with_placed_for_evaluation<R>(
        &mut self,
        task: &mut T,
        work: impl FnOnce(&mut Self, &mut T) -> Result<R>,
    ) -> Result<R> {
        self.placed(task, false, work)
    }

    /// Runs `work` on rank 0 with a whole copy of the task, on the CPU and in evaluation mode, and gives
    /// every rank its result. Every rank calls it. Sharded weights are gathered one at a time, so only
    /// rank 0's host needs room for the model.
    pub fn with_whole_model<R: Serialize + DeserializeOwned>(
        &self,
        task: &T,
        work: impl FnOnce(&T) -> Result<R>,
    ) -> Result<R> {
        let outcome = guarded(|| {
            let whole = copy_to_rank_zero(task, self.left_in_task.as_ref(), &self.ranks)?;
            self.ranks.on_rank_zero(|| guarded(|| work(&whole.expect("rank 0 keeps the copy"))))
        });
        outcome.map_err(|error| self.ranks.abort(error))
    }

    fn placed<R>(
        &mut self,
        task: &mut T,
        notes_weights: bool,
        work: impl FnOnce(&mut Self, &mut T) -> Result<R>,
    ) -> Result<R> {
        note_drawn(task);
        let divides =
            self.options.shard_parameters && self.ranks.world_size() > 1 && self.sharding.is_none();
        if divides {
            self.sharding =
                Some(self.divide(task, notes_weights).map_err(|error| self.ranks.abort(error))?);
        }
        self.place(task);
        let outcome = work(self, task);
        // A stage that failed early leaves no request to the next one.
        self.requested_checkpoint = None;
        let Some(sharding) = self.sharding.take_if(|_| divides) else { return outcome };
        let left = sharding.leave(task).map(|params| self.left_in_task = Some(params));
        outcome.and_then(|value| left.map(|()| value).map_err(|error| self.ranks.abort(error)))
    }

    /// The tuner's trials train copies of the task.
    pub(super) fn check_is_whole(&self) -> Result<()> {
        ensure!(
            !self.options.shard_parameters || self.ranks.world_size() == 1,
            "the tuner can't train a model under shard_parameters"
        );
        Ok(())
    }

    fn divide(&mut self, task: &mut T, notes_weights: bool) -> Result<Sharding> {
        let options = ShardingOptions {
            group_size: self.options.shard_group_size,
            bf16_gradients: self.options.bf16_gradients,
        };
        self.device.seed(self.options.seed.derive("weights", 0).0);
        let is_first = self.ranks.rank() == 0;
        // An unsharded run notes its weights once the precision has converted them.
        let is_rounded = self.precision.name() == "bf16-true";
        let summaries = &mut self.sharded_starting_weights;
        *summaries = StartingWeights::default();
        let mut observe = |path: &str, whole: &AnyTensor| match (is_first, is_rounded) {
            (true, true) => summaries.add(path, &whole.clone().cast(FloatDType::BF16)),
            (true, false) => summaries.add(path, whole),
            (false, _) => Ok(()),
        };
        Sharding::divide(
            task,
            &self.ranks,
            options,
            &self.device,
            self.left_in_task.take(),
            if notes_weights { Some(&mut observe) } else { None },
        )
    }
}
