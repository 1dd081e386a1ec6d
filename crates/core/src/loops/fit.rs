//! The stages that a runner can be asked for.

use std::path::PathBuf;

use super::options::ValCheckInterval;
use super::probe::FitData;
use super::run::{Run, Source};
use super::runner::Runner;
use super::{boundary, checks, evaluate, identify, resume, save, start, state, train};
use crate::base::notice::warn;
use crate::base::panic::guarded;
use crate::hooks::task::Hook;
use crate::persist::loop_state::Phase;
use crate::{
    BatchSource, Context, FullPrecision, Metrics, Predict, Progress, Result, Sources, Stage, Task,
    Weights, ensure,
};

/// How a fit ended. It is the same on every rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FitReport {
    /// How far it came.
    pub progress: Progress,
    /// The last reduced value of each metric.
    pub metrics: Metrics,
    /// Why it stopped before its limits, if it did.
    pub stop_reason: Option<String>,
    /// The checkpoint that it went on from, if it didn't start afresh.
    pub resumed_from: Option<PathBuf>,
    /// The first logger's folder, or else `default_root_dir`.
    pub log_dir: PathBuf,
    /// The best checkpoint that a [`ModelCheckpoint`](crate::ModelCheckpoint) kept, or the newest
    /// if none monitors a metric.
    pub best_model_path: Option<PathBuf>,
    /// That checkpoint's value of the metric.
    pub best_model_score: Option<f64>,
    /// With several ranks, the [checksum](crate::Weights::checksum) that each rank's trainable
    /// weights were found to have. Sharded ones are left out.
    pub agreed_checksum: Option<u64>,
}

impl<T: Task> Runner<T> {
    /// Trains `task` in place, on this runner's device. After an error it holds the weights of the
    /// last update.
    ///
    /// ```text
    /// if it keeps checkpoints to resume from: try training_step on a copy of the task
    /// broadcast rank 0's weights; open the loggers
    /// setup; configure_optimizers; on_fit_start
    /// on_sanity_check_start; VALIDATION of a few batches; on_sanity_check_end
    /// on_train_start
    /// each epoch:
    ///     on_train_epoch_start
    ///     each update:
    ///         each of its micro-batches:
    ///             on_train_batch_start; training_step
    ///             on_before_backward; scale, backward, accumulate; on_after_backward
    ///             on_train_batch_end, unless this is the last
    ///         finish the all-reduce; on_before_optimizer_step; unscale, check, clip, update
    ///         on_train_batch_end; on_step_end; write metrics if due; AGREE
    ///         VALIDATION if due
    ///     on_train_epoch_end, monitoring callbacks last; write metrics; AGREE
    /// on_train_end; AGREE; on_fit_end; teardown
    ///
    /// VALIDATION:
    ///     on_validation_start; on_validation_epoch_start
    ///     each batch: on_validation_batch_start; validation_step; on_validation_batch_end
    ///     on_validation_epoch_end; write metrics; on_validation_end; AGREE
    /// AGREE: the ranks pool their requests to stop and to save, and all act on them
    /// ```
    ///
    /// A fit that resumes restores all state after `on_fit_start`, and skips the sanity check. It calls
    /// `on_train_start`, and within an epoch also the `on_train_epoch_start` of those who keep no state.
    /// It then restores the weights, the task's and the callbacks' state once more, so that no start
    /// hook overwrites them, and continues from the AGREE at which it was saved. If it had finished,
    /// only `on_fit_end` and `teardown` follow `on_fit_start`.
    ///
    /// `on_update_applied` follows `on_step_end` if the update wasn't skipped. The step waits for the
    /// device to say so, except on a GPU when nobody has that hook and no buffer would have to be taken
    /// back for the run to go on; it then learns of a skipped update before the next one.
    pub fn fit(
        &mut self,
        task: &mut T,
        train: &mut dyn BatchSource<Batch = T::Batch>,
        mut validation: impl Sources<T::Batch>,
    ) -> Result<FitReport> {
        self.progress = Progress::default();
        let report = self.run(task, Stage::Fit, |run| fit(run, train, &mut validation.list()))?;
        self.progress =
            Progress { epoch: report.progress.epoch.saturating_sub(1), ..report.progress };
        Ok(report)
    }

    /// One validation epoch, between `setup` and `teardown`. Returns what was logged.
    pub fn validate(&mut self, task: &mut T, mut data: impl Sources<T::Batch>) -> Result<Metrics> {
        self.run(task, Stage::Validate, |run| evaluate::alone(run, &mut data.list()))
    }

    /// As [`validate`](Self::validate), with `test_step` and the `on_test_` hooks.
    pub fn test(&mut self, task: &mut T, mut data: impl Sources<T::Batch>) -> Result<Metrics> {
        self.run(task, Stage::Test, |run| evaluate::alone(run, &mut data.list()))
    }

    /// Each batch's prediction, in the order of the dataset even if the source would shuffle. Every
    /// rank gets them all.
    pub fn predict(
        &mut self,
        task: &mut T,
        data: &mut dyn BatchSource<Batch = T::Batch>,
    ) -> Result<Vec<T::Prediction>>
    where
        T: Predict,
    {
        self.run(task, Stage::Predict, |run| evaluate::predict(run, data))
    }

    /// Runs a stage, and then `teardown`. Its failure is the job's.
    fn run<R>(
        &mut self,
        task: &mut T,
        stage: Stage,
        work: impl FnOnce(&mut Run<T>) -> Result<R>,
    ) -> Result<R> {
        self.with_placed(task, |runner, task| runner.run_placed(task, stage, work))
    }

    fn run_placed<R>(
        &mut self,
        task: &mut T,
        stage: Stage,
        work: impl FnOnce(&mut Run<T>) -> Result<R>,
    ) -> Result<R> {
        let precision = std::mem::replace(&mut self.precision, Box::new(FullPrecision));
        let mut context = Context::new(
            stage,
            self.ranks.clone(),
            precision,
            self.device.clone(),
            self.options.seed,
        );
        context.position.progress = self.progress;
        context.stepper.sharding.clone_from(&self.sharding);
        let mut run = Run::new(self, task, context);
        let outcome = guarded(|| {
            run.runner.options.check()?;
            let value = work(&mut run)?;
            run.hook(Hook::Teardown)?;
            boundary::agree(&mut run)?;
            save::wait(&mut run)?;
            Ok(value)
        });
        // The first error is the one to report.
        let outcome = outcome.map_err(|error| run.failure.take().unwrap_or(error).showing_line());
        if outcome.is_err() && run.course.is_set_up {
            let _ = guarded(|| boundary::after_failure(&mut run));
        }
        // The folder is held until the logs are closed.
        let Run { context, mut saving, .. } = run;
        let model = context.outbox.best_checkpoint.as_ref().map(|(path, _)| path.as_path());
        self.loggers.log_end(outcome.is_ok(), model);
        self.precision = context.stepper.into_precision();
        let closed = self.loggers.close().and(saving.writer.finish_mirror());
        self.ranks.0.note(None);
        outcome.and_then(|value| closed.map(|()| value)).map_err(|error| self.ranks.abort(error))
    }
}

fn fit<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: &mut [Source<T>],
) -> Result<FitReport> {
    if run.runner.options.is_unbounded() && run.context.rank() == 0 {
        warn("neither max_epochs nor max_steps is set, so training ends after 1,000 epochs");
    }
    let is_provisional = plan_before_resuming(run, train, validation)?;
    start::check_hyperparameters(run)?;
    let data = &mut FitData::<T> { train: &mut *train, validation: &mut *validation };
    identify::identify(run, data)?;
    let opened = resume::open(run, data)?;
    let setup_has_body = start::start(run)?;
    identify::identify_after_setup(run, data, setup_has_body)?;
    let resumed = resume::confirm(run, data, opened)?;
    run.saving.keys.current.latest_task().weights.note_fit(&Weights::listed(run.task));
    let resumption = resumed.as_ref().map(|(resumption, _)| resumption);
    let keeping_sizes = resumption.filter(|resumption| resumption.terms.keeps_sizes);
    run.course.inherited = keeping_sizes.map(|resumption| resumption.state.sizes);
    if is_provisional || run.course.inherited.is_some() {
        start::plan(run, train, validation)?;
    }
    start::publish_plan(run);
    start::set_optimizers_up(run)?;
    run.hook(Hook::FitStart)?;
    check_states(run)?;
    if let Some(resumption) = resumption {
        resumption.restore_all(run)?;
    }
    resume::begin(run, resumed.as_ref())?;

    if !resumption.is_some_and(|resumption| resumption.terms.is_finished) {
        if let Some(resumption) = resumption {
            resumption.call_start_hooks(run)?;
        } else {
            evaluate::sanity_check(run, validation)?;
            run.hook(Hook::TrainStart)?;
        }
        drop(resumed);
        train::epochs(run, train, validation)?;
        start::share_fixed_weights(run)?;
        boundary::hook_on_all(run, Hook::TrainEnd)?;
        run.course.phase = Phase::Finished;
        boundary::agree(run)?;
    }
    run.course.phase = Phase::Closing;
    save::wait(run)?;
    run.failure.take().map_or(Ok(()), Err)?;
    run.hook(Hook::FitEnd)?;
    report(run)
}

/// Plans the fit as a new run. A run that began on fewer ranks counts `val_check_interval` in the
/// batches of those, so that setting has to wait until the run is known. Returns whether it waits.
fn plan_before_resuming<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: &[Source<T>],
) -> Result<bool> {
    let options = &mut run.runner.options;
    let interval = options.val_check_interval;
    let waits = options.resume.is_some()
        && run.context.world_size() > 1
        && matches!(interval, ValCheckInterval::Batches(_));
    if waits {
        options.val_check_interval = ValCheckInterval::Epoch;
    }
    let outcome = start::plan(run, train, validation);
    run.runner.options.val_check_interval = interval;
    outcome.map(|()| waits)
}

/// Fails before the first step if a state couldn't be restored, or two would replace the weights.
fn check_states<T: Task>(run: &mut Run<T>) -> Result<()> {
    let parts = state::user_parts(&mut run.runner.callbacks, run.task);
    let names: Vec<_> =
        parts.iter().filter(|part| part.stateful.holds_weights()).map(|part| &part.name).collect();
    ensure!(
        names.len() <= 1,
        "only one average can stand in for the weights, and there are {names:?}"
    );
    if run.saves() {
        state::capture_parts(run)?;
    }
    Ok(())
}

fn report<T: Task>(run: &mut Run<T>) -> Result<FitReport> {
    let best = run.context.outbox.best_checkpoint.clone();
    let best = run.context.run.ranks.gather("the best checkpoint", best)?.swap_remove(0);
    let (best_model_path, best_model_score) = best.unzip();
    Ok(FitReport {
        agreed_checksum: checks::compare_weights(run)?,
        progress: *run.context.progress(),
        metrics: run.context.metrics().clone(),
        stop_reason: run.reason_to_stop(),
        resumed_from: run.context.run.resumed_from.clone(),
        log_dir: run.context.run.log_dir.clone(),
        best_model_path,
        best_model_score: best_model_score.flatten(),
    })
}
