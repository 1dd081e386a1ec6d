//! The faults, and how each is brought about.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::{Signal, kill_process, kill_process_group};

use super::job::{IS_A_DIRECTORY, Job, NO_SPACE, wait};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    KillRank,
    KillLauncher,
    KillAll,
    Terminate,
    TerminateInValidation,
    HangUp,
    CtrlC,
    Usr1,
    Pause,
    Stall,
    FlipBit,
    CutShort,
    FailingLogger,
    /// The small disk that the run is on has no block left.
    FullDisk,
    /// No checkpoint fits the limit on a file's size. It can be set only at a job's start.
    FileLimit,
}

impl Fault {
    /// Draws one of those that `can_be` brought about.
    pub fn draw(can_be: impl Fn(Self) -> bool, rng: &mut ChaCha8Rng) -> Result<Self> {
        // A stall costs a whole timeout, so it is drawn least.
        let weight =
            |fault: &Self| u32::from(can_be(*fault)) * if *fault == Self::Stall { 1 } else { 3 };
        Ok(*Self::value_variants().choose_weighted(rng, weight)?)
    }
}

/// Damages the newest checkpoint, if there is a whole one before it.
pub fn damage(
    folder: &Path,
    fault: Fault,
    spoilt: &mut Vec<Vec<u8>>,
    rng: &mut ChaCha8Rng,
) -> Result<bool> {
    let entries =
        std::fs::read_dir(folder.join("run/checkpoints/resume")).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|kind| kind == "ckpt"))
        .collect();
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

/// Whether the fault reached the job. Damage to a file begins with a kill.
pub fn inflict(job: &Job, fault: Fault, rng: &mut ChaCha8Rng) -> Result<bool> {
    if fault == Fault::TerminateInValidation {
        wait(Duration::from_secs(5), || job.is_validating() || job.processes().is_empty());
    }
    let all = job.processes();
    let launcher = job.id();
    let ranks: Vec<_> = all.iter().filter(|process| **process != launcher).collect();
    let (Some(&&rank), Some(&any)) = (ranks.choose(rng), all.choose(rng)) else { return Ok(false) };
    let sent = match fault {
        Fault::FullDisk => return fill_disk(job),
        Fault::FailingLogger => return block_log(job),
        Fault::FileLimit => return Ok(false),
        Fault::TerminateInValidation => {
            return Ok(kill_process(rank, Signal::TERM).is_ok() && job.is_validating());
        }
        Fault::KillRank => kill_process(rank, Signal::KILL),
        Fault::KillLauncher => kill_process(launcher, Signal::KILL),
        Fault::Terminate => kill_process(any, Signal::TERM),
        Fault::HangUp => kill_process_group(launcher, Signal::HUP),
        Fault::CtrlC => kill_process_group(launcher, Signal::INT),
        Fault::Usr1 => kill_process(any, Signal::USR1),
        Fault::Pause | Fault::Stall => kill_process(rank, Signal::STOP),
        Fault::KillAll | Fault::FlipBit | Fault::CutShort => {
            kill_process_group(launcher, Signal::KILL)
        }
    };
    if matches!(fault, Fault::Pause | Fault::Stall) {
        // After the last exchange no peer misses a rank, so the stall must end by itself.
        let limit = Duration::from_millis(if fault == Fault::Pause { 200 } else { 6000 });
        if !wait(limit, || !job.processes().contains(&rank)) {
            let _ = kill_process(rank, Signal::CONT);
        }
    }
    Ok(sent.is_ok())
}

/// Waits for the job to end, as it should of a lasting fault. Returns whether it reported `words`.
fn runs_into(job: &Job, words: &str) -> bool {
    wait(Duration::from_secs(3), || job.processes().is_empty());
    job.log().contains(words)
}

fn fill_disk(job: &Job) -> Result<bool> {
    let mut filler = tempfile::tempfile_in(&job.folder)?;
    while filler.write_all(&[0; 4096]).is_ok() {}
    Ok(runs_into(job, NO_SPACE))
}

/// Has a folder stand in the place of `metrics.csv` for a while.
fn block_log(job: &Job) -> Result<bool> {
    let log = job.folder.join("run/metrics.csv");
    let stand_in = job.folder.join("stand-in");
    std::fs::create_dir_all(&stand_in)?;
    // In one step, or the logger could start a new file in between.
    let exchange = || renameat_with(CWD, &log, CWD, &stand_in, RenameFlags::EXCHANGE);
    if exchange().is_err() {
        return Ok(false);
    }
    let is_hit = runs_into(job, IS_A_DIRECTORY);
    exchange()?;
    Ok(is_hit)
}
