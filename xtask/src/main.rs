//! The workspace's chores: `cargo xtask --help`.

mod bundle;
mod cargo;
mod gpu_test;

use std::process::ExitCode;

use clap::Parser;

/// The workspace's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Builds the GPU tests, and runs them or bundles them.
    GpuTest(gpu_test::Flags),
}

fn main() -> ExitCode {
    let outcome = match Chore::parse() {
        Chore::GpuTest(flags) => gpu_test::run(&flags),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
