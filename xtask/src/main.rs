//! The workspace's chores: `cargo xtask --help`.

mod architectures;
mod bench;
mod bundle;
mod cargo;
mod chaos;
mod compat;
mod gpu_test;
mod package;
mod readme;

use std::process::ExitCode;

use clap::Parser;

/// The workspace's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Builds the GPU tests, and runs them or bundles them.
    GpuTest(gpu_test::Flags),
    /// Compares imported models and operations with PyTorch's own results.
    Architectures(architectures::Flags),
    /// Times Nilas and its PyTorch peers one after the other, and prints a table.
    Bench(bench::Flags),
    /// Breaks real runs with kills, signals, damaged files, a failing logger and a full disk, and checks how they end.
    Chaos(chaos::Flags),
    /// Builds each release's examples on today's crates, and resumes what the release stored.
    Compat,
    /// Packages the committed crates, installs icevae from the packages and from git, and trains with each and with both wheels.
    Package,
    /// Follows the README's steps in a new crate, and checks that its dependencies resolve.
    Readme,
}

fn main() -> ExitCode {
    let outcome = match Chore::parse() {
        Chore::GpuTest(flags) => gpu_test::run(&flags),
        Chore::Architectures(flags) => architectures::run(&flags),
        Chore::Bench(flags) => bench::run(&flags),
        Chore::Chaos(flags) => chaos::run(&flags),
        Chore::Compat => compat::run(),
        Chore::Package => package::run(),
        Chore::Readme => readme::run(),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
