//! Where the run is, and how it is set up.

use std::path::Path;
use std::time::Duration;

use burn::tensor::{Device, FloatDType, Tensor};

use super::Context;
use crate::{Progress, Rates, Seed, Stage};

impl Context {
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

    /// Whether the step under way only tries the task out: in the sanity check, or in the trial of
    /// `training_step` that tells one run from another.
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

    /// In a step, the type of its float tensors, which is `f32` except in `64-true`.
    ///
    /// Hooks run without autocast. There it is the type to pass to `autocast`, in order to run the
    /// model as a step does.
    pub fn compute_dtype(&self) -> FloatDType {
        self.position.step_dtype.unwrap_or(self.stepper.precision().compute_dtype())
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
