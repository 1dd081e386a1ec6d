//! The pieces of a command line, for `icevae`, which has flags and commands of its own. They are no
//! part of the API.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use nilas_trainer::core::{Error, Result};
use serde_json::Value;

/// Parses the program's arguments, runs it, and reports its error.
pub fn run_program<A: clap::Parser>(program: impl FnOnce(A) -> Result<()>) -> ExitCode {
    let arguments = A::parse_from(with_underscores(std::env::args_os()));
    nilas_trainer::print_diagnostics();
    let Err(error) = program(arguments) else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "error: {error}");
    ExitCode::from(error.exit_status())
}

/// Prints a result. A reader that has gone away is no reason to fail a finished run.
pub fn print(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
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

/// A TOML value, a list without its brackets, or else the text itself.
pub fn typed(text: &str) -> Value {
    let parse = |text: &str| text.parse::<toml::Value>().ok().map(from_toml);
    parse(text).or_else(|| parse(&format!("[{text}]"))).unwrap_or_else(|| text.into())
}

/// A TOML file's text.
pub fn parse_toml(text: &str) -> Result<serde_json::Map<String, Value>> {
    // A word processor curls quotes, and pasted text brings spaces that don't break.
    let straightened =
        || text.replace(['“', '”'], "\"").replace(['‘', '’'], "'").replace('\u{a0}', " ");
    let table: toml::Table =
        text.parse().or_else(|error| straightened().parse().map_err(|_| Error::invalid(error)))?;
    Ok(table.into_iter().map(|(key, value)| (key, from_toml(value))).collect())
}

fn from_toml(value: toml::Value) -> Value {
    match value {
        toml::Value::Datetime(date) => date.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(from_toml).collect(),
        toml::Value::Table(table) => {
            table.into_iter().map(|(key, value)| (key, from_toml(value))).collect()
        }
        // JSON would turn it into a null, which reads as "not set".
        toml::Value::Float(number) if !number.is_finite() => number.to_string().into(),
        other => serde_json::to_value(other).unwrap_or_default(),
    }
}
