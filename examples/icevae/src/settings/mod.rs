//! A run's settings: those of a task, under the user's changes.

mod layers;
mod values;

use std::path::PathBuf;

pub use layers::Layers;
use nilas_models::{DataOptions, Date, IceVaeConfig, Training};
use nilas_trainer::core::{Limit, Result, ensure};
use nilas_trainer::prelude::{Accelerator, Engine, PrecisionMode, Resume};
use serde::Deserialize;
use serde_json::{Map, Value};
pub use values::Size;
use values::{limit, optional, paths};

pub struct Settings {
    /// The task's.
    pub name: String,
    pub run: RunSettings,
    pub training: Training,
    pub options: DataOptions,
    model: IceVaeConfig,
    /// All of the above, as they were written.
    written: Map<String, Value>,
    /// The settings of the built-in task that these start from.
    base: Value,
}

/// `tasks/25km_525.toml` explains each.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunSettings {
    #[serde(default, deserialize_with = "paths")]
    pub data: Vec<PathBuf>,
    #[serde(default, deserialize_with = "optional")]
    pub size: Option<Size>,
    pub coarsen: usize,
    #[serde(default, deserialize_with = "optional")]
    pub start_time: Option<Date>,
    #[serde(default, deserialize_with = "optional")]
    pub end_time: Option<Date>,
    #[serde(default, deserialize_with = "optional")]
    pub val_start_time: Option<Date>,
    #[serde(default, deserialize_with = "optional")]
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
    #[serde(default, deserialize_with = "optional")]
    pub out: Option<PathBuf>,
    #[serde(default, deserialize_with = "optional")]
    pub ckpt_dir: Option<PathBuf>,
    pub checkpoint_every_n_steps: Option<u64>,
    pub checkpoint_every_n_minutes: u64,
    pub resume: Resume,
    pub max_restarts: u64,
    pub timeout: u64,
}

const SQUARED_ERROR_STEPS: &str = "squared_error_steps";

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
        // A task's own value is left out, so that runs from before it had one are still found.
        if self.base[SQUARED_ERROR_STEPS] != run.squared_error_steps {
            all[SQUARED_ERROR_STEPS] = run.squared_error_steps.into();
        }
        all
    }

    fn check(&self) -> Result<()> {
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
