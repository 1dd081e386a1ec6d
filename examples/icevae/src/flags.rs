//! The flags of `icevae train`, each of which overrides the setting of its name.

use std::path::PathBuf;

use clap::Args;
use nilas_trainer::config::to_table;
use nilas_trainer::core::Result;
use serde::Serialize;
use serde_json::json;

use crate::settings::{self, Settings};

#[derive(Args, Serialize)]
#[command(rename_all = "snake_case", args_override_self = true)]
pub struct TrainFlags {
    /// demo, tiny, nsidc, native, 25km_525, or a TOML file of settings.
    #[arg(long, default_value = "demo", value_name = "NAME|FILE.toml")]
    #[serde(skip)]
    task: PathBuf,
    /// A folder of daily files, a list of their paths, or a file of many days. Repeat it for several
    /// channels. Without it, the data is generated.
    #[arg(long, value_name = "PATH")]
    data: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    options: nilas_models::DataOptions,
    /// Rows × columns: the data's grid, or a whole fraction of it.
    #[arg(long, value_name = "448*304")]
    size: Option<String>,
    /// Each rank's GPU. 0,0 puts two ranks on one.
    #[arg(long, value_delimiter = ',', num_args = 1, action = clap::ArgAction::Set, value_name = "0,2,6")]
    gpus: Option<Vec<usize>>,
    /// auto, cpu or cuda.
    #[arg(long)]
    accelerator: Option<String>,
    /// The number of ranks on each machine. Under torchrun, srun or mpiexec, the ranks are theirs.
    #[arg(long, value_name = "N")]
    devices: Option<usize>,
    /// The number of machines. Each needs NODE_RANK, MASTER_ADDR and MASTER_PORT.
    #[arg(long, value_name = "N")]
    num_nodes: Option<usize>,
    /// What carries gradients: auto, local, nccl or mpi.
    #[arg(long)]
    engine: Option<String>,
    /// 32, 16-mixed or bf16-mixed. By default 32 on a CPU, and 16-mixed on a GPU.
    #[arg(long)]
    precision: Option<String>,
    /// The most epochs to train for.
    #[arg(long, value_name = "N")]
    max_epochs: Option<u64>,
    /// The most updates to make. Alone, it lifts the task's max_epochs.
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    /// The clips in each rank's batch.
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// The batches that each rank puts into an update.
    #[arg(long, value_name = "N")]
    accumulate_grad_batches: Option<usize>,
    /// A count of batches for each rank, or a fraction such as 0.5.
    #[arg(long, value_name = "N")]
    limit_train_batches: Option<String>,
    /// The same for validation; 0 turns it off.
    #[arg(long, value_name = "N")]
    limit_val_batches: Option<String>,
    /// Each rank's loader threads.
    #[arg(long, value_name = "N")]
    num_workers: Option<usize>,
    /// The root of all randomness.
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Updates between rows of metrics.csv.
    #[arg(long, value_name = "N")]
    log_every_n_steps: Option<u64>,
    /// Saves a checkpoint this often, and not after each epoch.
    #[arg(long, value_name = "N")]
    checkpoint_every_n_steps: Option<u64>,
    /// The folder for checkpoints, in place of checkpoints/ under --out.
    #[arg(long, value_name = "DIR")]
    ckpt_dir: Option<String>,
    /// The folder for the results. By default, `runs/<task>/version_N`.
    #[arg(long, value_name = "DIR")]
    out: Option<String>,
    /// auto, never, or a checkpoint's path. With auto, the same command goes on where it left off.
    #[arg(long, value_name = "FROM")]
    resume: Option<String>,
    /// How often the ranks are started again after one has failed.
    #[arg(long, value_name = "N")]
    max_restarts: Option<u64>,
    /// Any setting of a task file, such as kl_weight=1e-7 or `dim_mult=[1,2,4]`.
    #[arg(long, value_name = "KEY=VALUE")]
    #[serde(skip)]
    set: Vec<String>,
}

impl TrainFlags {
    pub fn settings(&self) -> Result<Settings> {
        let mut given = to_table(self)?;
        // A flag that wasn't given mustn't undo the task file's setting.
        given.retain(|_, value| ![json!(null), json!([]), json!(false)].contains(value));
        settings::read(&self.task, &self.set, given)
    }
}
