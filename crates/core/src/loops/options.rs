//! The loops' settings.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use crate::persist::decision::Limits;
use crate::persist::key::{Facts, RunKey};
use crate::persist::mirror::Mirror;
use crate::{ClipAlgorithm, Compile, Error, Result, Resume, Seed, ensure, files};

/// How much of an epoch is used.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// Every batch.
    #[default]
    All,
    /// At most this many batches on each rank.
    Batches(usize),
    /// This part of the batches, rounded down.
    Fraction(f64),
}

/// How often a training epoch is validated. It happens between updates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ValCheckInterval {
    /// At its end.
    #[default]
    Epoch,
    /// After every this many of a rank's batches.
    Batches(usize),
    /// After every this part of its batches, rounded down.
    Fraction(f64),
    /// When this long has passed since the last time.
    Time(Duration),
}

impl FromStr for Limit {
    type Err = Error;

    /// As in Lightning, a whole number counts batches and a float is a fraction.
    fn from_str(text: &str) -> Result<Self> {
        match (text.parse(), text.parse()) {
            (Ok(batches), _) => Ok(Self::Batches(batches)),
            (_, Ok(fraction @ 0.0..)) => Ok(Self::Fraction(fraction)),
            _ => Err(Error::invalid(format!("{text} is no count of batches or fraction"))),
        }
    }
}

crate::deserialize_by_parsing!(Limit);

impl Limit {
    /// The same limit on the batches of all ranks together.
    pub(super) fn on_all(self, ranks: usize) -> Self {
        match self {
            Self::Batches(each) => Self::Batches(each.saturating_mul(ranks)),
            Self::All | Self::Fraction(_) => self,
        }
    }

    fn value(self) -> Value {
        match self {
            Self::All | Self::Fraction(1.0) => json!(1.0),
            Self::Batches(count) => json!(count),
            Self::Fraction(fraction) => json!(fraction),
        }
    }
}

impl ValCheckInterval {
    fn value(self) -> Value {
        match self {
            Self::Epoch | Self::Fraction(1.0) => json!(1.0),
            Self::Batches(count) => json!(count),
            Self::Fraction(fraction) => json!(fraction),
            Self::Time(time) => json!(format!("{} s", time.as_secs_f64())),
        }
    }
}

macro_rules! conversions {
    ($($from:ty => $to:ident::$variant:ident,)*) => {$(
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                Self::$variant(value)
            }
        }
    )*};
}
conversions! {
    usize => Limit::Batches,
    f64 => Limit::Fraction,
    usize => ValCheckInterval::Batches,
    f64 => ValCheckInterval::Fraction,
    Duration => ValCheckInterval::Time,
}

/// The loops' settings. Names and defaults are those of Lightning's `Trainer`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FitOptions {
    /// With neither this, `max_steps` nor `max_time`, 1,000.
    pub max_epochs: Option<u64>,
    /// A request to stop waits for this many whole epochs.
    pub min_epochs: u64,
    /// Counts updates attempted; with manual optimization, batches.
    pub max_steps: Option<u64>,
    /// A request to stop waits for this many steps.
    pub min_steps: u64,
    /// Requests a stop after this much training.
    pub max_time: Option<Duration>,
    /// Micro-batches that each rank puts into an update.
    pub accumulate_grad_batches: usize,
    /// The limit on the gradient.
    pub gradient_clip_val: Option<f64>,
    /// What that limits.
    pub gradient_clip_algorithm: ClipAlgorithm,
    /// Whether `BatchNorm` layers take their statistics over all ranks' batches.
    pub sync_batchnorm: bool,
    /// Whether gradients are rounded to `bf16` to travel between ranks.
    pub bf16_gradients: bool,
    /// Whether each rank keeps the optimizer's state for only its share of the parameters.
    pub shard_optimizer: bool,
    /// Whether large parameters, their gradients and their optimizer's state are divided among the ranks.
    pub shard_parameters: bool,
    /// How many ranks hold one copy of the sharded parameters between them; by default, all.
    pub shard_group_size: Option<usize>,
    /// Whether checkpoints hold the frozen weights that are still as the program supplied them.
    /// If not, the program must supply the same to a resume, which checks them by hash.
    pub save_frozen_weights: bool,
    /// Keeps a copy of the run's folder elsewhere.
    #[doc(hidden)]
    pub mirror: Option<Arc<dyn Mirror>>,
    /// The program's settings, which join the task's hyperparameters.
    #[doc(hidden)]
    pub settings: Option<serde_json::Map<String, Value>>,
    /// An id that the job keeps when a launcher or a scheduler starts it again.
    #[doc(hidden)]
    pub job_id: Option<String>,
    /// Whether that has happened. The job's run is then never started afresh.
    #[doc(hidden)]
    pub is_restart: bool,
    /// How steps run on a GPU.
    pub compile: Compile,
    /// How much of each training epoch is used.
    pub limit_train_batches: Limit,
    /// How much of each validation source is used. None of it turns validation off.
    pub limit_val_batches: Limit,
    /// How much of each test source is used.
    pub limit_test_batches: Limit,
    /// How much of the data to predict on is used.
    pub limit_predict_batches: Limit,
    /// Replaces the training and validation limits, and turns shuffling off.
    pub overfit_batches: Option<Limit>,
    /// How often an epoch is validated.
    pub val_check_interval: ValCheckInterval,
    /// Which epochs are validated. With `None`, an interval of batches runs across epochs.
    pub check_val_every_n_epoch: Option<u64>,
    /// Batches of each validation source that each rank tries before training; `None` is all.
    pub num_sanity_val_steps: Option<usize>,
    /// Updates between rows of training metrics.
    pub log_every_n_steps: u64,
    /// Whether loggers get the task's hyperparameters.
    pub enable_autolog_hparams: bool,
    /// Where checkpoints go when no logger has a folder.
    pub default_root_dir: PathBuf,
    /// Where checkpoints go, in place of the log folder's `checkpoints`.
    pub checkpoint_dir: Option<PathBuf>,
    /// Where a fit starts. With `None` it also keeps no checkpoints to resume from, and leaves
    /// signals alone.
    pub resume: Option<Resume>,
    /// A checkpoint to resume from is written with every other, after each epoch, and at least
    /// this often; ten minutes by default.
    pub resume_interval: Duration,
    /// The root of all the run's randomness.
    pub seed: Seed,
}

impl Default for FitOptions {
    fn default() -> Self {
        Self {
            max_epochs: None,
            min_epochs: 0,
            max_steps: None,
            min_steps: 0,
            max_time: None,
            accumulate_grad_batches: 1,
            gradient_clip_val: None,
            gradient_clip_algorithm: ClipAlgorithm::Norm,
            sync_batchnorm: false,
            bf16_gradients: false,
            shard_optimizer: false,
            shard_parameters: false,
            shard_group_size: None,
            save_frozen_weights: true,
            mirror: None,
            settings: None,
            job_id: None,
            is_restart: false,
            compile: Compile::default(),
            limit_train_batches: Limit::All,
            limit_val_batches: Limit::All,
            limit_test_batches: Limit::All,
            limit_predict_batches: Limit::All,
            overfit_batches: None,
            val_check_interval: ValCheckInterval::Epoch,
            check_val_every_n_epoch: Some(1),
            num_sanity_val_steps: Some(2),
            log_every_n_steps: 50,
            enable_autolog_hparams: true,
            default_root_dir: ".".into(),
            checkpoint_dir: None,
            resume: None,
            resume_interval: Duration::from_secs(600),
            seed: Seed::global(),
        }
    }
}

impl FitOptions {
    pub(super) fn is_unbounded(&self) -> bool {
        self.max_epochs.is_none() && self.max_steps.is_none() && self.max_time.is_none()
    }

    pub(super) fn limits(&self) -> Limits {
        const DEFAULT_EPOCHS: u64 = 1000;
        Limits {
            max_epochs: self.max_epochs.or(self.is_unbounded().then_some(DEFAULT_EPOCHS)),
            max_steps: self.max_steps,
            max_time: self.max_time,
            min_epochs: self.min_epochs,
            min_steps: self.min_steps,
        }
    }

    /// Puts each setting that bears on a fit's result into its group of `key`, and returns the others
    /// that ranks must agree on.
    pub(super) fn describe(&self, key: &mut RunKey, ranks: usize) -> Facts {
        // Every field is named, so that a new one has to be given its place.
        let Self {
            max_epochs,
            min_epochs,
            max_steps,
            min_steps,
            max_time,
            accumulate_grad_batches,
            gradient_clip_val,
            gradient_clip_algorithm,
            sync_batchnorm,
            bf16_gradients,
            shard_optimizer,
            shard_parameters,
            shard_group_size,
            save_frozen_weights: _,
            mirror: _,
            settings: _,
            job_id: _,
            is_restart: _,
            compile,
            limit_train_batches,
            limit_val_batches,
            limit_test_batches,
            limit_predict_batches,
            overfit_batches,
            val_check_interval,
            check_val_every_n_epoch,
            num_sanity_val_steps,
            log_every_n_steps,
            enable_autolog_hparams: _,
            default_root_dir: _,
            ref checkpoint_dir,
            ref resume,
            resume_interval,
            seed,
        } = *self;
        key.data.insert("the seed", seed.0);
        key.length.insert("max_epochs", max_epochs);
        key.length.insert("min_epochs", min_epochs);
        key.length.insert("max_steps", max_steps);
        key.length.insert("min_steps", min_steps);
        key.monitoring.insert("max_time in seconds", max_time.map(|time| time.as_secs_f64()));
        key.method.insert("gradient_clip_val", gradient_clip_val);
        key.method.insert(
            "gradient_clip_algorithm",
            gradient_clip_val.map(|_| gradient_clip_algorithm.name()),
        );
        key.method.insert("sync_batchnorm", sync_batchnorm);
        key.method.insert("whether batches are overfitted", overfit_batches.is_some());
        key.adjustable.insert("bf16_gradients", bf16_gradients);
        key.adjustable.insert("val_check_interval", val_check_interval.value());
        key.adjustable.insert("check_val_every_n_epoch", check_val_every_n_epoch);
        key.monitoring.insert("limit_val_batches", limit_val_batches.value());
        for (name, limit) in [
            ("accumulate_grad_batches", Limit::Batches(accumulate_grad_batches)),
            ("limit_train_batches", overfit_batches.unwrap_or(limit_train_batches)),
        ] {
            key.per_rank.insert(name.into(), [limit.value(), limit.on_all(ranks).value()]);
        }

        let mut others = Facts::default();
        others.insert("shard_optimizer", shard_optimizer);
        others.insert("shard_parameters", shard_parameters);
        others.insert("shard_group_size", shard_group_size);
        others.insert("compile", compile.name());
        others.insert("limit_test_batches", limit_test_batches.value());
        others.insert("limit_predict_batches", limit_predict_batches.value());
        others.insert("num_sanity_val_steps", num_sanity_val_steps);
        others.insert("log_every_n_steps", log_every_n_steps);
        others.insert(
            "checkpoint_dir",
            checkpoint_dir.as_ref().map(|folder| folder.to_string_lossy()),
        );
        others.insert("resume_interval in seconds", resume_interval.as_secs_f64());
        others.insert(
            "resume",
            resume.as_ref().map(|resume| match resume {
                Resume::Auto => "auto".into(),
                Resume::Never => "never".into(),
                Resume::From(path) => path.to_string_lossy(),
            }),
        );
        others
    }

    /// The settings in which ranks can't differ.
    pub(super) fn shared_by_ranks(&self) -> Facts {
        let mut key = RunKey::default();
        let mut facts = self.describe(&mut key, 1);
        for group in [key.data, key.length, key.monitoring, key.method, key.adjustable] {
            facts.0.extend(group.0);
        }
        facts.0.extend(key.per_rank.into_iter().map(|(name, [each, _])| (name, each)));
        facts
    }

    /// Checks what can be checked without the data.
    pub fn check(&self) -> Result<()> {
        files::check_local(&self.default_root_dir)
            .map_err(|error| error.context("default_root_dir"))?;
        if let Some(folder) = &self.checkpoint_dir {
            files::check_local(folder).map_err(|error| error.context("checkpoint_dir"))?;
        }
        if let Some(Resume::From(path)) = &self.resume {
            files::check_local(path).map_err(|error| error.context("resume"))?;
        }
        for (name, count) in [
            ("accumulate_grad_batches", self.accumulate_grad_batches as u64),
            ("log_every_n_steps", self.log_every_n_steps),
            ("check_val_every_n_epoch", self.check_val_every_n_epoch.unwrap_or(1)),
        ] {
            ensure!(count > 0, "{name} must be at least 1");
        }
        for (name, is_on) in [
            ("shard_optimizer, which it includes", self.shard_optimizer),
            ("sync_batchnorm", self.sync_batchnorm),
            ("a mirror", self.mirror.is_some()),
        ] {
            ensure!(!(self.shard_parameters && is_on), "shard_parameters rules out {name}");
        }
        ensure!(
            self.shard_parameters || self.shard_group_size.is_none(),
            "shard_group_size needs shard_parameters"
        );
        if let Some(limit) = self.gradient_clip_val {
            ensure!(limit as f32 > 0.0, "gradient_clip_val must be above 0, not {limit}");
        }
        for (name, limit) in [
            ("limit_train_batches", self.limit_train_batches),
            ("limit_val_batches", self.limit_val_batches),
            ("limit_test_batches", self.limit_test_batches),
            ("limit_predict_batches", self.limit_predict_batches),
            ("overfit_batches", self.overfit_batches.unwrap_or_default()),
        ] {
            if let Limit::Fraction(fraction) = limit {
                ensure!(
                    (0.0..=1.0).contains(&fraction),
                    "{name} as a fraction must be from 0 to 1, not {fraction}"
                );
            }
        }
        let across_epochs = self.check_val_every_n_epoch.is_none();
        match self.val_check_interval {
            ValCheckInterval::Batches(count) => {
                ensure!(count > 0, "val_check_interval must be at least 1")
            }
            ValCheckInterval::Fraction(fraction) => {
                ensure!(
                    fraction > 0.0 && fraction <= 1.0,
                    "val_check_interval as a fraction must be above 0 and at most 1, not {fraction}"
                );
                ensure!(
                    !across_epochs,
                    "val_check_interval can't be a fraction without check_val_every_n_epoch"
                );
            }
            ValCheckInterval::Epoch | ValCheckInterval::Time(_) => {}
        }
        Ok(())
    }
}
