//! The `nilas` program, which trains a model that `nilas.export` has saved. `docs/pytorch.md` is its manual.

mod data;
mod objective;
mod optimization;
mod predictions;
mod run;
mod settings;
mod stages;
mod task;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser};
use nilas_cli::Flags;
use nilas_cli::parts::{doctor, print, run_program};
use nilas_pytorch::Description;
use nilas_trainer::prelude::Stage;

/// Trains a PyTorch model that nilas.export has saved
#[derive(Parser)]
#[command(name = "nilas", version)]
enum Command {
    /// Trains, or resumes a run that has the same settings, and then exports the best weights
    Fit(StageFlags),
    /// Evaluates on validation data
    Validate(StageFlags),
    /// Evaluates on test data
    Test(StageFlags),
    /// Writes the model's outputs for each sample
    Predict(StageFlags),
    /// Runs the graph once, to check it against PyTorch
    Run(run::RunFlags),
    /// Lists the inputs, the parameters and any unsupported operations
    Inspect {
        /// The .pt2 file
        program: PathBuf,
    },
    /// Checks the GPU and its libraries
    Doctor,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
struct StageFlags {
    /// The .pt2 file
    program: PathBuf,
    /// A file or a folder of samples. It may be a folder with train, val and test in it
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// The samples that fit validates on
    #[arg(long, value_name = "PATH")]
    val_data: Option<PathBuf>,
    /// The .safetensors file that fit writes its weights to, or predict its outputs
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    settings: Flags,
}

fn main() -> ExitCode {
    run_program(|command: Command| {
        let (stage, flags) = match command {
            Command::Fit(flags) => (Stage::Fit, flags),
            Command::Validate(flags) => (Stage::Validate, flags),
            Command::Test(flags) => (Stage::Test, flags),
            Command::Predict(flags) => (Stage::Predict, flags),
            Command::Run(flags) => return run::run(&flags),
            Command::Inspect { program } => return Description::read(program).map(print),
            Command::Doctor => return doctor(),
        };
        let StageFlags { program, data, val_data, output, settings } = flags;
        let job = stages::Job::new(stage, program, data, val_data, output)?;
        settings.run(stage, |settings| job.complete(settings), |cli| job.run(&cli))
    })
}
