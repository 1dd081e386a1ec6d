//! The user's code: a task, and callbacks around it.

use burn::module::Module;
use burn::tensor::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::context::Context;
use crate::report::metrics::Scope;
use crate::{Error, Optimization, Result, Stateful};

/// What a callback does to a run's result, with the settings that decide it as a JSON object.
/// `docs/checkpoints.md` says what follows from a change of them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Effect {
    /// Nothing that the trainer is told of.
    None,
    /// It changes the weights, so with other settings the run is another.
    Training(Value),
    /// It asks the run to stop. That no longer holds once the settings are others.
    Stopping(Value),
    /// It saves checkpoints, so a trainer adds no `ModelCheckpoint` of its own.
    Saving(Value),
}

/// An object's address and size, by which the loop knows whose hook has no body. It can then spare
/// a step the waits that only such a body would need.
pub(crate) fn identity<O: ?Sized>(object: &O) -> (usize, usize) {
    (std::ptr::from_ref(object).addr(), size_of_val(object))
}

/// Declares each hook once, for [`Task`], for [`Callback`] and for the loop that calls both.
macro_rules! hooks {
    ($($(#[$doc:meta])* $method:ident: $variant:ident, $scope:ident;)*) => {
        /// A model with its training and validation steps: Lightning's `LightningModule`.
        ///
        /// The `on_` hooks run on every rank, after the callbacks' hooks of the same name.
        /// [`Runner::fit`](crate::Runner::fit) gives their order.
        #[allow(unused_variables)]
        pub trait Task: Module {
            /// What a step receives.
            type Batch: 'static;

            /// Returns the loss: one value, the mean over the batch's samples. With manual
            /// optimization it is only shown to callbacks.
            ///
            /// A fit that can be resumed first tries it on a copy of the task, to tell its run from
            /// others. [`Context::sanity_checking`] is true then, so a step can skip any effect that
            /// it has outside the task.
            fn training_step(&mut self, batch: Self::Batch, context: &mut Context) -> Result<Tensor<1>>;

            /// Logs how well the model does on a batch. Autodiff and dropout are off.
            fn validation_step(&mut self, batch: Self::Batch, context: &mut Context) -> Result<()> {
                Err(Error::invalid("validation data was given, but the task has no validation_step"))
            }

            /// As `validation_step`, for [`Runner::test`](crate::Runner::test).
            fn test_step(&mut self, batch: Self::Batch, context: &mut Context) -> Result<()> {
                Err(Error::invalid("the task has no test_step"))
            }

            /// This has no effect, since a batch is never rounded to half precision.
            #[doc(hidden)]
            fn autocast_batches(&self) -> bool {
                true
            }

            /// What checkpoints keep of it, beyond its weights.
            fn stateful(&mut self) -> Option<&mut dyn Stateful> {
                None
            }

            /// The optimizer and its schedule.
            fn configure_optimizers(&self) -> Result<Optimization>;

            /// The settings to record in logs and checkpoints, as a JSON object.
            fn hyperparameters(&self) -> Value {
                Value::Object(Default::default())
            }

            $($(#[$doc])* fn $method(&mut self, context: &mut Context) -> Result<()> {
                context.outbox.ran_default_hook = Some(identity(self));
                Ok(())
            })*
        }

        /// Code that runs around any task's steps, on every rank.
        ///
        /// [`Runner::fit`](crate::Runner::fit) gives the order of the hooks.
        ///
        /// ```
        /// use nilas_core::{Callback, Context, Result};
        ///
        /// struct StopAt(u64);
        ///
        /// impl<T> Callback<T> for StopAt {
        ///     fn on_step_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        ///         if context.progress().global_step >= self.0 {
        ///             context.request_stop("enough");
        ///         }
        ///         Ok(())
        ///     }
        /// }
        /// ```
        #[allow(unused_variables)]
        pub trait Callback<T> {
            /// Whether it reads metrics to decide something. Its `on_train_epoch_end` then runs
            /// last, when all that was logged has been reduced.
            fn monitors(&self) -> bool {
                false
            }

            /// What it does to a run's result, which tells that run from others.
            fn effect(&self) -> Effect {
                Effect::None
            }

            /// Whether its hooks may change the task in anything but the values of its parameters.
            /// Under `compile = "replay"`, the trainer then checks after them that the recorded step
            /// still holds. It is true by default, except for Nilas's own callbacks.
            fn changes_task(&self) -> bool {
                !std::any::type_name::<Self>().starts_with(concat!(env!("CARGO_CRATE_NAME"), "::"))
            }

            /// What checkpoints keep of it, and under which name.
            fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
                None
            }

            $($(#[$doc])* fn $method(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
                context.outbox.ran_default_hook = Some(identity(self));
                Ok(())
            })*
        }

        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Hook {
            $($variant,)*
        }

        impl Hook {
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($method),)*
                }
            }

            /// Whether all ranks call it at the same point.
            pub fn is_on_all_ranks(self) -> bool {
                !matches!(self.scope(), Scope::TrainBatch | Scope::EvaluationBatch)
                    && !matches!(self, Self::PredictBatchStart | Self::PredictBatchEnd | Self::UpdateApplied | Self::Exception)
            }

            pub fn scope(self) -> Scope {
                match self {
                    $(Self::$variant => Scope::$scope,)*
                }
            }

            pub fn call_task(self, task: &mut impl Task, context: &mut Context) -> Result<()> {
                match self {
                    $(Self::$variant => task.$method(context),)*
                }
            }

            pub fn call<T>(self, callback: &mut dyn Callback<T>, context: &mut Context, task: &mut T) -> Result<()> {
                match self {
                    $(Self::$variant => callback.$method(context, task),)*
                }
            }
        }
    };
}

/// A task that can predict.
pub trait Predict: Task {
    /// A batch's result, as host data, such as a `Vec<f32>` or a `TensorData`.
    type Prediction: Serialize + DeserializeOwned;

    /// Autodiff and dropout are off.
    fn predict_step(
        &mut self,
        batch: Self::Batch,
        context: &mut Context,
    ) -> Result<Self::Prediction>;
}

hooks! {
    /// The first hook of any [`Stage`](crate::Stage). The ranks hold the same weights, and the
    /// loggers are open.
    setup: Setup, Closed;
    /// The optimizers are set up.
    on_fit_start: FitStart, Closed;
    /// Before the few validation batches that precede training.
    on_sanity_check_start: SanityCheckStart, Closed;
    /// After them. Their metrics are discarded.
    on_sanity_check_end: SanityCheckEnd, Closed;
    /// Before the first epoch.
    on_train_start: TrainStart, TrainEpoch;
    /// Before each epoch. A run that resumes within an epoch calls it again for those who keep no
    /// state, and then restores the weights. Keep what it builds up over the epochs through `stateful`.
    on_train_epoch_start: TrainEpochStart, TrainEpoch;
    /// Before each `training_step`.
    on_train_batch_start: TrainBatchStart, TrainBatch;
    /// Between `training_step` and the backward pass.
    on_before_backward: BeforeBackward, TrainBatch;
    /// After the backward pass.
    on_after_backward: AfterBackward, TrainBatch;
    /// The gradients are summed over accumulation and ranks, and not yet applied.
    on_before_optimizer_step: BeforeOptimizerStep, TrainStep;
    /// After each micro-batch; for the last of an update, after that update.
    on_train_batch_end: TrainBatchEnd, TrainBatch;
    /// After each update, also on a rank that had no batch for it.
    on_step_end: StepEnd, TrainStep;
    /// After `on_step_end`, unless the update was skipped. Giving it a body has each step wait for the device.
    on_update_applied: UpdateApplied, Closed;
    /// The model is in evaluation mode.
    on_validation_start: ValidationStart, EvaluationEpoch;
    /// Before the first validation batch.
    on_validation_epoch_start: ValidationEpochStart, EvaluationEpoch;
    /// Before each `validation_step`.
    on_validation_batch_start: ValidationBatchStart, EvaluationBatch;
    /// After each `validation_step`.
    on_validation_batch_end: ValidationBatchEnd, EvaluationBatch;
    /// After the last validation batch, with the steps' metrics reduced.
    on_validation_epoch_end: ValidationEpochEnd, EvaluationEpoch;
    /// The validation metrics are written.
    on_validation_end: ValidationEnd, Closed;
    /// After each epoch and its validation.
    on_train_epoch_end: TrainEpochEnd, TrainEpoch;
    /// After the last epoch.
    on_train_end: TrainEnd, Closed;
    /// The last checkpoints are written.
    on_fit_end: FitEnd, Closed;
    /// The model is in evaluation mode.
    on_test_start: TestStart, EvaluationEpoch;
    /// Before the first `test_step`.
    on_test_epoch_start: TestEpochStart, EvaluationEpoch;
    /// Before each `test_step`.
    on_test_batch_start: TestBatchStart, EvaluationBatch;
    /// After each `test_step`.
    on_test_batch_end: TestBatchEnd, EvaluationBatch;
    /// After the last `test_step`.
    on_test_epoch_end: TestEpochEnd, EvaluationEpoch;
    /// The model is about to leave evaluation mode.
    on_test_end: TestEnd, Closed;
    /// The model is in evaluation mode.
    on_predict_start: PredictStart, Closed;
    /// Before the first `predict_step`.
    on_predict_epoch_start: PredictEpochStart, Closed;
    /// Before each `predict_step`.
    on_predict_batch_start: PredictBatchStart, Closed;
    /// After each `predict_step`.
    on_predict_batch_end: PredictBatchEnd, Closed;
    /// After the last `predict_step`.
    on_predict_epoch_end: PredictEpochEnd, Closed;
    /// The model is about to leave evaluation mode.
    on_predict_end: PredictEnd, Closed;
    /// The last hook of a stage that succeeds.
    teardown: Teardown, Closed;
    /// The last hook on a rank that fails.
    on_exception: Exception, Closed;
}
