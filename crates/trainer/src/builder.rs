use std::path::PathBuf;
use std::time::Duration;

use nilas_core::{
    Callback, Collective, CsvLogger, FitOptions, Limit, Logger, ModelCheckpoint, ModelSummary,
    ProgressBar, Result, Runner, Seed, Task, ensure, gpu,
};
use nilas_distributed::{Engine, Job};
use nilas_precision::{LossScaler, MixedPrecision, PrecisionMode};

use crate::hardware::Hardware;
use crate::{Accelerator, Trainer};

/// The settings of a [`Trainer`], under Lightning's names.
#[must_use]
pub struct TrainerBuilder<T> {
    options: FitOptions,
    hardware: Hardware,
    engine: Engine,
    timeout: Option<Duration>,
    precision: PrecisionMode,
    scaler: Option<LossScaler>,
    callbacks: Vec<Box<dyn Callback<T>>>,
    loggers: Vec<Box<dyn Logger>>,
    enable_logging: bool,
    enable_checkpointing: bool,
    enable_progress_bar: bool,
    enable_model_summary: bool,
}

/// Declares methods that each set one field.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty) => $($field:ident).+ = $stored:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $value: $type) -> Self {
            self.$($field).+ = $stored;
            self
        }
    )*};
}

impl<T: Task> TrainerBuilder<T> {
    pub(crate) fn new() -> Self {
        Self {
            options: FitOptions::default(),
            hardware: Hardware::default(),
            engine: Engine::Auto,
            timeout: None,
            precision: PrecisionMode::F32,
            scaler: None,
            callbacks: Vec::new(),
            loggers: Vec::new(),
            enable_logging: true,
            enable_checkpointing: true,
            enable_progress_bar: true,
            enable_model_summary: true,
        }
    }

    setters! {
        /// What kind of device to train on.
        accelerator(kind: Accelerator) => hardware.accelerator = kind;
        /// The number of ranks. By default, one for each GPU, or one on the CPU.
        devices(count: impl Into<Option<usize>>) => hardware.devices = count.into();
        /// Each rank's GPU.
        gpus(indices: impl Into<Option<Vec<usize>>>) => hardware.gpus = indices.into();
        /// What carries gradients between ranks.
        engine(engine: Engine) => engine = engine;
        /// How long a rank waits for another before the job fails; 30 minutes by default.
        timeout(timeout: Duration) => timeout = Some(timeout);
        /// The float type that steps compute in; `f32` by default.
        precision(mode: PrecisionMode) => precision = mode;
        /// The loss scaler for `16-mixed`, in place of the default one.
        loss_scaler(scaler: LossScaler) => scaler = Some(scaler);
        /// With neither this nor `max_steps`, 1,000.
        max_epochs(epochs: impl Into<Option<u64>>) => options.max_epochs = epochs.into();
        /// Counts updates attempted.
        max_steps(steps: impl Into<Option<u64>>) => options.max_steps = steps.into();
        /// Micro-batches that each rank puts into an update; 1 by default.
        accumulate_grad_batches(batches: usize) => options.accumulate_grad_batches = batches;
        /// The longest that the gradient of all parameters together may be.
        gradient_clip_val(norm: impl Into<Option<f64>>) => options.gradient_clip_val = norm.into();
        /// A count of batches for each rank, or a fraction of the epoch.
        limit_train_batches(limit: impl Into<Limit>) => options.limit_train_batches = limit.into();
        /// A count of batches for each rank, or a fraction. 0 turns validation off.
        limit_val_batches(limit: impl Into<Limit>) => options.limit_val_batches = limit.into();
        /// Validation batches that each rank tries before training; 2 by default.
        num_sanity_val_steps(batches: usize) => options.num_sanity_val_steps = batches;
        /// Updates between rows of training metrics; 50 by default.
        log_every_n_steps(steps: u64) => options.log_every_n_steps = steps;
        /// Where the default logger and checkpoints go; the working directory by default.
        default_root_dir(folder: impl Into<PathBuf>) => options.default_root_dir = folder.into();
        /// The root of the run's randomness, in place of the one that `seed_everything` set.
        seed(seed: Seed) => options.seed = seed;
        /// Whether a trainer that was given no logger gets a [`CsvLogger`], as it does by default.
        enable_logging(on: bool) => enable_logging = on;
        /// Whether a trainer that was given no [`ModelCheckpoint`] gets one, as it does by default.
        enable_checkpointing(on: bool) => enable_checkpointing = on;
        /// Whether there is a [`ProgressBar`], as there is by default.
        enable_progress_bar(on: bool) => enable_progress_bar = on;
        /// Whether there is a [`ModelSummary`], as there is by default.
        enable_model_summary(on: bool) => enable_model_summary = on;
    }

    /// Adds a callback.
    pub fn callback(mut self, callback: impl Callback<T> + 'static) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a logger.
    pub fn logger(mut self, logger: impl Logger + 'static) -> Self {
        self.loggers.push(Box::new(logger));
        self
    }

    /// Whether these settings put the job on GPUs.
    pub fn uses_gpus(&self) -> Result<bool> {
        Ok(self.hardware.chosen_gpus()?.is_some())
    }

    /// Checks the settings and the hardware, and starts the ranks.
    ///
    /// With several ranks the program is executed afresh for each, and this call returns only in
    /// those; see [`Job::launch`]. So check the input before it, and build the model after it.
    pub fn build(mut self) -> Result<Trainer<T>> {
        self.options.check()?;
        let precision = match self.scaler.take() {
            None => self.precision.build(),
            Some(scaler) => {
                ensure!(
                    self.precision == PrecisionMode::F16Mixed,
                    "a loss scaler is for 16-mixed, not {}",
                    self.precision
                );
                Box::new(MixedPrecision::f16(scaler)?)
            }
        };
        let gpus = self.hardware.chosen_gpus()?;
        for &index in gpus.iter().flatten() {
            gpu::describe(index)?.require(self.precision.compute_dtype())?;
        }
        let job = gpus
            .clone()
            .map_or(Job::cpu(self.hardware.devices.unwrap_or(1)), Job::gpus)
            .engine(self.engine);
        let group = self.timeout.into_iter().fold(job, Job::timeout).launch()?;
        if group.rank() == 0 {
            let ranks = match group.world_size() {
                1 => "1 rank".to_owned(),
                ranks => format!("{ranks} ranks"),
            };
            tracing::info!(
                "{ranks} in {} on {}",
                self.precision,
                self.hardware.describe(gpus.as_deref())?
            );
        }
        group.device().seed(self.options.seed.0);

        self.add_defaults();
        let mut runner = Runner::new(group.device());
        (runner.options, runner.precision, runner.collective) =
            (self.options, precision, Box::new(group));
        (runner.callbacks, runner.loggers) = (self.callbacks, self.loggers);
        Ok(Trainer { runner })
    }

    fn add_defaults(&mut self) {
        if self.enable_logging && self.loggers.is_empty() {
            self.loggers.push(Box::new(CsvLogger::new(&self.options.default_root_dir)));
        }
        if self.enable_model_summary {
            self.callbacks.push(Box::new(ModelSummary::new()));
        }
        if self.enable_progress_bar {
            self.callbacks.push(Box::new(ProgressBar::new()));
        }
        let mut names = self
            .callbacks
            .iter_mut()
            .filter_map(|callback| callback.stateful())
            .map(|(name, _)| name);
        if self.enable_checkpointing && !names.any(|name| name == "ModelCheckpoint") {
            self.callbacks.push(Box::new(ModelCheckpoint::new()));
        }
    }
}
