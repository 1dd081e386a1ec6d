//! The state of a run, and the calls into user code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use burn::tensor::FloatDType;
use nilas_kernels::autocast;
use serde::{Deserialize, Serialize};

use super::plan::{Extent, Plan, Sizes};
use super::recovery::{self, Recovery};
use super::{Runner, boundary, step};
use crate::hooks::Hook;
use crate::metrics::{Period, Scope};
use crate::{BatchSource, Context, Error, FullPrecision, Metrics, Result, Share, Stage, Task};

pub(super) struct Run<'a, T> {
    /// Its precision is with the context.
    pub runner: &'a mut Runner<T>,
    pub task: &'a mut T,
    pub context: Context,
    pub plan: Plan,
    /// Set once the ranks have agreed to stop.
    pub stop_reason: Option<String>,
    pub started: Instant,
    /// How long it had run before it was resumed.
    pub earlier_time: Duration,
    pub phase: Phase,
    pub recovery: Recovery,
    pub inherited: Option<Sizes>,
    /// Whether hooks have begun.
    pub is_set_up: bool,
    /// The step and the time of the last validation.
    pub validated: (Option<u64>, Duration),
    /// The applied updates that hooks have heard of.
    pub announced: u64,
}

/// Where a fit stands at a step boundary, and so where it goes on from a checkpoint taken there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Phase {
    BeforeEpoch,
    InEpoch,
    ValidationDue,
    Validated,
    AfterEpoch,
    Finished,
    /// After the last checkpoint.
    Closing,
}

impl<T: Task> Runner<T> {
    /// Runs a stage, and then `teardown`. Its failure is the job's.
    pub(super) fn run<R>(
        &mut self,
        task: &mut T,
        stage: Stage,
        work: impl FnOnce(&mut Run<T>) -> Result<R>,
    ) -> Result<R> {
        self.place(task);
        let mut context = Context::new(
            stage,
            self.ranks.clone(),
            std::mem::replace(&mut self.precision, Box::new(FullPrecision)),
            self.device.clone(),
            self.options.seed,
        );
        context.progress = self.progress;
        let mut run = Run {
            announced: self.progress.applied_updates,
            runner: self,
            task,
            context,
            plan: Plan::default(),
            stop_reason: None,
            started: Instant::now(),
            earlier_time: Duration::ZERO,
            phase: Phase::BeforeEpoch,
            recovery: Recovery::default(),
            inherited: None,
            is_set_up: false,
            validated: Default::default(),
        };
        let value = run.runner.options.check().and_then(|()| work(&mut run));
        let value = value.and_then(|value| run.hook(Hook::Teardown).map(|()| value));
        let outcome = value.and_then(|value| {
            boundary::agree(&mut run)
                .and_then(|()| recovery::await_writer(&mut run))
                .map(|()| value)
        });
        if outcome.is_err() && run.is_set_up {
            // The first error is the one to report.
            let _ = boundary::after_failure(&mut run);
        }
        // The folder is held until the logs are closed.
        let Run { context: Context { precision, .. }, recovery: _held, .. } = run;
        self.precision = precision;
        let closed = self.loggers.close();
        self.ranks.0.note(None);
        outcome.and_then(|value| closed.map(|()| value)).map_err(|error| self.ranks.abort(error))
    }
}

impl<T: Task> Run<'_, T> {
    /// Why it stops before its limits, if it is to.
    pub fn reason_to_stop(&self) -> Option<String> {
        let late = self.runner.options.max_time.filter(|&limit| self.context.elapsed >= limit);
        self.stop_reason
            .clone()
            .or_else(|| late.map(|limit| format!("max_time ({limit:?}) has passed")))
    }

    /// Whether another epoch starts.
    pub fn goes_on(&self) -> bool {
        !self.is_over()
            && self.plan.max_epochs.is_none_or(|most| self.context.progress.epoch < most)
    }

    /// False only for a finished run that was resumed with no higher limits.
    pub fn has_work(&self) -> bool {
        self.phase != Phase::Finished || self.goes_on()
    }

    pub fn is_over(&self) -> bool {
        let (options, progress) = (&self.runner.options, &self.context.progress);
        let may_stop =
            progress.epoch >= options.min_epochs && progress.global_step >= options.min_steps;
        (may_stop && self.reason_to_stop().is_some())
            || options.max_steps.is_some_and(|steps| progress.global_step >= steps)
    }

    /// Calls a hook on the callbacks, then on the task.
    pub fn hook(&mut self, hook: Hook) -> Result<()> {
        self.callbacks(hook, |_| true)?;
        self.task_hook(hook)
    }

    /// Calls a hook on the callbacks that `chosen` accepts, given whether they monitor.
    pub fn callbacks(&mut self, hook: Hook, chosen: impl Fn(bool) -> bool) -> Result<()> {
        self.context.ledger.scope = hook.scope();
        self.context.enter(hook.name(), hook.is_on_all_ranks());
        for callback in
            self.runner.callbacks.iter_mut().filter(|callback| chosen(callback.monitors()))
        {
            let outcome = hook.call(callback.as_mut(), &mut self.context, self.task);
            outcome
                .and_then(|()| self.context.ledger.check())
                .map_err(|error| error.context(hook.name()))?;
        }
        Ok(())
    }

    pub fn task_hook(&mut self, hook: Hook) -> Result<()> {
        self.context.ledger.scope = hook.scope();
        self.context.enter(hook.name(), hook.is_on_all_ranks());
        let outcome = hook.call_task(self.task, &mut self.context);
        outcome
            .and_then(|()| self.context.ledger.check())
            .map_err(|error| error.context(hook.name()))
    }

    fn wants_order(&self) -> bool {
        match self.context.stage {
            Stage::Fit => self.runner.options.overfit_batches.is_some(),
            stage => stage == Stage::Predict,
        }
    }

    pub fn batch_count(&self, source: &dyn BatchSource<Batch = T::Batch>) -> Option<usize> {
        if self.wants_order() { source.batch_count_in_order() } else { source.batch_count() }
    }

    /// This rank's part of the current epoch of some data, from the micro-batch numbered `start`.
    pub fn share(&mut self, split: (&str, usize), extent: Extent, start: usize) -> Share {
        let (in_order, context, options) =
            (self.wants_order(), &mut self.context, &self.runner.options);
        let (seed, ranks) = (options.seed.derive(split.0, split.1 as u64), context.world_size);
        let mut share =
            Share::new(seed, context.progress.epoch, &context.device).of_rank(context.rank, ranks);
        share.end = extent.end;
        share.in_order = in_order;
        share.float_dtype = match context.precision.compute_dtype() {
            FloatDType::F16 | FloatDType::BF16 if !self.task.autocast_batches() => FloatDType::F32,
            dtype => dtype,
        };
        context.batch_idx = start / ranks;
        context.batch_count = extent.count().map(|count| share.numbers(count).len());
        share.first += start.saturating_sub(context.rank).div_ceil(ranks) * ranks;
        share
    }

    /// Makes the micro-batch of this `number` the current one.
    pub fn begin_batch(&mut self, share: &Share, number: usize, samples: usize) {
        let context = &mut self.context;
        context.batch_idx = number / share.stride;
        context.seed = share.seed.derive("step", number as u64);
        crate::random::seed_device(&context.device, context.seed.derive("device", 0));
        context.ledger.samples = samples;
    }

    /// Calls one of the task's steps under autocast.
    pub fn step<R>(
        &mut self,
        (name, scope): (&'static str, Scope),
        step: impl FnOnce(&mut T, &mut Context) -> Result<R>,
    ) -> Result<R> {
        self.context.ledger.scope = scope;
        self.context.enter(name, false);
        let dtype = self.context.precision.compute_dtype();
        let step = AssertUnwindSafe(|| autocast(dtype, || step(self.task, &mut self.context)));
        let value =
            catch_unwind(step).map_err(|panic| explain(Error::from_panic(panic), dtype))??;
        self.context.ledger.check()?;
        Ok(value)
    }

    /// Waits for the logged values and the verdict that are on their way.
    pub fn settle(&mut self) -> Result<()> {
        self.context.enter("the wait for the device", false);
        self.context.ledger.tally()?;
        step::settle(&mut self.context)?;
        let applied = self.context.progress.applied_updates;
        match std::mem::replace(&mut self.announced, applied) < applied {
            true => self.hook(Hook::UpdateApplied),
            false => Ok(()),
        }
    }

    /// Reduces a period's metrics so far over all ranks, and returns those for the loggers.
    pub fn reduce(&mut self, period: Period) -> Result<Metrics> {
        self.context.ledger.reduce(period, &self.context.ranks)
    }

    pub fn write_metrics(&mut self, row: &Metrics) -> Result<()> {
        let progress = self.context.progress;
        self.runner.loggers.log(progress.epoch, progress.global_step.saturating_sub(1), row)
    }
}

/// Burn panics when float types meet, which is the usual mistake under autocast.
fn explain(error: Error, dtype: FloatDType) -> Error {
    let text = error.to_string();
    if dtype == FloatDType::F32
        || !text.starts_with("panicked")
        || !["F16", "F32", "F64"].iter().any(|name| text.contains(name))
    {
        return error;
    }
    Error::invalid(format!(
        "tensors of different float types met under autocast to {dtype:?}; pass tensors that the step \
         makes through nilas_precision::cast, or compute in nilas_precision::full_precision ({text})"
    ))
}
