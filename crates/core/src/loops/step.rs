//! One training step, from its first batch to its row of metrics.

use std::iter::{Fuse, Peekable};
use std::time::{Duration, Instant};

use nilas_kernels::device::runs_ahead;
use serde::{Deserialize, Serialize};

use super::boundary::{self, Salvage};
use super::fault::Fault;
use super::replay;
use super::run::Run;
use crate::api::batch_tensors::BatchTensors;
use crate::base::notice::warn;
use crate::base::panic::catch_panic;
use crate::hooks::task::Hook;
use crate::report::metrics::{Period, Scope};
use crate::step::{Contribution, Event};
use crate::{Batch, Batches, Compile, Error, Result, Share, Task};

/// This rank's micro-batches for the rest of an epoch.
pub(super) struct Feed<'a, B> {
    share: Share,
    numbers: Peekable<Box<dyn Iterator<Item = usize>>>,
    batches: Fuse<Batches<'a, B>>,
}

/// What went into one step: on one rank, or on all.
#[derive(Default, Serialize, Deserialize)]
struct Window {
    batches: usize,
    samples: usize,
    skipped_samples: usize,
    gradient: Contribution,
    /// Whether the user's code or the data has failed.
    has_failed: bool,
    /// Whether a manual optimizer's state is no longer that of a step boundary.
    is_mid_step: bool,
    /// Whether the host must wait for the overflow check before the next step.
    must_wait: bool,
    /// Whether anyone's `on_before_optimizer_step` might fail.
    checks_update: bool,
}

/// Makes one update from this rank's share of the next micro-batches. Returns how many there were on
/// all ranks; with none, the epoch is over.
pub(super) fn train_step<T: Task>(run: &mut Run<T>, feed: &mut Feed<T::Batch>) -> Result<usize> {
    let before = *run.context.progress();
    let here = |error: Error| {
        error.context(format!("epoch {}, step {}", before.epoch, before.global_step))
    };
    let end = before.epoch_batches.saturating_add(run.plan.sizes.per_update).min(feed.share.end);
    let is_manual = run.context.stepper.is_manual();
    // Where there may be a batch, every rank starts the sum before it knows of the others'.
    let overlaps = run.context.world_size() > 1
        && !is_manual
        && !pools_statistics(run)
        && run.sharding().is_none()
        && run.plan.train.count().is_none_or(|count| before.epoch_batches < count);

    // Forward and backward passes, each rank by itself.
    let had_gradient = run.context.stepper.has_gradient();
    run.context.metrics.step = before.global_step;
    run.context.stepper.begin_step(run.task);
    let mut window = Window::default();
    match accumulate(run, feed, end, overlaps, &mut window) {
        Ok(()) => {}
        Err(Fault::Recoverable(error)) => run.defer(Err(here(error)))?,
        Err(Fault::Fatal(error)) => return Err(here(error)),
    }
    if window.samples == 0 {
        run.seed_by_position("a step without a batch");
    }

    // The ranks learn what the others had.
    run.serve_other_ranks().map_err(here)?;
    let pools_statistics = pools_statistics(run);
    let context = &mut run.context;
    if is_manual || pools_statistics {
        context
            .stepper
            .join_manual_updates(run.task, None, &mut context.position.progress)
            .map_err(here)?;
    }
    if is_manual {
        context.stepper.end_manual_step(run.task).map_err(here)?;
    }
    window.gradient =
        context.stepper.contribute(overlaps, &mut context.position.progress).map_err(here)?;
    let attempts = |progress: &crate::Progress| progress.applied_updates + progress.skipped_updates;
    let has_stepped = attempts(context.progress()) > attempts(&before);
    window.is_mid_step = is_manual
        && (has_stepped
            || (window.samples > 0 && (had_gradient || context.stepper.has_gradient())));
    window.has_failed = run.failure.is_some();
    window.checks_update = run.listeners.before_optimizer_step;
    window.must_wait = !runs_ahead(context.device())
        || run.listeners.update_applied
        || (context.stepper.precision().adapts()
            && context.stepper.buffers_may_have_changed(run.task))
        || context.stepper.sharding.is_some()
        || pools_statistics;
    let windows = run.context.run.ranks.gather("an update's samples", window).map_err(here)?;
    let all = windows.into_iter().reduce(Window::merge).unwrap_or_default();
    if all.has_failed {
        return Err(abandon(run, all.is_mid_step, had_gradient));
    }

    // The update.
    if all.gradient.weight == 0 {
        run.context.stepper.discard_gradient().map_err(here)?;
    } else {
        run.context.stepper.finish_sum(0, &all.gradient, before.epoch).map_err(here)?;
        let outcome = run.hook(Hook::BeforeOptimizerStep).map_err(here);
        run.listeners.before_optimizer_step = !matches!(outcome, Ok(false));
        if all.checks_update && has_any_failed(run, outcome.clone().map(drop))? {
            return Err(abandon(run, false, false));
        }
        outcome?;
        let context = &mut run.context;
        let progress = &mut context.position.progress;
        context
            .stepper
            .update(run.task, 0, &all.gradient, all.must_wait, progress)
            .map_err(here)?;
    }
    if all.batches == 0 {
        return Ok(0);
    }
    let progress = &mut run.context.position.progress;
    progress.global_step += 1;
    progress.total_batches += (end - progress.epoch_batches).div_ceil(run.plan.sizes.ranks) as u64;
    progress.epoch_batches = end;
    run.course.bookmarks.keep_pending();
    progress.samples += all.samples as u64;
    progress.skipped_samples += all.skipped_samples as u64;

    // Hooks and metrics.
    if run.context.loss().is_some() {
        run.hook_after_update(Hook::TrainBatchEnd)?;
        run.context.position.loss = None;
    }
    run.context.metrics.send()?;
    run.hook_after_update(Hook::StepEnd)?;
    run.context.metrics.send()?;
    if run.context.stepper.take_events().contains(&Event::Applied) {
        run.listeners.update_applied = run.hook_after_update(Hook::UpdateApplied)?;
    }
    if (before.global_step + 1).is_multiple_of(run.runner.options.log_every_n_steps)
        || run.is_over()
    {
        run.context.enter("the wait for the device", false);
        let row = run.context.reduce(Period::Step).map_err(here)?;
        run.write_metrics(&row)?;
    }
    Ok(all.batches)
}

/// Runs this rank's micro-batches with numbers below `end`. The last one's `on_train_batch_end` is
/// left for after the update.
fn accumulate<T: Task>(
    run: &mut Run<T>,
    feed: &mut Feed<T::Batch>,
    end: usize,
    overlaps: bool,
    window: &mut Window,
) -> std::result::Result<(), Fault> {
    run.context.position.loader_wait = Duration::ZERO;
    while let Some(number) = feed.numbers.next_if(|&number| number < end)
        && let Some((batch, tensors)) = next_batch(run, feed)?
    {
        window.batches += 1;
        window.skipped_samples += batch.skipped;
        run.course.bookmarks.pending.extend(batch.bookmark);
        let Some(data) = batch.data.filter(|_| batch.samples > 0) else { continue };
        window.samples += batch.samples;
        if run.context.loss().is_some() {
            run.hook(Hook::TrainBatchEnd)?;
            run.context.position.loss = None;
        }
        run.context.metrics.send()?;

        run.begin_batch(&feed.share, number, batch.samples);
        run.hook(Hook::TrainBatchStart)?;
        let rounds = &run.context.stepper.rounds;
        let _pooling = pools_statistics(run).then(|| rounds.begin_batch(run.context.batch_idx()));
        let sends = overlaps && feed.numbers.peek().is_none_or(|&next| next >= end);
        if run.replays() {
            if is_at_an_end(run, &feed.share, number) {
                run.replay.replayer.check_soon();
            }
            replay::forward_and_backward(run, data, tensors, sends)?;
        } else {
            forward_and_backward(run, data, sends)?;
        }
        // The previous batch's values, while the device works on this one.
        run.context.enter("the wait for the device", false);
        run.context.metrics.receive()?;
        if !run.context.stepper.is_manual() {
            run.hook(Hook::AfterBackward)?;
        }
    }
    Ok(())
}

/// Whether the micro-batch of this `number` starts its epoch, or is known to end it or the run.
fn is_at_an_end<T: Task>(run: &Run<T>, share: &Share, number: usize) -> bool {
    // An epoch's very last batch may be short, and then says nothing of the whole ones' recording.
    let ends_epoch = number.saturating_add(2 * share.stride) >= share.end;
    let ends_run = run.plan.limits.max_steps == Some(run.context.progress().global_step + 1);
    number < share.stride || ends_epoch || ends_run
}

/// If it `sends`, the sum over the ranks starts during the backward pass.
fn forward_and_backward<T: Task>(
    run: &mut Run<T>,
    data: T::Batch,
    sends: bool,
) -> std::result::Result<(), Fault> {
    let is_manual = run.context.stepper.is_manual();
    let scope = run.compile_scope()?;
    run.course.can_replay =
        scope.is_active() && !is_manual && !pools_statistics(run) && run.sharding().is_none();
    if run.runner.options.compile == Compile::Replay
        && !run.course.can_replay
        && run.course.warned.insert("replay".into())
    {
        warn(
            "training_step isn't replayed: that needs a compiled step on a GPU, automatic optimization, and neither sync_batchnorm nor shard_parameters",
        );
    }
    let step = |task: &mut T, context: &mut _| task.training_step(data, context);
    let loss = run.call_step(("training_step", Scope::TrainBatch), step)?;
    let loss = run.context.stepper.check_loss(loss)?;
    run.context.position.loss = Some(loss.clone().without_autodiff());
    if is_manual {
        return Ok(scope.end().map_err(Error::from)?);
    }
    run.hook(Hook::BeforeBackward)?;
    let context = &mut run.context;
    let loss = (loss, context.metrics.weight);
    context
        .stepper
        .backward(run.task, 0, loss, (sends, scope), &mut context.position.progress)
        .map_err(Fault::Fatal)
}

fn next_batch<T: Task>(
    run: &mut Run<T>,
    feed: &mut Feed<T::Batch>,
) -> Result<Option<(Batch<T::Batch>, BatchTensors)>> {
    run.context.enter("the wait for a batch", false);
    let start = Instant::now();
    let mut fetch = || catch_panic(|| feed.batches.next());
    let (batch, tensors) = if run.replays() {
        BatchTensors::collect(fetch)
    } else {
        (fetch(), BatchTensors::default())
    };
    run.context.position.loader_wait += start.elapsed();
    Ok(batch?.transpose()?.map(|batch| (batch, tensors)))
}

/// Whether the hook that gave `outcome` failed on any rank, if the run can then be saved.
fn has_any_failed<T: Task>(run: &mut Run<T>, outcome: Result<()>) -> Result<bool> {
    if !run.can_resume() {
        return Ok(false);
    }
    // The others may be waiting in one of the hook's own collectives.
    if run.context.outbox.communicates.get() && run.context.world_size() > 1 {
        outcome.clone()?;
    }
    run.defer(outcome)?;
    Ok(run
        .context
        .run
        .ranks
        .gather("the outcome of a hook", run.failure.is_some())?
        .contains(&true))
}

/// Takes back a step that has failed on some rank before its update, and saves the run.
fn abandon<T: Task>(run: &mut Run<T>, is_mid_step: bool, had_gradient: bool) -> Error {
    if is_mid_step {
        return boundary::fail_together(run, Salvage::Weights);
    }
    // A manual optimizer that already had a gradient gets here only if no batch was run.
    if !had_gradient {
        run.context.stepper.restore_buffers(run.task);
    }
    match run.context.stepper.discard_gradient().and_then(|()| run.context.metrics.discard_step()) {
        Ok(()) => boundary::fail_together(run, Salvage::Run(Default::default())),
        Err(error) => run.failure.take().unwrap_or(error),
    }
}

fn pools_statistics<T: Task>(run: &Run<T>) -> bool {
    run.runner.options.sync_batchnorm && run.context.world_size() > 1
}

impl<'a, B> Feed<'a, B> {
    pub fn new(share: Share, batches: Batches<'a, B>) -> Self {
        let numbers: Box<dyn Iterator<Item = usize>> = Box::new(share.numbers(usize::MAX));
        Self { share, numbers: numbers.peekable(), batches: batches.fuse() }
    }
}

impl Window {
    fn merge(self, other: Self) -> Self {
        Self {
            batches: self.batches + other.batches,
            samples: self.samples + other.samples,
            skipped_samples: self.skipped_samples + other.skipped_samples,
            gradient: self.gradient.merge(other.gradient),
            has_failed: self.has_failed || other.has_failed,
            is_mid_step: self.is_mid_step || other.is_mid_step,
            must_wait: self.must_wait || other.must_wait,
            checks_update: self.checks_update || other.checks_update,
        }
    }
}
