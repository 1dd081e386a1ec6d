//! Trains and runs IceVAE, a 3D autoencoder of Arctic sea ice.

mod bench;
mod data;
mod flags;
mod maps;
mod npy;
mod reconstruct;
mod settings;
mod train;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// Trains and runs IceVAE, a 3D autoencoder of Arctic sea ice.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Trains a model.
    Train(Box<flags::TrainFlags>),
    /// Encodes and decodes a clip with a trained model.
    Reconstruct(reconstruct::Flags),
    /// Times a training step on random data.
    Bench(bench::Flags),
}

fn main() -> ExitCode {
    let command = Command::parse_from(flags::with_underscores(std::env::args_os()));
    nilas_trainer::print_diagnostics();
    let outcome = match command {
        Command::Train(flags) => flags.settings().and_then(|settings| train::train(&settings)),
        Command::Reconstruct(flags) => reconstruct::reconstruct(&flags),
        Command::Bench(flags) => bench::bench(&flags),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "error: {error}");
    ExitCode::from(error.exit_status())
}

/// Prints a result. A reader that has gone away is no reason to fail a finished run.
fn print(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
