//! Has a release store an unfinished run, and a later program finish it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::cargo::execute;

/// Two ranks, with dropout, accumulation, a loss scaler, workers and validation.
const ICEVAE: &str = "train --task tiny --size 14x19 --accelerator cpu --devices 2 --precision 16-mixed \
    --num_workers 2 --accumulate_grad_batches 2 --limit_train_batches 15 --limit_val_batches 2 --max_epochs 8 \
    --log_every_n_steps 1 --set dropout=0.1 --set dim=4";
/// Two sharded ranks with bf16 weights on a shuffled, packed stream, for a little more than an epoch.
const PRETRAIN: &str = "fit --set data=corpus.txt --set batch_size=4 --set model.length=24 --set model.width=48 \
    --set model.depth=2 --set model.inner=64 --set trainer.accelerator=cpu --set trainer.devices=2 \
    --set trainer.precision=bf16-true --set trainer.max_steps=150 --set trainer.log_every_n_steps=1";
const WEIGHTS: &str = "model/diffusion_pytorch_model.safetensors";

/// A kind of stored run.
#[derive(Clone, Copy, PartialEq)]
pub enum Case {
    NamedFolder,
    VersionFolder,
    Sharded,
    /// `max_steps` ends it within an epoch, and is then raised.
    ShardedAtItsLimit,
    Stream,
}

/// An unfinished run of a release, and an unbroken one to compare with.
pub struct Stored {
    case: Case,
    unfinished: TempDir,
    unbroken: TempDir,
}

impl Case {
    pub fn title(self) -> &'static str {
        match self {
            Self::NamedFolder => "run in a named folder",
            Self::VersionFolder => "run in a version's folder",
            Self::Sharded => "sharded run",
            Self::ShardedAtItsLimit => "sharded run that max_steps had ended",
            Self::Stream => "sharded run in the middle of a stream",
        }
    }

    pub fn example(self) -> &'static str {
        if self == Self::Stream { "pretrain-llm" } else { "icevae" }
    }

    fn arguments(self) -> String {
        match self {
            Self::NamedFolder => format!("{ICEVAE} --out run"),
            Self::VersionFolder => ICEVAE.to_owned(),
            Self::Sharded => format!("{ICEVAE} --out run --set shard_parameters=true"),
            Self::ShardedAtItsLimit => format!("{} --max_steps 30", Self::Sharded.arguments()),
            Self::Stream => PRETRAIN.to_owned(),
        }
    }

    fn log_folder(self) -> &'static str {
        match self {
            Self::VersionFolder => "runs/tiny/version_0",
            Self::Stream => "lightning_logs/version_0",
            Self::NamedFolder | Self::Sharded | Self::ShardedAtItsLimit => "run",
        }
    }

    /// The filled cells of each row of `metrics.csv`, with their names, since a run may gain columns.
    fn rows(self, folder: &Path) -> Vec<Vec<String>> {
        let table = folder.join(self.log_folder()).join("metrics.csv");
        let table = std::fs::read_to_string(table).unwrap_or_default();
        let mut lines = table.lines();
        let names = lines.next().unwrap_or_default().split(',');
        let cells = |line: &str| {
            let filled = names.clone().zip(line.split(',')).filter(|(_, cell)| !cell.is_empty());
            filled.map(|(name, cell)| format!("{name}={cell}")).collect()
        };
        lines.map(cells).collect()
    }

    pub fn store(self, released: &Path) -> Result<Stored> {
        let [unfinished, unbroken] = [tempfile::tempdir()?, tempfile::tempdir()?];
        let corpus: String = (0..1000).map(|day| format!("Day {day} has some ice.\n")).collect();
        for folder in [&unfinished, &unbroken] {
            std::fs::write(folder.path().join("corpus.txt"), &corpus)?;
        }
        stderr_of(released, &self.arguments(), unbroken.path())?;
        if self == Self::ShardedAtItsLimit {
            stderr_of(
                released,
                &format!("{} --max_steps 11", self.arguments()),
                unfinished.path(),
            )?;
        } else {
            self.interrupt(released, unfinished.path())?;
        }
        Ok(Stored { case: self, unfinished, unbroken })
    }

    fn interrupt(self, program: &Path, folder: &Path) -> Result<()> {
        let mut job = command(program, &self.arguments(), folder)
            .process_group(0)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        while self.rows(folder).len() < 15 && job.try_wait()?.is_none() {
            std::thread::sleep(Duration::from_millis(5));
        }
        kill_process_group(Pid::from_child(&job), Signal::TERM)?;
        ensure!(job.wait()?.code() == Some(143), "the released program wasn't stopped by SIGTERM");
        Ok(())
    }
}

impl Stored {
    /// Finishes a copy of the run with `later`, and says how it compares with the unbroken one.
    pub fn resume(&self, later: &Path) -> Result<&'static str> {
        let (case, copy, unbroken) = (self.case, tempfile::tempdir()?, self.unbroken.path());
        let folder = copy.path();
        execute(Command::new("cp").arg("-aT").arg(self.unfinished.path()).arg(folder))?;
        let stored = case.rows(folder);

        let stderr = stderr_of(later, &case.arguments(), folder)?;
        ensure!(stderr.contains("Resuming at step"), "the run wasn't resumed:\n{stderr}");
        let continued = case.rows(folder);
        // A run that is made longer takes back the validation with which it had ended.
        ensure!(
            case == Case::ShardedAtItsLimit || continued.starts_with(&stored),
            "the release's rows of metrics.csv have changed"
        );
        ensure!(
            continued.len() == case.rows(unbroken).len(),
            "the resumed run has another number of rows than the unbroken one"
        );
        if case == Case::Stream {
            return Ok("it makes all its steps");
        }

        // This reads the model and `data.json` as the release wrote them.
        let out = case.log_folder();
        let model = unbroken.join(out).join("model");
        let evaluate = format!("evaluate --accelerator cpu --model {}", model.display());
        stderr_of(later, &evaluate, folder)?;
        // A corrected result may change the weights, so a difference is reported and not refused.
        let weights = |folder: &Path| std::fs::read(folder.join(out).join(WEIGHTS));
        Ok(if weights(folder)? == weights(unbroken)? {
            "the weights end the same to the bit"
        } else {
            "the weights end with other bits"
        })
    }
}

fn command(program: &Path, arguments: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).current_dir(folder).stdin(Stdio::null());
    command
}

/// Runs a program that must succeed.
pub fn stderr_of(program: &Path, arguments: &str, folder: &Path) -> Result<String> {
    let output = command(program, arguments, folder).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "{} {arguments} failed:\n{stderr}", program.display());
    Ok(stderr)
}
