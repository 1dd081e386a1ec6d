//! Builds, and finds what was built.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    command
}

pub fn target_directory() -> Result<PathBuf> {
    let output = cargo().args(["metadata", "--no-deps", "--format-version=1"]).output()?;
    let metadata: Value =
        serde_json::from_slice(&output.stdout).context("cargo metadata failed")?;
    Ok(metadata["target_directory"].as_str().context("cargo has no target directory")?.into())
}

/// Runs a command that must succeed.
pub fn execute(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let status = command.status().with_context(|| format!("can't run {name}"))?;
    ensure!(status.success(), "{name} failed ({status})");
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// As the tests are built.
    Development,
    Release,
    ReleaseWithCuda,
}

/// Builds these targets, and returns the executables by name.
pub fn build(targets: &[&str], kind: Kind) -> Result<BTreeMap<String, PathBuf>> {
    build_with(cargo(), targets, kind)
}

/// As [`build`], in the workspace that `command` runs in.
pub fn build_with(
    mut command: Command,
    targets: &[&str],
    kind: Kind,
) -> Result<BTreeMap<String, PathBuf>> {
    // The whole workspace, so that all builds share one set of features.
    command
        .args(["build", "--workspace", "--message-format=json-render-diagnostics"])
        .args(targets)
        .args(match kind {
            Kind::Development => &[][..],
            Kind::Release => &["--release"],
            Kind::ReleaseWithCuda => &["--release", "--features=cuda"],
        });
    let output = command.stderr(Stdio::inherit()).output().context("can't run cargo")?;
    ensure!(output.status.success(), "the build failed");
    let executable = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some((
            message["target"]["name"].as_str()?.to_owned(),
            message["executable"].as_str()?.into(),
        ))
    };
    Ok(String::from_utf8(output.stdout)?.lines().filter_map(executable).collect())
}
