use burn::tensor::Device;

use super::options::FitOptions;
use crate::api::sharding::{Loan, Sharding};
use crate::api::weights::for_training;
use crate::persist::starting_weights::StartingWeights;
use crate::report::logger::Loggers;
use crate::{
    AnyTensor, Callback, FullPrecision, Logger, Precision, Progress, Ranks, Result, Task, Weights,
    ensure,
};

type Prepare<T> = Box<dyn Fn(&mut T) -> Result<()>>;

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
    pub(super) loggers: Loggers,
    /// Where the last fit ended, which later rows of metrics are logged at.
    pub(super) progress: Progress,
    /// The fits so far that kept checkpoints to resume from.
    pub(super) fits: u32,
    /// While the task holds shards.
    pub(super) sharding: Option<Sharding>,
    /// What the last sharded stage left in its task.
    left_in_task: Option<Loan>,
    /// Of the sharded parameters, while each was whole.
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
            loggers: Loggers::default(),
            progress: Progress::default(),
            fits: 0,
            sharding: None,
            left_in_task: None,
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
        let divides =
            self.options.shard_parameters && self.ranks.world_size() > 1 && self.sharding.is_none();
        if divides {
            self.sharding = Some(self.divide(task).map_err(|error| self.ranks.abort(error))?);
        }
        self.place(task);
        let outcome = work(self, task);
        let Some(sharding) = self.sharding.take_if(|_| divides) else { return outcome };
        let left = sharding.leave(task).map(|loan| self.left_in_task = Some(loan));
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

    fn divide(&mut self, task: &mut T) -> Result<Sharding> {
        let ranks = self.ranks.world_size();
        let group = self.options.shard_group_size.unwrap_or(ranks);
        ensure!(
            group > 0 && ranks.is_multiple_of(group),
            "shard_group_size is {group}, which doesn't divide {ranks} ranks"
        );
        self.ranks.check_agree(vec![format!("parameters that {group} ranks share")])?;
        let in_bf16 = self.options.bf16_gradients;
        self.device.seed(self.options.seed.derive("weights", 0).0);
        let is_wanted = self.options.resume.is_some() && self.ranks.rank() == 0;
        let summaries = &mut self.sharded_starting_weights;
        *summaries = StartingWeights::default();
        let mut observe = |path: &str, whole: &AnyTensor| {
            if is_wanted { summaries.add(path, whole) } else { Ok(()) }
        };
        Sharding::divide(
            task,
            (&self.ranks, group),
            in_bf16,
            &self.device,
            self.left_in_task.take(),
            &mut observe,
        )
    }
}
