//! A training epoch.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::plan::Rhythm;
use super::run::Phase;
use super::step::{self, Contribution};
use super::{Run, Source, boundary, evaluate, start};
use crate::hooks::Hook;
use crate::metrics::{Period, Scope};
use crate::{Error, Progress, Result, Task};

/// What went into one step: on one rank, or on all.
#[derive(Default, Serialize, Deserialize)]
struct Window {
    batches: usize,
    samples: usize,
    skipped_samples: usize,
    gradient: Contribution,
}

impl Window {
    fn merge(self, other: Self) -> Self {
        Self {
            batches: self.batches + other.batches,
            samples: self.samples + other.samples,
            skipped_samples: self.skipped_samples + other.skipped_samples,
            gradient: self.gradient.merge(other.gradient),
        }
    }
}

pub(super) fn epochs<T: Task>(
    run: &mut Run<T>,
    source: Source<T>,
    validation: &mut [Source<T>],
) -> Result<()> {
    loop {
        match run.phase {
            Phase::AfterEpoch => {
                let progress = &mut run.context.progress;
                (progress.epoch, progress.epoch_batches) = (progress.epoch + 1, 0);
                run.phase = Phase::BeforeEpoch;
            }
            Phase::BeforeEpoch | Phase::Finished | Phase::Closing if !run.goes_on() => {
                return Ok(());
            }
            _ => {
                epoch(run, source, validation)?;
                end_epoch(run)?;
                run.phase = Phase::AfterEpoch;
                boundary::agree(run)?;
            }
        }
    }
}

fn epoch<T: Task>(run: &mut Run<T>, source: Source<T>, validation: &mut [Source<T>]) -> Result<()> {
    let (epoch, start) = (run.context.progress.epoch, run.context.progress.epoch_batches);
    if source.renew(epoch)? {
        validation.iter_mut().try_for_each(|source| source.renew(epoch).map(drop))?;
        start::plan(run, source, validation)?;
    }
    let share = run.share(("train", 0), run.plan.train, start);
    match std::mem::replace(&mut run.phase, Phase::InEpoch) {
        Phase::InEpoch | Phase::Validated => {}
        Phase::ValidationDue => evaluate::validate(run, validation)?,
        _ => run.hook(Hook::TrainEpochStart)?,
    }
    run.context.updaters.iter_mut().try_for_each(|updater| updater.adopt_unfrozen(run.task))?;

    let (mut batches, mut numbers) =
        (source.batches(&share)?.fuse(), share.numbers(usize::MAX).peekable());
    let mut found = start;
    while !run.is_over() {
        let before = run.context.progress;
        let here =
            |error: Error| error.context(format!("epoch {epoch}, step {}", before.global_step));
        run.context.ledger.step = before.global_step;
        if pools_statistics(run) {
            // A skipped update's exchange can't fall between a layer's.
            run.settle()?;
        }
        run.context.enter("the wait for a batch", false);

        let end = before.epoch_batches.saturating_add(run.plan.sizes.per_update).min(share.end);
        // Where there may be a batch, every rank starts the sum, before it knows of the others'.
        let overlaps = run.context.world_size > 1
            && !run.context.manual
            && !pools_statistics(run)
            && run.plan.train.count().is_none_or(|count| before.epoch_batches < count);
        let mut window = Window::default();
        run.context.loader_wait = Duration::ZERO;
        while let Some(number) = numbers.next_if(|&number| number < end)
            && let Some(batch) =
                timed(&mut run.context.loader_wait, || batches.next()).transpose().map_err(here)?
        {
            window.batches += 1;
            window.skipped_samples += batch.skipped;
            if let Some(data) = batch.data.filter(|_| batch.samples > 0) {
                end_batch(run).map_err(here)?;
                run.begin_batch(&share, number, batch.samples);
                let is_last = numbers.peek().is_none_or(|&next| next >= end);
                forward_and_backward(run, data, overlaps && is_last).map_err(here)?;
                window.samples += batch.samples;
            }
            run.context.enter("the wait for a batch", false);
        }
        let window = pool(run, window, overlaps).map_err(here)?;
        if window.batches == 0 {
            check_epoch_is_whole(run, found)?;
            break;
        }
        found += window.batches;
        update(run, &window, end).map_err(here)?;
        if validation_is_due(run, &before) {
            run.phase = Phase::ValidationDue;
        }
        boundary::agree(run)?;
        if run.phase == Phase::ValidationDue {
            evaluate::validate(run, validation)?;
        }
    }
    run.settle()?;
    // A run that ends early is still validated, unless it just was.
    let is_due = run.plan.rhythm == Rhythm::EpochEnd && epoch_is_validated(run);
    if (is_due || run.is_over()) && run.validated.0 != Some(run.context.progress.global_step) {
        evaluate::validate(run, validation)?;
    }
    Ok(())
}

fn timed<R>(total: &mut Duration, work: impl FnOnce() -> R) -> R {
    let (start, result) = (Instant::now(), work());
    *total += start.elapsed();
    result
}

fn pools_statistics<T>(run: &Run<T>) -> bool {
    run.runner.options.sync_batchnorm && run.context.world_size > 1
}

fn forward_and_backward<T: Task>(run: &mut Run<T>, batch: T::Batch, sends: bool) -> Result<()> {
    run.hook(Hook::TrainBatchStart)?;
    let (index, samples) = (run.context.batch_idx, run.context.ledger.samples);
    let _pooling = pools_statistics(run).then(|| run.context.rounds.begin_batch(index, samples));
    let loss = run.step(("training_step", Scope::TrainBatch), |task, context| {
        task.training_step(batch, context)
    })?;
    let loss = step::checked_loss(&mut run.context, loss)?;
    run.context.loss = Some(loss.clone().without_autodiff());
    if run.context.manual {
        return Ok(());
    }
    run.hook(Hook::BeforeBackward)?;
    // The scale depends on the last verdict. The forward pass is queued, so the device has work
    // while we wait for it.
    run.settle()?;
    step::backward(&mut run.context, run.task, 0, loss, sends)?;
    run.hook(Hook::AfterBackward)
}

/// Ends the micro-batch under way, if there is one.
fn end_batch<T: Task>(run: &mut Run<T>) -> Result<()> {
    if run.context.loss.is_some() {
        run.hook(Hook::TrainBatchEnd)?;
        run.context.loss = None;
    }
    run.context.ledger.send()
}

/// The sum of all ranks' windows.
fn pool<T: Task>(run: &mut Run<T>, mut window: Window, overlaps: bool) -> Result<Window> {
    if run.context.manual || pools_statistics(run) {
        step::serve(&mut run.context, run.task, None)?;
    }
    // A rank that had no batch hasn't heard the last verdict yet.
    run.settle()?;
    if overlaps {
        run.context.updaters[0].start_sum()?;
    }
    if !run.context.manual {
        window.gradient = Contribution::of(&run.context.updaters[0]);
    }
    let windows = run.context.ranks.gather("an update's samples", window)?;
    let all = windows.into_iter().reduce(Window::merge).unwrap_or_default();
    if overlaps && all.gradient.samples == 0 {
        run.context.updaters[0].discard_sum()?;
    }
    Ok(all)
}

fn update<T: Task>(run: &mut Run<T>, window: &Window, end: usize) -> Result<()> {
    if window.gradient.samples > 0 {
        step::reduce(&mut run.context, 0, &window.gradient)?;
        run.hook(Hook::BeforeOptimizerStep)?;
        step::update(&mut run.context, run.task, 0, &window.gradient)?;
    }
    let progress = &mut run.context.progress;
    progress.global_step += 1;
    progress.total_batches += (end - progress.epoch_batches).div_ceil(run.plan.sizes.ranks) as u64;
    progress.epoch_batches = end;
    progress.samples += window.samples as u64;
    progress.skipped_samples += window.skipped_samples as u64;

    end_batch(run)?;
    run.hook(Hook::StepEnd)?;
    run.context.ledger.send()?;
    let step = run.context.progress.global_step;
    if step.is_multiple_of(run.runner.options.log_every_n_steps) || run.is_over() {
        run.settle()?;
        let row = run.reduce(Period::Step)?;
        run.write_metrics(&row)?;
    }
    if step == 1 {
        boundary::check_required_metrics(run)?;
    }
    Ok(())
}

fn epoch_is_validated<T: Task>(run: &Run<T>) -> bool {
    let every = run.runner.options.check_val_every_n_epoch.unwrap_or(1);
    (run.context.progress.epoch + 1).is_multiple_of(every)
}

/// Whether the step that began at `before` has reached a point of validation inside the epoch.
fn validation_is_due<T: Task>(run: &Run<T>, before: &Progress) -> bool {
    let now = &run.context.progress;
    let in_epoch = |at: &Progress| at.epoch_batches.div_ceil(run.plan.sizes.ranks) as u64;
    epoch_is_validated(run)
        && match run.plan.rhythm {
            Rhythm::EpochEnd => false,
            Rhythm::Batches(each) => in_epoch(now) / each > in_epoch(before) / each,
            Rhythm::TotalBatches(each) => now.total_batches / each > before.total_batches / each,
            Rhythm::Time(each) => run.context.elapsed.saturating_sub(run.validated.1) >= each,
        }
}

fn check_epoch_is_whole<T: Task>(run: &Run<T>, found: usize) -> Result<()> {
    let epoch = run.context.progress.epoch;
    match run.plan.train.count() {
        Some(expected) if found != expected => Err(Error::failed(format!(
            "epoch {epoch}: the training data gave {found} of its {expected} batches"
        ))),
        None if found == 0 => {
            Err(Error::failed(format!("epoch {epoch}: the training data gave no batch")))
        }
        _ => Ok(()),
    }
}

fn end_epoch<T: Task>(run: &mut Run<T>) -> Result<()> {
    run.reduce(Period::TrainEpoch)?;
    run.callbacks(Hook::TrainEpochEnd, |monitors| !monitors)?;
    run.task_hook(Hook::TrainEpochEnd)?;
    run.reduce(Period::TrainEpoch)?;
    run.callbacks(Hook::TrainEpochEnd, |monitors| monitors)?;
    let row = run.reduce(Period::TrainEpoch)?;
    let fresh = run.context.ledger.end_epoch();
    for updater in &mut run.context.updaters {
        updater.schedule().iter_mut().for_each(|schedule| schedule.observe(&fresh));
    }
    run.write_metrics(&row)
}
