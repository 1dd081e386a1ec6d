//! The job that the soak breaks.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::NamedTempFile;

/// Two ranks, with dropout, accumulation, a loss scaler, workers and validation.
const RUN: &str = "train --task tiny --size 14x19 --accelerator cpu --devices 2 --precision 16-mixed \
    --num_workers 2 --accumulate_grad_batches 2 --limit_train_batches 15 --limit_val_batches 6 --max_epochs 12 \
    --log_every_n_steps 1 --checkpoint_every_n_steps 3 --set dropout=0.1 --set dim=4 --set timeout=3 --out run";
pub const NO_SPACE: &str = "No space left";
pub const IS_A_DIRECTORY: &str = "Is a directory";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// The program, and whether its parameters are sharded.
#[derive(Clone, Copy)]
pub struct Variant<'a> {
    pub icevae: &'a Path,
    pub is_sharded: bool,
}

/// A launcher and its ranks, which can't outlive this.
pub struct Job {
    launcher: Child,
    pub folder: PathBuf,
    /// Outside the folder, whose disk may be full.
    log: NamedTempFile,
}

impl Job {
    /// `limit` is the largest file that it can write, as `ulimit` takes it.
    pub fn start(
        Variant { icevae, is_sharded }: Variant,
        folder: &Path,
        limit: &str,
        restarts: u32,
    ) -> Result<Self> {
        // Under `nohup`, the job would otherwise inherit an ignored SIGHUP.
        let mut command = Command::new("env");
        command.args(["--default-signal=HUP", "sh", "-c"]).arg(format!(
            "trap '' XFSZ; ulimit -f {limit}; exec \"$0\" {RUN} --max_restarts {restarts} --set shard_parameters={is_sharded}"
        ));
        command
            .arg(icevae)
            .current_dir(folder)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        let log = NamedTempFile::new()?;
        command.env("NILAS_LOG", "debug").stderr(log.as_file().try_clone()?);
        Ok(Self { launcher: command.spawn()?, folder: folder.into(), log })
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.launcher)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn is_validating(&self) -> bool {
        let log = self.log();
        log.rfind("validation begins") > log.rfind("validation ends")
    }

    /// Its live processes, the launcher included.
    pub fn processes(&self) -> Vec<Pid> {
        let member = |entry: std::fs::DirEntry| {
            let line = std::fs::read_to_string(entry.path().join("stat")).ok()?;
            let fields: Vec<_> = line.rsplit_once(") ")?.1.split(' ').collect();
            let is_ours = fields[0] != "Z" && fields[2] == self.id().to_string();
            Pid::from_raw(entry.file_name().to_str()?.parse().ok().filter(|_| is_ours)?)
        };
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(member).collect()
    }

    /// Whether it succeeded.
    pub fn finish(&mut self) -> Result<bool> {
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
        let log = self.log();
        // Ranks that are restarted while the disk is full or a log is blocked refuse to begin.
        let may_refuse = log.contains(NO_SPACE) || log.contains(IS_A_DIRECTORY);
        ensure!(
            (status.code() != Some(2) || may_refuse) && !log.contains("panicked"),
            "a job ended badly:\n{log}"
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

pub fn wait(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    condition()
}
