//! The settings of `icevae train`.

use std::path::PathBuf;

use nilas_models::{DataOptions, Date, IceVaeConfig, Training};
use nilas_trainer::config::Table;
use nilas_trainer::core::{Limit, Result, ensure};
use nilas_trainer::prelude::{Accelerator, Engine, PrecisionMode, Resume};
use serde::Deserialize;
use serde_json::Value;

use super::values::{Size, limit};

/// The default weight of the KL term, for each value of a batch. The term is a sum over the batch
/// and the error is a mean, so a fixed weight would collapse the posterior on a large grid.
const KL_WEIGHT_PER_VALUE: f64 = 1e-3;

pub struct Settings {
    /// The task's name.
    pub name: String,
    pub run: RunSettings,
    pub training: Training,
    pub options: DataOptions,
    pub(super) model: IceVaeConfig,
    /// All of the above, as they were written.
    pub(super) written: Table,
    /// The value that the hyperparameters leave out, as those of stored runs do.
    pub(super) unlisted_squared_error_steps: u64,
}

/// `tasks/25km_525.toml` explains each.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunSettings {
    #[serde(default)]
    pub data: Vec<PathBuf>,
    pub size: Option<Size>,
    pub coarsen: usize,
    pub start_time: Option<Date>,
    pub end_time: Option<Date>,
    pub val_start_time: Option<Date>,
    pub val_end_time: Option<Date>,
    pub input_length: usize,
    pub pred_length: usize,
    pub gradient_clip_val: Option<f64>,
    pub seed: u64,
    pub max_epochs: Option<u64>,
    pub max_steps: Option<u64>,
    pub batch_size: usize,
    pub accumulate_grad_batches: usize,
    #[serde(default, deserialize_with = "limit")]
    pub limit_train_batches: Limit,
    #[serde(default, deserialize_with = "limit")]
    pub limit_val_batches: Limit,
    pub num_sanity_val_steps: usize,
    pub log_every_n_steps: u64,
    pub patience: u32,
    pub accelerator: Accelerator,
    pub devices: Option<usize>,
    pub gpus: Option<Vec<usize>>,
    pub num_nodes: usize,
    pub bf16_gradients: bool,
    pub shard_optimizer: bool,
    pub shard_parameters: bool,
    pub engine: Engine,
    pub precision: Option<PrecisionMode>,
    pub num_workers: usize,
    pub pin_memory: bool,
    pub recompute: bool,
    pub squared_error_steps: u64,
    pub out: Option<PathBuf>,
    pub ckpt_dir: Option<PathBuf>,
    pub checkpoint_every_n_steps: Option<u64>,
    pub checkpoint_every_n_minutes: u64,
    pub resume: Resume,
    pub max_restarts: u64,
    pub timeout: u64,
}

/// The fields of [`RunSettings`] that the first task's file leaves unset.
pub(super) const UNSET: [&str; 16] = [
    "data",
    "size",
    "start_time",
    "end_time",
    "val_start_time",
    "val_end_time",
    "gradient_clip_val",
    "max_steps",
    "limit_train_batches",
    "limit_val_batches",
    "devices",
    "gpus",
    "precision",
    "out",
    "ckpt_dir",
    "checkpoint_every_n_steps",
];

impl Settings {
    /// The model for data of this many variables.
    pub fn model(&self, channels: usize) -> Result<IceVaeConfig> {
        let mut model = self.model.clone();
        for (name, value) in
            [("in_channels", &mut model.in_channels), ("out_channels", &mut model.out_channels)]
        {
            ensure!(
                !self.written.contains_key(name) || *value == channels,
                "{name} is {value}, but the data has {channels}"
            );
            *value = channels;
        }
        model.check()?;
        Ok(model)
    }

    /// The loss and the optimizer for clips of this many variables on this grid.
    pub fn training_for(&self, channels: usize, [rows, columns]: [usize; 2]) -> Training {
        let mut training = self.training.clone();
        if !self.written.contains_key("kl_weight") {
            let days = self.run.input_length + self.run.pred_length;
            let sizes = [self.run.batch_size, channels, days, rows, columns];
            let values: f64 = sizes.iter().map(|&size| size as f64).product();
            training.kl_weight = KL_WEIGHT_PER_VALUE / values;
        }
        training
    }

    /// What `hparams.yaml` records beside the model's and the loss's settings. A run resumes only
    /// with the same, so none of them says where or for how long it runs.
    pub fn hyperparameters(&self) -> Value {
        let run = &self.run;
        let mut all = serde_json::json!({
            "batch_size": run.batch_size,
            "input_length": run.input_length,
            "pred_length": run.pred_length,
            "seed": run.seed,
        });
        if run.squared_error_steps != self.unlisted_squared_error_steps {
            all["squared_error_steps"] = run.squared_error_steps.into();
        }
        all
    }

    pub(super) fn check(&self) -> Result<()> {
        let run = &self.run;
        for (name, value) in [
            ("input_length", run.input_length as u64),
            ("batch_size", run.batch_size as u64),
            ("checkpoint_every_n_steps", run.checkpoint_every_n_steps.unwrap_or(1)),
        ] {
            ensure!(value > 0, "{name} must be at least 1");
        }
        self.training.check()
    }
}
