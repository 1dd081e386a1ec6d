//! The pieces of a command line, for `nilas` and `icevae`, which have flags and commands of their own.
//! They are no part of the API.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use nilas_trainer::core::{Error, Result, files};

/// Parses the program's arguments, runs it, and reports its error.
pub fn run_program<A: clap::Parser>(program: impl FnOnce(A) -> Result<()>) -> ExitCode {
    let arguments = A::parse_from(with_underscores(std::env::args_os()).map(with_home_expanded));
    nilas_trainer::print_diagnostics();
    let Err(error) = program(arguments) else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "error: {error}");
    ExitCode::from(error.exit_status())
}

/// Prints a result. A reader that has gone away is no reason to fail a finished run.
pub fn print(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Checks the GPU and its libraries, and prints what it finds.
pub fn doctor() -> Result<()> {
    let findings = nilas_trainer::core::doctor();
    findings.iter().for_each(print);
    match findings.iter().filter(|finding| finding.outcome.is_err()).count() {
        0 => Ok(()),
        failed => Err(Error::failed(format!("{failed} of {} checks failed", findings.len()))),
    }
}

/// Lets `--max-epochs` stand for `--max_epochs`.
fn with_underscores(arguments: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    arguments.map(|argument| match argument.to_str().and_then(|text| text.strip_prefix("--")) {
        Some(flag) => {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            format!("--{}{value}", name.replace('-', "_")).into()
        }
        None => argument,
    })
}

/// Expands the `~` of `--out=~/runs` and of a quoted `"~/runs"`, both of which a shell leaves alone.
fn with_home_expanded(argument: OsString) -> OsString {
    let Some(text) = argument.to_str() else { return argument };
    let value_start =
        if text.starts_with("--") { text.find('=').map_or(0, |at| at + 1) } else { 0 };
    let (flag, value) = text.split_at(value_start);
    if !value.starts_with("~/") {
        return argument;
    }
    let mut expanded = OsString::from(flag);
    expanded.push(files::expand_home(value));
    expanded
}
