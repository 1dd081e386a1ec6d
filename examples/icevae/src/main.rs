//! Trains and runs IceVAE, a 3D autoencoder of Arctic sea ice.

mod bench;
mod coding;
mod data;
mod evaluate;
mod figure;
mod first_release;
mod flags;
mod forecast;
mod html;
mod inspect;
mod maps;
mod output;
mod settings;
mod train;
mod verify;

use std::process::ExitCode;

use clap::Parser;
use coding::Direction;
use nilas_cli::parts::{print, run_program};

/// Trains and runs IceVAE, a 3D autoencoder of Arctic sea ice.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Trains a model.
    Train(Box<flags::TrainFlags>),
    /// Shows a file's or a dataset's dates, gaps and ranges.
    Inspect(inspect::Flags),
    /// Judges a trained model, and writes a report.
    Evaluate(evaluate::Flags),
    /// From days to latents.
    Encode(coding::Flags),
    /// From latents to days.
    Decode(coding::Flags),
    /// Encodes and decodes.
    Reconstruct(coding::Flags),
    /// Trains a forecaster on a trained model's latents.
    TrainForecaster(Box<forecast::train::Flags>),
    /// Forecasts from a date, as an ensemble.
    Forecast(forecast::issue::Flags),
    /// Scores a forecaster by lead time and region, and writes a report.
    Verify(verify::Flags),
    /// Checks this machine's NVIDIA driver, libraries and GPUs.
    Doctor,
    /// Times a training step on random data.
    Bench(bench::Flags),
}

fn main() -> ExitCode {
    run_program(|command| match command {
        Command::Train(flags) => flags.settings().and_then(|settings| train::train(&settings)),
        Command::Inspect(flags) => inspect::inspect(&flags),
        Command::Evaluate(flags) => evaluate::evaluate(&flags),
        Command::Encode(flags) => coding::run(&flags, Direction::Encode),
        Command::Decode(flags) => coding::run(&flags, Direction::Decode),
        Command::Reconstruct(flags) => coding::run(&flags, Direction::Both),
        Command::TrainForecaster(flags) => forecast::train::train(&flags),
        Command::Forecast(flags) => forecast::issue::forecast(&flags),
        Command::Verify(flags) => verify::verify(&flags),
        Command::Doctor => nilas_cli::parts::doctor(),
        Command::Bench(flags) => bench::bench(&flags),
    })
}
