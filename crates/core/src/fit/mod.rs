//! The fit loop: small functions over a [`Run`].

mod boundary;
mod options;
mod run;
mod start;
mod train;
mod validate;

use std::path::PathBuf;

use burn::tensor::Device;
pub use options::{FitOptions, Limit};
use run::Run;

use crate::hooks::Hook;
use crate::{
    BatchSource, Callback, Collective, FullPrecision, Logger, Metrics, Precision, Progress, Result,
    SingleRank, Task,
};

/// One rank's loops, with the parts that they run over.
#[non_exhaustive]
pub struct Runner<T> {
    /// The loop's settings.
    pub options: FitOptions,
    /// Where this rank computes.
    pub device: Device,
    /// Autocast and the loss scale.
    pub precision: Box<dyn Precision>,
    /// The other ranks.
    pub collective: Box<dyn Collective>,
    /// Called in this order.
    pub callbacks: Vec<Box<dyn Callback<T>>>,
    /// Called on rank 0 alone.
    pub loggers: Vec<Box<dyn Logger>>,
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
    /// The first logger's folder, or else `default_root_dir`.
    pub log_dir: PathBuf,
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
            collective: Box::new(SingleRank),
            callbacks: Vec::new(),
            loggers: Vec::new(),
        }
    }

    /// Trains `task` in place, on this runner's device. After an error it holds the weights of the
    /// last update.
    ///
    /// ```text
    /// broadcast rank 0's weights; configure_optimizers; open the loggers
    /// on_fit_start
    /// on_sanity_check_start; VALIDATION of a few batches; on_sanity_check_end
    /// on_train_start
    /// each epoch:
    ///     on_train_epoch_start
    ///     each update:
    ///         each of its micro-batches:
    ///             on_train_batch_start; training_step
    ///             on_before_backward; scale, backward, accumulate; on_after_backward
    ///             on_train_batch_end, unless this is the last
    ///         all-reduce; on_before_optimizer_step; unscale, check, clip, update
    ///         on_train_batch_end; on_step_end; write metrics if due; AGREE
    ///     VALIDATION
    ///     on_train_epoch_end, monitoring callbacks last; write metrics; AGREE
    /// on_train_end; on_fit_end; AGREE
    ///
    /// VALIDATION:
    ///     on_validation_start; on_validation_epoch_start
    ///     each batch: on_validation_batch_start; validation_step; on_validation_batch_end
    ///     on_validation_epoch_end; write metrics; on_validation_end
    /// AGREE: the ranks pool their requests to stop and to save, and all act on them
    /// ```
    pub fn fit(
        &mut self,
        task: &mut T,
        train: &mut dyn BatchSource<Batch = T::Batch>,
        validation: Option<&mut dyn BatchSource<Batch = T::Batch>>,
    ) -> Result<FitReport> {
        let validation_batches = validation.as_ref().map_or(Some(0), |source| source.batch_count());
        let outcome = start::start(self, task, train.batch_count(), validation_batches).and_then(
            |mut run| {
                fit(&mut run, train, validation.map(|source| source as Source<T>)).inspect_err(
                    |_| {
                        // The first error is the one to report.
                        let _ = run.hook(Hook::Exception);
                    },
                )
            },
        );
        outcome.map_err(|error| self.collective.abort(error))
    }
}

fn fit<T: Task>(
    run: &mut Run<T>,
    train: Source<T>,
    validation: Option<Source<T>>,
) -> Result<FitReport> {
    let mut validation = validation.filter(|_| run.plan.validation.end > 0);
    run.hook(Hook::FitStart)?;
    if let Some(source) = &mut validation {
        validate::sanity_check(run, *source)?;
    }
    run.hook(Hook::TrainStart)?;
    boundary::agree(run)?;
    while !run.is_over() && run.plan.epochs.is_none_or(|epochs| run.context.progress.epoch < epochs)
    {
        run.context.progress.epoch_batches = 0;
        train::epoch(run, train)?;
        if let Some(source) = &mut validation {
            validate::validate(run, *source)?;
        }
        train::end_epoch(run)?;
        boundary::agree(run)?;
        run.context.progress.epoch += 1;
    }
    run.hook(Hook::TrainEnd)?;
    run.hook(Hook::FitEnd)?;
    boundary::agree(run)?;
    Ok(FitReport {
        agreed_checksum: boundary::compare_weights(run)?,
        progress: run.context.progress,
        metrics: run.context.metrics().clone(),
        stop_reason: run.stop_reason.take(),
        log_dir: run.context.log_dir.clone(),
    })
}
