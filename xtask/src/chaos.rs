//! `cargo xtask chaos`: breaks real runs of `icevae` again and again, and compares how they end with
//! a run that was left alone.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::cargo;

/// Two ranks, with dropout, accumulation, a loss scaler, workers and validation.
const RUN: &str = "train --task tiny --size 14x19 --accelerator cpu --devices 2 --precision 16-mixed \
    --num_workers 2 --accumulate_grad_batches 2 --limit_train_batches 15 --limit_val_batches 2 --max_epochs 12 \
    --log_every_n_steps 1 --checkpoint_every_n_steps 3 --set dropout=0.1 --set dim=4 --set timeout=3 --out run";
const RESULTS: [&str; 2] = ["run/model/diffusion_pytorch_model.safetensors", "run/metrics.csv"];
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct Flags {
    /// How many faults to inflict.
    #[arg(long, default_value_t = 500)]
    faults: usize,
    /// Chooses the faults and their moments.
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillRank,
    KillLauncher,
    KillAll,
    Terminate,
    CtrlC,
    Usr1,
    Pause,
    Stall,
    FlipBit,
    CutShort,
    FullDisk,
}

/// A stall costs a whole timeout, so it is drawn least.
const DECK: [Fault; 21] = {
    use Fault::*;
    [
        KillRank,
        KillRank,
        KillLauncher,
        KillLauncher,
        KillAll,
        KillAll,
        Terminate,
        Terminate,
        CtrlC,
        CtrlC,
        Usr1,
        Usr1,
        Pause,
        Pause,
        Stall,
        FlipBit,
        FlipBit,
        CutShort,
        CutShort,
        FullDisk,
        FullDisk,
    ]
};

/// A launcher and its ranks, which can't outlive this.
struct Job {
    launcher: Child,
    folder: PathBuf,
}

impl Job {
    /// `limit` is the largest file that it can write, as `ulimit` takes it.
    fn start(icevae: &Path, folder: &Path, limit: &str, restarts: u32) -> Result<Self> {
        let mut command = Command::new("sh");
        command.arg("-c").arg(format!(
            "trap '' XFSZ; ulimit -f {limit}; exec \"$0\" {RUN} --max_restarts {restarts}"
        ));
        command
            .arg(icevae)
            .current_dir(folder)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        Ok(Self {
            launcher: command.stderr(File::create(folder.join("log"))?).spawn()?,
            folder: folder.into(),
        })
    }

    fn id(&self) -> Pid {
        Pid::from_child(&self.launcher)
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }

    /// Its live processes, the launcher included.
    fn processes(&self) -> Vec<Pid> {
        let member = |entry: std::fs::DirEntry| {
            let line = std::fs::read_to_string(entry.path().join("stat")).ok()?;
            let fields: Vec<_> = line.rsplit_once(") ")?.1.split(' ').collect();
            let is_ours = fields[0] != "Z" && fields[2] == self.id().to_string();
            Pid::from_raw(entry.file_name().to_str()?.parse().ok().filter(|_| is_ours)?)
        };
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(member).collect()
    }

    /// Whether it succeeded.
    fn finish(&mut self) -> Result<bool> {
        // The launcher isn't reaped before the end, so its group's id can't pass to another.
        ensure!(
            wait(PATIENCE, || !self.processes().contains(&self.id())),
            "a job hung:\n{}",
            self.log()
        );
        ensure!(
            wait(Duration::from_secs(10), || self.processes().is_empty()),
            "a rank was left behind"
        );
        let status = self.launcher.wait()?;
        ensure!(
            status.code() != Some(2) && !self.log().contains("panicked"),
            "a job ended badly:\n{}",
            self.log()
        );
        Ok(status.success())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.processes().is_empty() {
            let _ = kill_process_group(self.id(), Signal::KILL);
        }
        let _ = self.launcher.wait();
    }
}

fn wait(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    condition()
}

/// Damages the newest checkpoint, if there is a whole one before it.
fn damage(
    folder: &Path,
    fault: Fault,
    spoilt: &mut Vec<Vec<u8>>,
    rng: &mut ChaCha8Rng,
) -> Result<bool> {
    let entries =
        std::fs::read_dir(folder.join("run/checkpoints/resume")).into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        entries.map(|entry| entry.path()).filter(|path| path.extension().is_some()).collect();
    paths.sort();
    let Some(path) = paths.last().filter(|_| paths.len() > 1) else { return Ok(false) };
    let mut bytes = std::fs::read(path)?;
    if spoilt.contains(&bytes) {
        return Ok(false);
    }
    let at = rng.random_range(0..bytes.len());
    match fault {
        Fault::FlipBit => bytes[at] ^= 1 << rng.random_range(0..8),
        _ => bytes.truncate(at),
    }
    std::fs::write(path, &bytes)?;
    spoilt.push(bytes);
    Ok(true)
}

/// Whether the signal reached a live process.
fn inflict(job: &Job, fault: Fault, rng: &mut ChaCha8Rng) -> bool {
    let (all, launcher) = (job.processes(), job.id());
    let ranks: Vec<_> = all.iter().filter(|process| **process != launcher).collect();
    let (Some(&&rank), Some(&any)) = (ranks.choose(rng), all.choose(rng)) else { return false };
    let sent = match fault {
        Fault::KillRank => kill_process(rank, Signal::KILL),
        Fault::KillLauncher => kill_process(launcher, Signal::KILL),
        Fault::Terminate => kill_process(any, Signal::TERM),
        Fault::CtrlC => kill_process_group(launcher, Signal::INT),
        Fault::Usr1 => kill_process(any, Signal::USR1),
        Fault::Pause | Fault::Stall => kill_process(rank, Signal::STOP),
        _ => kill_process_group(launcher, Signal::KILL),
    };
    if matches!(fault, Fault::Pause | Fault::Stall) {
        // After the last exchange no peer misses a rank, so the stall must end by itself.
        let limit = Duration::from_millis(if fault == Fault::Pause { 200 } else { 6000 });
        if !wait(limit, || !job.processes().contains(&rank)) {
            let _ = kill_process(rank, Signal::CONT);
        }
    }
    sent.is_ok()
}

pub fn run(flags: &Flags) -> Result<()> {
    let icevae = cargo::build(&["--bin=icevae"], cargo::Kind::Development)?
        .remove("icevae")
        .context("no icevae")?;
    let results = |folder: &Path| RESULTS.map(|name| std::fs::read(folder.join(name)).ok());
    let (unbroken, start) = (tempfile::tempdir()?, Instant::now());
    let mut job = Job::start(&icevae, unbroken.path(), "unlimited", 0)?;
    ensure!(job.finish()?, "the unbroken run failed:\n{}", job.log());
    let (expected, span) = (results(unbroken.path()), start.elapsed() / 6);

    let (mut rng, mut counts, mut runs) =
        (ChaCha8Rng::seed_from_u64(flags.seed), BTreeMap::new(), 0);
    while counts.values().sum::<usize>() < flags.faults {
        let (folder, mut spoilt) = (tempfile::tempdir()?, Vec::new());
        let mut finished = false;
        while !finished {
            let is_wanted =
                |counts: &BTreeMap<Fault, usize>| counts.values().sum::<usize>() < flags.faults;
            let count = |counts: &mut BTreeMap<_, _>, fault, hit: bool| {
                *counts.entry(fault).or_insert(0) += usize::from(hit)
            };
            let mut next = is_wanted(&counts).then(|| DECK[rng.random_range(0..DECK.len())]);
            let limit = if next == Some(Fault::FullDisk) { "100" } else { "unlimited" };
            let mut job = Job::start(&icevae, folder.path(), limit, rng.random_range(0..2))?;
            // Until one ends the job, since it survives some and restarts after others.
            while let Some(fault) = next.filter(|fault| *fault != Fault::FullDisk) {
                std::thread::sleep(span.mul_f64(rng.random()));
                let hit = inflict(&job, fault, &mut rng);
                let ended = wait(Duration::from_millis(300), || job.processes().is_empty());
                let hit = match fault {
                    Fault::FlipBit | Fault::CutShort => {
                        ended && damage(folder.path(), fault, &mut spoilt, &mut rng)?
                    }
                    _ => hit,
                };
                count(&mut counts, fault, hit);
                // A disk can be made full only at a job's start.
                let later = &DECK[..DECK.len() - 2];
                next = later.choose(&mut rng).copied().filter(|_| !ended && is_wanted(&counts));
            }
            finished = job.finish()?;
            count(&mut counts, Fault::FullDisk, job.log().contains("too large"));
        }
        if results(folder.path()) != expected {
            bail!(
                "a broken run ended with other weights or logs; it is kept in {}",
                folder.keep().display()
            );
        }
        runs += 1;
        println!(
            "Run {runs} ended as the unbroken one; {} faults so far.",
            counts.values().sum::<usize>()
        );
    }
    println!("Weights and logs were identical to the bit after {counts:?}.");
    Ok(())
}
