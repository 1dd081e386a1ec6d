use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nilas_core::internal::Mirror;
use nilas_core::{
    Callback, ClipAlgorithm, Compile, FitOptions, Limit, LogDir, Logger, Result, Resume, Seed,
    Tuning, ValCheckInterval, files,
};
use nilas_distributed::Engine;
use nilas_precision::{LossScaler, PrecisionMode};

use crate::Accelerator;
use crate::config::value::Setting;
use crate::hardware::Hardware;

/// The settings of a [`Trainer`](crate::Trainer), under Lightning's names.
#[must_use]
pub struct TrainerBuilder<T> {
    pub(crate) settings: Settings,
    pub(crate) callbacks: Vec<Box<dyn Callback<T>>>,
    pub(crate) loggers: Vec<Box<dyn Logger>>,
    /// Those that leave the default ones in place.
    pub(crate) extra_loggers: Vec<Box<dyn Logger>>,
}

/// A switch that is `None` is on, unless `barebones` is.
#[derive(Default)]
pub(crate) struct Settings {
    pub options: FitOptions,
    pub hardware: Hardware,
    pub tuning: Tuning,
    pub nodes: Option<usize>,
    pub engine: Engine,
    pub timeout: Option<Duration>,
    pub precision: PrecisionMode,
    pub scaler: Option<LossScaler>,
    pub log_dir: Option<LogDir>,
    pub logging: Option<bool>,
    pub checkpointing: Option<bool>,
    pub progress_bar: Option<bool>,
    pub model_summary: Option<bool>,
    pub profiler: bool,
    pub detect_anomaly: bool,
    pub barebones: bool,
    pub fast_dev_run: usize,
    pub own_data_per_rank: bool,
    pub reload_every: u64,
    pub max_restarts: u64,
}

/// Declares each setting once: as a method, and as a key for TOML.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($value:ident: $type:ty $(as $argument:ty)?) => $($field:ident).+ $(= $stored:expr)?;)*) => {
        $(
            $(#[$doc])*
            pub fn $name(mut self, $value: settings!(@argument $type $(, $argument)?)) -> Self {
                let $value: $type = $value.into();
                self.settings.$($field).+ = settings!(@stored $value $(, $stored)?);
                self
            }
        )*

        /// The names of the settings that files and the environment can give.
        pub(crate) const NAMES: &[&str] = &[$(stringify!($name)),*];

        pub(crate) fn set(self, key: &str, value: &serde_json::Value) -> serde_json::Result<Self> {
            match key {
                $(stringify!($name) => Ok(self.$name(<$type>::read(value.clone())?)),)*
                _ => Err(serde::de::Error::unknown_field(key, Self::NAMES)),
            }
        }
    };
    (@argument $type:ty) => { $type };
    (@argument $type:ty, $any:ty) => { impl Into<$type> };
    (@stored $value:ident) => { $value };
    (@stored $value:ident, $stored:expr) => { $stored };
}

impl<T> TrainerBuilder<T> {
    pub(crate) fn new() -> Self {
        Self {
            settings: Settings::default(),
            callbacks: Vec::new(),
            loggers: Vec::new(),
            extra_loggers: Vec::new(),
        }
    }

    // `as _` takes anything that converts to the type.
    settings! {
        /// What kind of device to train on.
        accelerator(kind: Accelerator) => hardware.accelerator;
        /// The number of ranks on each machine. By default, one for each GPU, or one on the CPU.
        devices(count: Option<usize> as _) => hardware.devices;
        /// Each rank's GPU.
        gpus(indices: Option<Vec<usize>> as _) => hardware.gpus;
        /// The number of machines, for our own launcher; see [`Job::num_nodes`](nilas_distributed::Job::num_nodes).
        num_nodes(count: usize) => nodes = Some(count);
        /// Whether `BatchNorm` layers take their statistics over all ranks' batches.
        sync_batchnorm(on: bool) => options.sync_batchnorm;
        /// Whether gradients are rounded to `bf16` to travel between ranks, which halves their bytes.
        bf16_gradients(on: bool) => options.bf16_gradients;
        /// Whether each rank keeps the optimizer's state for only its share of the parameters.
        shard_optimizer(on: bool) => options.shard_optimizer;
        /// Whether large parameters, their gradients and their optimizer's state are divided among the
        /// ranks, as by PyTorch's FSDP.
        shard_parameters(on: bool) => options.shard_parameters;
        /// How many ranks hold one copy of the sharded parameters between them; by default, all. The GPUs
        /// of one machine keep the weights' traffic within it.
        shard_group_size(ranks: Option<usize> as _) => options.shard_group_size;
        /// Whether checkpoints hold the frozen weights that are still as the program supplied
        /// them. If not, it must supply the same to a resume, which checks them by hash.
        save_frozen_weights(on: bool) => options.save_frozen_weights;
        /// What carries gradients between ranks.
        engine(engine: Engine) => engine;
        /// How long a rank may wait for another, or stay in one step or hook; 30 minutes by default.
        timeout(timeout: Duration) => timeout = Some(timeout);
        /// The float types of steps and weights; `f32` by default.
        precision(mode: PrecisionMode) => precision;
        /// How steps run on a GPU: compiled by default.
        compile(mode: Compile) => options.compile;
        /// Whether Nilas's own `f32` products on a GPU may use TF32, as they do by default.
        tf32(on: bool) => tuning.tf32;
        /// Whether Nilas's own GPU operations must repeat to the bit.
        deterministic(on: bool) => tuning.deterministic;
        /// Whether convolution kernels are timed for each new shape, as they are by default.
        benchmark(on: bool) => tuning.benchmark;
        /// Whether small, recurring passes of Nilas's own operations become CUDA graphs, as by default.
        cuda_graphs(on: bool) => tuning.graphs;
        /// With neither this, `max_steps` nor `max_time`, 1,000.
        max_epochs(epochs: Option<u64> as _) => options.max_epochs;
        /// A request to stop waits for this many whole epochs.
        min_epochs(epochs: u64) => options.min_epochs;
        /// Counts updates attempted.
        max_steps(steps: Option<u64> as _) => options.max_steps;
        /// A request to stop waits for this many steps.
        min_steps(steps: u64) => options.min_steps;
        /// Requests a stop after this much training.
        max_time(time: Option<Duration> as _) => options.max_time;
        /// Micro-batches that each rank puts into an update; 1 by default.
        accumulate_grad_batches(batches: usize) => options.accumulate_grad_batches;
        /// The limit on the gradient.
        gradient_clip_val(limit: Option<f64> as _) => options.gradient_clip_val;
        /// What that limits: by default, the length of all gradients together.
        gradient_clip_algorithm(algorithm: ClipAlgorithm) => options.gradient_clip_algorithm;
        /// A count of batches for each rank, or a fraction of the epoch.
        limit_train_batches(limit: Limit as _) => options.limit_train_batches;
        /// A count of batches for each rank, or a fraction. 0 turns validation off.
        limit_val_batches(limit: Limit as _) => options.limit_val_batches;
        /// A count of batches for each rank, or a fraction.
        limit_test_batches(limit: Limit as _) => options.limit_test_batches;
        /// A count of batches for each rank, or a fraction.
        limit_predict_batches(limit: Limit as _) => options.limit_predict_batches;
        /// Unless it is 0, replaces the training and validation limits and turns shuffling off.
        overfit_batches(limit: Limit as _) => options.overfit_batches
            = Some(limit).filter(|limit| !matches!(limit, Limit::Batches(0) | Limit::Fraction(0.0)));
        /// A count of batches for each rank, a fraction of the epoch, or a time.
        val_check_interval(interval: ValCheckInterval as _) => options.val_check_interval;
        /// Which epochs are validated. With `None`, an interval of batches runs across epochs.
        check_val_every_n_epoch(epochs: Option<u64> as _) => options.check_val_every_n_epoch;
        /// Validation batches that each rank tries before training: 2 by default, and `None` is all.
        num_sanity_val_steps(batches: Option<usize> as _) => options.num_sanity_val_steps;
        /// Updates between rows of training metrics; 50 by default.
        log_every_n_steps(steps: u64) => options.log_every_n_steps;
        /// Where the default loggers and checkpoints go; the working directory by default.
        default_root_dir(folder: PathBuf as _) => options.default_root_dir = files::expand_home(folder);
        /// The very folder for this run's logs and checkpoints, in place of a new `version_N`. It is
        /// short for `log_dir(LogDir::exactly(folder))`.
        run_dir(folder: PathBuf as _) => log_dir = Some(LogDir::exactly(folder));
        /// Where checkpoints go, in place of the log folder's `checkpoints`.
        checkpoint_dir(folder: Option<PathBuf> as _) => options.checkpoint_dir = folder.map(files::expand_home);
        /// Where a fit starts: by default, where the same run left off.
        resume(resume: Resume) => options.resume = Some(match resume {
            Resume::From(path) => Resume::From(files::expand_home(path)),
            other => other,
        });
        /// The longest between checkpoints to resume from; ten minutes by default.
        resume_interval(time: Duration) => options.resume_interval;
        /// How often the launcher starts the ranks again after a failure, from the last checkpoint.
        max_restarts(restarts: u64) => max_restarts;
        /// The root of the run's randomness, in place of the one that `seed_everything` set.
        seed(seed: Seed) => options.seed;
        /// Whether the ranks divide each source between them, as they do by default. Otherwise each
        /// reads all of its own; see [`PerRank`](nilas_core::PerRank).
        use_distributed_sampler(on: bool) => own_data_per_rank = !on;
        /// How often a data module is asked for new loaders; with 0, the default, never.
        reload_dataloaders_every_n_epochs(epochs: u64) => reload_every;
        /// Whether a trainer that was given no logger writes CSV, TensorBoard events and
        /// `report.html`, as it does by default.
        enable_logging(on: bool) => logging = Some(on);
        /// Whether loggers get the task's hyperparameters, as they do by default.
        enable_autolog_hparams(on: bool) => options.enable_autolog_hparams;
        /// Whether a trainer keeps checkpoints to resume from, and gets a `ModelCheckpoint` if it was
        /// given none. It does by default.
        enable_checkpointing(on: bool) => checkpointing = Some(on);
        /// Whether there is a `ProgressBar`, as there is by default.
        enable_progress_bar(on: bool) => progress_bar = Some(on);
        /// Whether there is a `ModelSummary`, as there is by default.
        enable_model_summary(on: bool) => model_summary = Some(on);
        /// Whether there is a [`Profiler`](nilas_core::Profiler).
        profiler(on: bool) => profiler;
        /// Whether a loss that isn't finite is an error at once, which makes each step wait for it.
        detect_anomaly(on: bool) => detect_anomaly;
        /// Turns off logs, checkpoints, the bar, the summary and the sanity check, for measuring speed.
        barebones(on: bool) => barebones;
        /// Unless it is 0, runs that many batches of each kind, with no sanity check, logs,
        /// checkpoints or early stop.
        fast_dev_run(batches: usize) => fast_dev_run;
    }

    /// The loss scaler for `16-mixed`, in place of the default one.
    pub fn loss_scaler(mut self, scaler: LossScaler) -> Self {
        self.settings.scaler = Some(scaler);
        self
    }

    /// Where the default loggers write, in place of `<default_root_dir>/lightning_logs/version_N`.
    pub fn log_dir(mut self, location: LogDir) -> Self {
        self.settings.log_dir = Some(location);
        self
    }

    /// Adds a callback.
    pub fn callback(mut self, callback: impl Callback<T> + 'static) -> Self {
        self.callbacks.push(Box::new(callback));
        self
    }

    /// Adds a logger, in place of the default ones.
    pub fn logger(mut self, logger: impl Logger + 'static) -> Self {
        self.loggers.push(Box::new(logger));
        self
    }

    /// Adds a logger, and keeps the default ones.
    pub fn extra_logger(mut self, logger: impl Logger + 'static) -> Self {
        self.extra_loggers.push(Box::new(logger));
        self
    }

    /// Keeps the run in the folder of a mirror, such as `nilas_s3::S3Mirror`, which copies it
    /// elsewhere. A machine with an empty disk resumes from the copy.
    pub fn mirror(mut self, mirror: impl Mirror + 'static) -> Self {
        self.settings.options.mirror = Some(Arc::new(mirror));
        self
    }

    /// Has the fields of a program's settings join the task's hyperparameters.
    #[doc(hidden)]
    pub fn program_settings(mut self, fields: serde_json::Map<String, serde_json::Value>) -> Self {
        self.settings.options.settings = Some(fields);
        self
    }

    /// Whether these settings put the job on GPUs.
    pub fn uses_gpus(&self) -> Result<bool> {
        Ok(self.settings.hardware.chosen_gpus()?.is_some())
    }
}
