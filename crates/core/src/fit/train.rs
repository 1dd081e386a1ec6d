//! A training epoch.

use burn::tensor::{DType, FloatDType};
use nilas_kernels::Readback;
use serde::{Deserialize, Serialize};

use super::{Run, Source, boundary};
use crate::collective::gather;
use crate::hooks::Hook;
use crate::metrics::{Period, Scope};
use crate::{Error, NonFinite, Result, Task, ensure};

/// What went into one update: on one rank, or on all.
#[derive(Default, Serialize, Deserialize)]
struct Window {
    batches: usize,
    samples: usize,
    skipped_samples: usize,
    /// The positions of the parameters that got no gradient.
    unused: Vec<usize>,
}

impl Window {
    fn merge(mut self, other: Self) -> Self {
        self.batches += other.batches;
        self.samples += other.samples;
        self.skipped_samples += other.skipped_samples;
        self.unused.retain(|index| other.unused.binary_search(index).is_ok());
        self
    }
}

pub(super) fn epoch<T: Task>(run: &mut Run<T>, source: Source<T>) -> Result<()> {
    let share = run.share("train", run.plan.train);
    run.hook(Hook::TrainEpochStart)?;
    let mut batches =
        source.batches(&share)?.take(share.numbers(usize::MAX).len()).enumerate().fuse();
    while !run.is_over() {
        let (epoch, step) = (run.context.progress.epoch, run.context.progress.global_step);
        let here = |error: Error| error.context(format!("epoch {epoch}, step {step}"));
        run.context.ledger.step = step;

        let mut window = Window::default();
        for (index, batch) in batches.by_ref().take(run.runner.options.accumulate_grad_batches) {
            let batch = batch.map_err(here)?;
            window.batches += 1;
            window.skipped_samples += batch.skipped;
            if let Some(data) = batch.data.filter(|_| batch.samples > 0) {
                end_batch(run).map_err(here)?;
                run.begin_batch(&share, index, batch.samples);
                forward_and_backward(run, data, batch.samples).map_err(here)?;
                window.samples += batch.samples;
            }
        }
        // A rank that had no batch hasn't heard the last verdict yet.
        settle(run).map_err(here)?;
        window.unused = run.updater.unused();
        let windows =
            gather(run.runner.collective.as_mut(), "an update's samples", window).map_err(here)?;
        let window = windows.into_iter().reduce(Window::merge).unwrap_or_default();
        if window.batches == 0 {
            return check_epoch_is_whole(run);
        }
        update(run, window).map_err(here)?;
    }
    settle(run)
}

fn forward_and_backward<T: Task>(run: &mut Run<T>, batch: T::Batch, samples: usize) -> Result<()> {
    run.hook(Hook::TrainBatchStart)?;
    let loss = run.step(Scope::TrainBatch, |task, context| task.training_step(batch, context))?;
    ensure!(
        loss.dims() == [1],
        "training_step returned {} values; the loss must be one",
        loss.dims()[0]
    );
    let loss = if loss.dtype() == DType::F32 { loss } else { loss.cast(FloatDType::F32) };
    run.context.loss = Some(loss.clone().without_autodiff());
    run.losses[1].push(Readback::start(vec![loss.clone()])?);
    run.hook(Hook::BeforeBackward)?;

    // The scale depends on the last verdict. The forward pass is queued, so the device has work
    // while we wait for it.
    settle(run)?;
    run.context.loss_scale = run.runner.precision.loss_scale();
    let gradients = nilas_kernels::backward(&(loss * run.context.loss_scale))?;
    run.updater.accumulate(run.task, gradients, samples)?;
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

fn update<T: Task>(run: &mut Run<T>, window: Window) -> Result<()> {
    if window.samples > 0 {
        let gradient = run.runner.collective.all_reduce(run.updater.take_sum())?;
        let rates = run.updater.rates(run.context.progress.applied_updates)?;
        run.context.rates = Some(rates);
        run.hook(Hook::BeforeOptimizerStep)?;
        let unscale =
            (f64::from(run.runner.precision.loss_scale()) * window.samples as f64).recip();
        run.updater.update(run.task, gradient, unscale as f32, rates, &window.unused)?;
        run.losses[0] = std::mem::take(&mut run.losses[1]);
    }
    let progress = &mut run.context.progress;
    progress.global_step += 1;
    progress.epoch_batches += window.batches;
    progress.skipped_samples += window.skipped_samples as u64;

    end_batch(run)?;
    run.hook(Hook::StepEnd)?;
    run.context.ledger.send()?;
    if run.context.progress.global_step.is_multiple_of(run.runner.options.log_every_n_steps)
        || run.is_over()
    {
        settle(run)?;
        let row = run.context.ledger.reduce(Period::Step, run.runner.collective.as_mut())?;
        run.write_metrics(&row)?;
    }
    boundary::agree(run)
}

/// Waits for the logged values and the verdict that are on their way.
///
/// After a skipped update this communicates. Every rank gets here between the same two other
/// collective calls, and all have the same verdict, since they reduced to the same gradient.
pub(super) fn settle<T: Task>(run: &mut Run<T>) -> Result<()> {
    run.context.ledger.tally()?;
    let Some(verdict) = run.updater.verdict()? else { return Ok(()) };
    let losses = std::mem::take(&mut run.losses[0]);
    let Err(parameter) = verdict else {
        run.context.progress.applied_updates += 1;
        return run.runner.precision.record(None);
    };
    run.context.progress.skipped_updates += 1;
    let mut finite = true;
    for loss in losses {
        finite &= loss.wait()?[0].is_finite();
    }
    let culprit = gather(run.runner.collective.as_mut(), "an overflow's cause", finite)?
        .iter()
        .position(|finite| !finite);
    let fault = culprit.map_or(NonFinite::Gradient(parameter), NonFinite::Loss);
    let step = run.context.progress.global_step - 1;
    run.runner
        .precision
        .record(Some(&fault))
        .map_err(|error| error.context(format!("in update {step}")))?;
    if culprit.is_some() && run.context.rank == 0 {
        tracing::warn!("update {step} was skipped: {fault}");
    }
    Ok(())
}

fn check_epoch_is_whole<T: Task>(run: &Run<T>) -> Result<()> {
    let progress = run.context.progress;
    let (epoch, found) = (progress.epoch, progress.epoch_batches);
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

pub(super) fn end_epoch<T: Task>(run: &mut Run<T>) -> Result<()> {
    let reduce = |run: &mut Run<T>| {
        run.context.ledger.reduce(Period::TrainEpoch, run.runner.collective.as_mut())
    };
    reduce(run)?;
    run.callbacks(Hook::TrainEpochEnd, |monitors| !monitors)?;
    run.task_hook(Hook::TrainEpochEnd)?;
    reduce(run)?;
    run.callbacks(Hook::TrainEpochEnd, |monitors| monitors)?;
    let row = reduce(run)?;
    run.context.ledger.clear(Period::TrainEpoch);
    run.write_metrics(&row)
}
