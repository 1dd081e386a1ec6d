//! The loops: small functions over a [`Run`].

mod boundary;
mod evaluate;
mod options;
mod plan;
mod recovery;
mod run;
mod start;
mod step;
mod train;
mod tune;

use std::path::PathBuf;

use burn::tensor::Device;
pub use options::{FitOptions, Limit, ValCheckInterval};
pub use recovery::Resume;
use run::{Phase, Run};
pub use tune::{LrCurve, LrSweep};

use crate::hooks::Hook;
use crate::logger::Loggers;
use crate::{
    BatchSource, Callback, FullPrecision, Logger, Metrics, Precision, Predict, Progress, Ranks,
    Result, Sources, Stage, Task,
};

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
    loggers: Loggers,
    /// Where the last fit ended, which later rows of metrics are logged at.
    progress: Progress,
    /// The fits so far that kept checkpoints to resume from.
    fits: u32,
}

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
    /// weights were found to have.
    pub agreed_checksum: Option<u64>,
}

type Source<'a, T> = &'a mut dyn BatchSource<Batch = <T as Task>::Batch>;

impl<T: Task> Runner<T> {
    /// One rank in `f32`, with no callbacks or loggers.
    pub fn new(device: &Device) -> Self {
        Self {
            options: FitOptions::default(),
            device: if device.is_autodiff() { device.clone() } else { device.clone().autodiff() },
            precision: Box::new(FullPrecision),
            ranks: Ranks::default(),
            callbacks: Vec::new(),
            loggers: Loggers::default(),
            progress: Progress::default(),
            fits: 0,
        }
    }

    /// Adds a logger, which rank 0 alone calls.
    pub fn add_logger(&mut self, logger: Box<dyn Logger>) {
        self.loggers.add(logger);
    }

    /// Trains `task` in place, on this runner's device. After an error it holds the weights of the
    /// last update.
    ///
    /// ```text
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
    /// A fit that resumes restores all state after `on_fit_start`, skips the sanity check, and after
    /// `on_train_start` goes on from the AGREE at which it was saved. If it had finished, only
    /// `on_fit_end` and `teardown` follow.
    ///
    /// `on_update_applied` follows each update that wasn't skipped, as soon as the device has said
    /// so: at the latest before the next backward pass, validation, checkpoint or row of metrics.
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
}

fn fit<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: &mut [Source<T>],
) -> Result<FitReport> {
    start::prepare_fit(run, train, validation)?;
    if let Some(path) = run.context.resumed_from().filter(|_| run.context.rank == 0) {
        let (path, step) = (path.display(), run.context.progress.global_step);
        crate::notify(&match run.has_work() {
            true => format!("Resuming at step {step} from {path}."),
            false => format!(
                "This run is already finished, at step {step} ({path}), so there is nothing to train. \
                 To train afresh, set resume to never."
            ),
        });
    }
    if run.has_work() {
        if run.context.resumed_from.is_none() {
            evaluate::sanity_check(run, validation)?;
        }
        run.hook(Hook::TrainStart)?;
        train::epochs(run, train, validation)?;
        start::share_fixed_weights(run)?;
        run.hook(Hook::TrainEnd)?;
        run.phase = Phase::Finished;
        boundary::agree(run)?;
    }
    run.phase = Phase::Closing;
    recovery::await_writer(run)?;
    run.hook(Hook::FitEnd)?;
    let (best_model_path, best_model_score) = run.context.best_checkpoint.take().unzip();
    Ok(FitReport {
        agreed_checksum: boundary::compare_weights(run)?,
        progress: run.context.progress,
        metrics: run.context.metrics().clone(),
        stop_reason: run.reason_to_stop(),
        resumed_from: run.context.resumed_from.clone(),
        log_dir: run.context.log_dir.clone(),
        best_model_path,
        best_model_score: best_model_score.flatten(),
    })
}
