//! Builds a release's examples, on its own crates or on today's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{self, execute, root};

/// The examples whose runs are stopped and resumed.
pub const STORING_EXAMPLES: [&str; 2] = ["icevae", "pretrain-llm"];

pub type Programs = BTreeMap<String, PathBuf>;

#[derive(Clone, Copy, PartialEq)]
pub enum Crates {
    Released,
    Todays,
}

/// The builds share one folder, where each replaces the executables of the last.
pub fn copy_programs(programs: Programs, folder: &Path) -> Result<Programs> {
    let mut copies = Programs::new();
    for (name, path) in programs {
        std::fs::copy(path, folder.join(&name))?;
        copies.insert(name.clone(), folder.join(name));
    }
    Ok(copies)
}

/// Builds a release's examples: those that store runs on its own crates, or all on today's.
pub fn build(commit: &str, version: &str, crates: Crates, target: &Path) -> Result<Programs> {
    let kind = if crates == Crates::Released { "released" } else { "todays" };
    let tree = target.join(format!("compat/{commit}-on-{kind}"));
    if tree.exists() {
        std::fs::remove_dir_all(&tree)?;
    }
    std::fs::create_dir_all(tree.join("programs"))?;
    let archive = tree.join("tree.tar");
    execute(
        Command::new("git").current_dir(root()).args(["archive", commit, "--output"]).arg(&archive),
    )
    .with_context(|| format!("{commit} must be in this clone's history"))?;
    execute(Command::new("tar").current_dir(&tree).arg("-xf").arg(archive))?;

    if crates == Crates::Todays {
        apply_upgrade_steps(commit, &tree)?;
        // The release's tests aren't built, but cargo still resolves the hidden feature that they name.
        let tests = tree.join("tests/Cargo.toml");
        let text = std::fs::read_to_string(&tests)?;
        std::fs::write(tests, text.replace("internal-lowering", "internal-sources"))?;
    }

    // With a version of their own, cargo doesn't take these crates' artifacts for today's.
    let own_version = format!("0.0.0-{kind}.g{commit}");
    let mut manifest = String::new();
    for line in split_at_profiles(&tree)?.0.lines() {
        manifest += &match line.split_once(" = ") {
            Some(("version", _)) => line.replace(version, &own_version),
            Some(("members", _)) if crates == Crates::Released => {
                line.replacen('[', "[\"features\", ", 1)
            }
            Some(("members", _)) => line.replace("crates/*", "features"),
            // Today's lock file has a later CubeCL than the releases pinned. No build here uses it.
            Some(("cubecl" | "cubecl-cuda", _)) => line.replace("\"=", "\""),
            Some(("cubecl-llvm", _)) => {
                format!("cubecl-llvm.path = {:?}", root().join("patches/no-llvm"))
            }
            Some((name, _)) if line.contains("path = \"crates/") => match crates {
                Crates::Released => line.replace(version, &own_version),
                Crates::Todays => format!("{name}.path = {:?}", todays_crate(name)),
            },
            _ => line.to_owned(),
        };
        manifest.push('\n');
    }
    // With each release's own profiles, cargo would build today's crates again for each release.
    manifest += &split_at_profiles(root())?.1;
    std::fs::write(tree.join("Cargo.toml"), manifest)?;

    // Today's lock file and features, so that Burn isn't built again.
    std::fs::copy(root().join("Cargo.lock"), tree.join("Cargo.lock"))?;
    let mut features = "[package]\nname = \"features\"\nedition = \"2024\"\n[lib]\npath = \"lib.rs\"\n[dependencies]\n".to_owned();
    for name in ["cli", "datasets", "mlflow", "models", "pretrained", "s3", "trainer"] {
        features += &format!("nilas-{name}.path = {:?}\n", todays_crate(name));
    }
    // Only some releases' tests turn this on, which would give each release its own build.
    let kernels = todays_crate("kernels");
    features +=
        &format!("nilas-kernels = {{ path = {kernels:?}, features = [\"internal-sources\"] }}\n");
    features += &format!("finetune-gpt.path = {:?}\n", root().join("examples/finetune-gpt"));
    std::fs::create_dir(tree.join("features"))?;
    std::fs::write(tree.join("features/Cargo.toml"), features)?;
    std::fs::write(tree.join("features/lib.rs"), "")?;

    let mut command = cargo::cargo();
    command.current_dir(&tree).env("CARGO_TARGET_DIR", target);
    let mut targets = Vec::new();
    for example in std::fs::read_dir(tree.join("examples"))? {
        let name = example?.file_name().display().to_string();
        if crates == Crates::Todays || STORING_EXAMPLES.contains(&name.as_str()) {
            targets.push(format!("--bin={name}"));
            // An example runs for seconds here, so optimizing it would cost more than it saves.
            command.arg(format!("--config=profile.dev.package.{name}.opt-level=0"));
        }
    }
    let targets: Vec<_> = targets.iter().map(String::as_str).collect();
    let built = cargo::build_with(command, &targets, cargo::Kind::Development)?;
    copy_programs(built, &tree.join("programs"))
}

/// Splits a workspace's manifest into the text before its profiles, and the profiles, which come last.
fn split_at_profiles(workspace: &Path) -> Result<(String, String)> {
    let mut manifest = std::fs::read_to_string(workspace.join("Cargo.toml"))?;
    let start = manifest.find("[profile.").context("the workspace's manifest has no profiles")?;
    let profiles = manifest.split_off(start);
    Ok((manifest, profiles))
}

/// Applies the changelog's upgrade steps to a release's examples, if they need any.
fn apply_upgrade_steps(commit: &str, tree: &Path) -> Result<()> {
    let patch = root().join(format!("xtask/upgrades/{commit}.patch"));
    if !patch.exists() {
        return Ok(());
    }
    let mut git = Command::new("git");
    // Inside a clone, git would take the patch's paths to start at the clone's root.
    git.current_dir(tree).env("GIT_DIR", tree.join("no-repository"));
    execute(git.arg("apply").arg(&patch))
}

fn todays_crate(name: &str) -> PathBuf {
    root().join("crates").join(name.trim_start_matches("nilas-"))
}
