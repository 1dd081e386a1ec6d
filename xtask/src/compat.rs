//! `cargo xtask compat`: checks the two promises to users of each release. Its programs build and
//! run unchanged on today's crates, and what it stored opens and resumes.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::cargo::{self, execute, root};

/// Each release's commit and version.
const RELEASES: [(&str, &str); 1] = [("aaef310", "0.1.0")];
/// Examples that end by themselves within seconds.
const SHORT_EXAMPLES: [&str; 6] =
    ["quickstart", "classifier", "gan", "precision-alone", "data-alone", "distributed-alone"];
/// Two ranks, with dropout, accumulation, a loss scaler, workers and validation.
const RUN: &str = "train --task tiny --size 14x19 --accelerator cpu --devices 2 --precision 16-mixed \
    --num_workers 2 --accumulate_grad_batches 2 --limit_train_batches 15 --limit_val_batches 2 --max_epochs 8 \
    --log_every_n_steps 1 --set dropout=0.1 --set dim=4";
const WEIGHTS: &str = "model/diffusion_pytorch_model.safetensors";

type Programs = BTreeMap<String, PathBuf>;

#[derive(Clone, Copy, PartialEq)]
enum Crates {
    Released,
    Todays,
}

pub fn run() -> Result<()> {
    let target = cargo::target_directory()?;
    let todays = cargo::build(&["--bin=icevae"], cargo::Kind::Development)?;
    let kept = tempfile::tempdir()?;
    let todays = copy_programs(todays, kept.path())?;
    for (commit, version) in RELEASES {
        let released = build(commit, version, Crates::Released, &target)?;
        let rebuilt = build(commit, version, Crates::Todays, &target)?;
        for name in SHORT_EXAMPLES {
            stderr_of(&rebuilt[name], "", tempfile::tempdir()?.path())?;
        }
        println!(
            "The examples of {commit} build unchanged on today's crates, and the short ones run."
        );
        for (title, icevae) in
            [("Its icevae on today's crates", &rebuilt), ("Today's icevae", &todays)]
        {
            for out in [Some("run"), None] {
                let is_exact = resumes(&released["icevae"], &icevae["icevae"], out)?;
                println!(
                    "{title} resumes and evaluates what {commit} stored in {}; the weights end {}.",
                    out.map_or("a version's folder", |_| "a named folder"),
                    if is_exact { "the same to the bit" } else { "with other bits" }
                );
            }
        }
    }
    Ok(())
}

/// The builds share one folder, where each replaces the executables of the last.
fn copy_programs(programs: Programs, folder: &Path) -> Result<Programs> {
    let mut copies = Programs::new();
    for (name, path) in programs {
        std::fs::copy(path, folder.join(&name))?;
        copies.insert(name.clone(), folder.join(name));
    }
    Ok(copies)
}

/// Builds a release's examples. Only its workspace's manifest is edited.
fn build(commit: &str, version: &str, crates: Crates, target: &Path) -> Result<Programs> {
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

    // With a version of their own, cargo doesn't take these crates' artifacts for today's.
    let own_version = format!("0.0.0-{kind}.g{commit}");
    let mut manifest = String::new();
    for line in std::fs::read_to_string(tree.join("Cargo.toml"))?.lines() {
        manifest += &match line.split_once(" = ") {
            Some(("version", _)) => line.replace(version, &own_version),
            Some(("members", _)) if crates == Crates::Released => {
                line.replacen('[', "[\"features\", ", 1)
            }
            Some(("members", _)) => line.replace("crates/*", "features"),
            Some((name, _)) if line.contains("path = \"crates/") => match crates {
                Crates::Released => line.replace(version, &own_version),
                Crates::Todays => format!("{name}.path = {:?}", todays_crate(name)),
            },
            _ => line.to_owned(),
        };
        manifest.push('\n');
    }
    std::fs::write(tree.join("Cargo.toml"), manifest)?;

    // Today's lock file and features, so that Burn isn't built again.
    std::fs::copy(root().join("Cargo.lock"), tree.join("Cargo.lock"))?;
    let mut features = "[package]\nname = \"features\"\nedition = \"2024\"\n[lib]\npath = \"lib.rs\"\n[dependencies]\n".to_owned();
    for name in ["cli", "datasets", "mlflow", "models", "pretrained", "s3", "trainer"] {
        features += &format!("nilas-{name}.path = {:?}\n", todays_crate(name));
    }
    features += &format!("finetune-gpt.path = {:?}\n", root().join("examples/finetune-gpt"));
    std::fs::create_dir(tree.join("features"))?;
    std::fs::write(tree.join("features/Cargo.toml"), features)?;
    std::fs::write(tree.join("features/lib.rs"), "")?;

    let mut command = cargo::cargo();
    command.current_dir(&tree).env("CARGO_TARGET_DIR", target);
    let targets = if crates == Crates::Released { "--bin=icevae" } else { "--bins" };
    let built = cargo::build_with(command, &[targets], cargo::Kind::Development)?;
    copy_programs(built, &tree.join("programs"))
}

fn todays_crate(name: &str) -> PathBuf {
    root().join("crates").join(name.trim_start_matches("nilas-"))
}

fn command(program: &Path, arguments: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(folder).stdin(Stdio::null());
    command
}

/// Runs a program that must succeed.
fn stderr_of(program: &Path, arguments: &str, folder: &Path) -> Result<String> {
    let output = command(program, arguments, folder).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "{} {arguments} failed:\n{stderr}", program.display());
    Ok(stderr)
}

/// Stops a run of `released` and finishes it with `later`. Returns whether the weights are those of
/// an unbroken run of the release, which a corrected result may change.
fn resumes(released: &Path, later: &Path, out: Option<&str>) -> Result<bool> {
    let arguments = out.map_or(RUN.to_owned(), |out| format!("{RUN} --out {out}"));
    let out = out.unwrap_or("runs/tiny/version_0");
    let unbroken = tempfile::tempdir()?;
    stderr_of(released, &arguments, unbroken.path())?;

    let folder = tempfile::tempdir()?;
    let rows = |folder: &Path| {
        std::fs::read_to_string(folder.join(out).join("metrics.csv")).unwrap_or_default()
    };
    let mut job = command(released, &arguments, folder.path())
        .process_group(0)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    while rows(folder.path()).lines().count() < 15 && job.try_wait()?.is_none() {
        std::thread::sleep(Duration::from_millis(5));
    }
    kill_process_group(Pid::from_child(&job), Signal::TERM)?;
    ensure!(job.wait()?.code() == Some(143), "the released icevae wasn't stopped by SIGTERM");
    let stored = rows(folder.path());

    let stderr = stderr_of(later, &arguments, folder.path())?;
    ensure!(stderr.contains("Resuming at step"), "the run wasn't resumed:\n{stderr}");
    let continued = rows(folder.path());
    ensure!(continued.starts_with(&stored), "the release's rows of metrics.csv have changed");
    ensure!(
        continued.lines().count() == rows(unbroken.path()).lines().count(),
        "the resumed run has another number of rows than the unbroken one"
    );
    // This reads the model and `data.json` as the release wrote them.
    stderr_of(later, &format!("evaluate --model {out}/model --accelerator cpu"), unbroken.path())?;
    let weights = |folder: &Path| std::fs::read(folder.join(out).join(WEIGHTS));
    Ok(weights(folder.path())? == weights(unbroken.path())?)
}
