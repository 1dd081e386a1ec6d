//! `cargo xtask chaos`: breaks real runs of `icevae` again and again, and compares how they end with
//! a run that was left alone.

mod fault;
mod job;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use fault::{Fault, damage, inflict};
use job::{Job, Variant, wait};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::cargo::{self, execute};

const RESULTS: [&str; 2] = ["run/model/diffusion_pytorch_model.safetensors", "run/metrics.csv"];

#[derive(Args)]
pub struct Flags {
    /// How many faults to inflict.
    #[arg(long, default_value_t = 500)]
    faults: usize,
    /// Chooses the faults and their moments.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Set by the soak for itself: the program to break, and a small disk to run it on.
    #[arg(long, hide = true, num_args = 2)]
    inside: Option<Vec<PathBuf>>,
}

/// A command that runs its further arguments with a small tmpfs on `folder`, which no other process sees.
fn with_small_disk(folder: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c"]);
    command.arg("mount -t tmpfs -o size=32m tmpfs \"$0\" && exec \"$@\"").arg(folder);
    command
}

pub fn run(flags: &Flags) -> Result<()> {
    if let Some([icevae, disk]) = flags.inside.as_deref() {
        return soak(flags, icevae, Some(disk));
    }
    let mut built = cargo::build(&["--bin=icevae"], cargo::Kind::Development)?;
    let folder = tempfile::tempdir()?;
    // A copy, so that a build during the soak doesn't change the program.
    let icevae = folder.path().join("icevae");
    std::fs::copy(built.remove("icevae").context("no icevae")?, &icevae)?;
    let disk = folder.path().join("disk");
    std::fs::create_dir(&disk)?;
    if execute(with_small_disk(&disk).arg("true")).is_err() {
        println!("No mount namespace can be made here, so the soak has no really full disk.");
        return soak(flags, &icevae, None);
    }
    let mut inside = with_small_disk(&disk);
    inside.arg(std::env::current_exe()?).arg("chaos");
    inside.args([format!("--faults={}", flags.faults), format!("--seed={}", flags.seed)]);
    execute(inside.arg("--inside").arg(icevae).arg(disk))
}

struct Soak<'a> {
    variant: Variant<'a>,
    has_small_disk: bool,
    /// The longest wait before a fault.
    span: Duration,
    wanted: usize,
    counts: BTreeMap<Fault, usize>,
    rng: ChaCha8Rng,
}

/// A third of the faults go to runs with sharded parameters.
fn soak(flags: &Flags, icevae: &Path, disk: Option<&Path>) -> Result<()> {
    let third = flags.faults / 3;
    for (is_sharded, faults) in [(false, flags.faults - third), (true, third)] {
        println!("{faults} faults, with shard_parameters = {is_sharded}:");
        soak_one(Variant { icevae, is_sharded }, faults, flags.seed, disk)?;
    }
    Ok(())
}

fn soak_one(variant: Variant, faults: usize, seed: u64, disk: Option<&Path>) -> Result<()> {
    let results = |folder: &Path| RESULTS.map(|name| std::fs::read(folder.join(name)).ok());
    let unbroken = tempfile::tempdir()?;
    let start = Instant::now();
    let mut job = Job::start(variant, unbroken.path(), "unlimited", 0)?;
    ensure!(job.finish()?, "the unbroken run failed:\n{}", job.log());
    let expected = results(unbroken.path());

    let mut soak = Soak {
        variant,
        has_small_disk: disk.is_some(),
        span: start.elapsed() / 10,
        wanted: faults,
        counts: BTreeMap::new(),
        rng: ChaCha8Rng::seed_from_u64(seed),
    };
    let mut runs = 0;
    while soak.total() < soak.wanted {
        let folder = disk.map_or_else(tempfile::tempdir, tempfile::tempdir_in)?;
        let mut spoilt = Vec::new();
        while !soak.break_job(folder.path(), &mut spoilt)? {}
        if results(folder.path()) != expected {
            let kept = tempfile::tempdir()?.keep();
            execute(Command::new("cp").arg("-R").arg(folder.path().join("run")).arg(&kept))?;
            bail!(
                "a broken run ended with other weights or logs; it is kept in {}",
                kept.display()
            );
        }
        runs += 1;
        println!("Run {runs} ended as the unbroken one; {} faults so far.", soak.total());
    }
    println!("Weights and logs were identical to the bit after {:?}.", soak.counts);
    Ok(())
}

impl Soak<'_> {
    fn total(&self) -> usize {
        self.counts.values().sum()
    }

    fn count(&mut self, fault: Fault, is_hit: bool) {
        *self.counts.entry(fault).or_default() += usize::from(is_hit);
    }

    /// `None` once there have been enough.
    fn draw(&mut self, is_at_start: bool) -> Result<Option<Fault>> {
        let has_small_disk = self.has_small_disk;
        let can_be = |fault| {
            (fault != Fault::FullDisk || has_small_disk)
                && (fault != Fault::FileLimit || is_at_start)
        };
        let fault = Fault::draw(can_be, &mut self.rng)?;
        Ok((self.total() < self.wanted).then_some(fault))
    }

    /// Starts the job, and inflicts faults until one ends it: it survives some, and restarts after
    /// others. Returns whether the run has finished.
    fn break_job(&mut self, folder: &Path, spoilt: &mut Vec<Vec<u8>>) -> Result<bool> {
        let mut next = self.draw(true)?;
        let limit = if next == Some(Fault::FileLimit) { "100" } else { "unlimited" };
        let mut job = Job::start(self.variant, folder, limit, self.rng.random_range(0..2))?;
        while let Some(fault) = next.filter(|fault| *fault != Fault::FileLimit) {
            std::thread::sleep(self.span.mul_f64(self.rng.random()));
            let mut is_hit = inflict(&job, fault, &mut self.rng)?;
            let has_ended = wait(Duration::from_millis(300), || job.processes().is_empty());
            if matches!(fault, Fault::FlipBit | Fault::CutShort) {
                is_hit = has_ended && damage(folder, fault, spoilt, &mut self.rng)?;
            }
            self.count(fault, is_hit);
            next = if has_ended { None } else { self.draw(false)? };
        }
        let is_finished = job.finish()?;
        self.count(Fault::FileLimit, job.log().contains("too large"));
        Ok(is_finished)
    }
}
