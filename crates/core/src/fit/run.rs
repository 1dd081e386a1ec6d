//! The state of a fit, and the calls into user code.

use nilas_kernels::Readback;

use super::Runner;
use super::options::{Extent, Plan};
use crate::hooks::Hook;
use crate::metrics::Scope;
use crate::optim::Updater;
use crate::{Context, Metrics, Result, Share, Task};

pub(super) struct Run<'a, T> {
    pub runner: &'a mut Runner<T>,
    pub task: &'a mut T,
    pub context: Context,
    pub plan: Plan,
    pub updater: Updater,
    /// The losses that went into the update in flight, then those of the coming one.
    pub losses: [Vec<Readback>; 2],
    /// Set once the ranks have agreed to stop.
    pub stop_reason: Option<String>,
}

impl<T: Task> Run<'_, T> {
    pub fn is_over(&self) -> bool {
        let max_steps = self.runner.options.max_steps;
        self.stop_reason.is_some()
            || max_steps.is_some_and(|steps| self.context.progress.global_step >= steps)
    }

    /// Calls a hook on the callbacks, then on the task.
    pub fn hook(&mut self, hook: Hook) -> Result<()> {
        self.callbacks(hook, |_| true)?;
        self.task_hook(hook)
    }

    /// Calls a hook on the callbacks that `chosen` accepts, given whether they monitor.
    pub fn callbacks(&mut self, hook: Hook, chosen: impl Fn(bool) -> bool) -> Result<()> {
        self.context.ledger.scope = hook.scope();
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
        let outcome = hook.call_task(self.task, &mut self.context);
        outcome
            .and_then(|()| self.context.ledger.check())
            .map_err(|error| error.context(hook.name()))
    }

    /// This rank's part of the current epoch of the data named `split`.
    pub fn share(&mut self, split: &str, extent: Extent) -> Share {
        let (context, seed) = (&mut self.context, self.runner.options.seed.derive(split, 0));
        let mut share = Share::new(seed, context.progress.epoch, &context.device)
            .of_rank(context.rank, context.world_size);
        share.end = extent.end;
        context.batch_index = 0;
        context.batch_count = extent.count().map(|count| share.numbers(count).len());
        share
    }

    /// Makes the share's `index`-th micro-batch the current one.
    pub fn begin_batch(&mut self, share: &Share, index: usize, samples: usize) {
        let context = &mut self.context;
        context.batch_index = index;
        context.seed = share.seed.derive("step", (share.first + index * share.stride) as u64);
        context.device.seed(context.seed.derive("device", 0).0);
        context.ledger.samples = samples;
    }

    /// Calls one of the task's steps under autocast.
    pub fn step<R>(
        &mut self,
        scope: Scope,
        step: impl FnOnce(&mut T, &mut Context) -> Result<R>,
    ) -> Result<R> {
        self.context.ledger.scope = scope;
        let (mut step, mut outcome) = (Some(step), None);
        self.runner.precision.autocast(&mut || {
            outcome = step.take().map(|step| step(self.task, &mut self.context));
        });
        let value = outcome.unwrap_or_else(|| {
            Err(crate::Error::failed("the precision didn't run the step once"))
        })?;
        self.context.ledger.check()?;
        Ok(value)
    }

    pub fn write_metrics(&mut self, row: &Metrics) -> Result<()> {
        let progress = self.context.progress;
        if self.context.rank == 0 && !row.is_empty() {
            for logger in &mut self.runner.loggers {
                logger.log(progress.epoch, progress.global_step.saturating_sub(1), row)?;
            }
        }
        Ok(())
    }
}
