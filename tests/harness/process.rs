//! Child processes that can't outlive their test.

use std::fmt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::NamedTempFile;

/// Only a hang takes this long. The longest test needs seven minutes of two slow cores to itself.
const PATIENCE: Duration = Duration::from_secs(1200);

/// How a process ended.
#[derive(Debug)]
pub struct Outcome {
    /// As a shell reports it: 128 plus the number of a signal that ended it.
    pub status: i32,
    /// What it printed.
    pub stdout: String,
    /// Its diagnostics.
    pub stderr: String,
}

impl Outcome {
    /// Asserts success.
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.status, 0, "{self}");
        self
    }

    /// Asserts this status, no panic, and exactly one error, which has all of `words`.
    #[track_caller]
    pub fn failed(self, status: i32, words: &[&str]) -> Self {
        let errors: Vec<_> = self.stderr.split("error: ").skip(1).collect();
        let clear = errors.len() == 1 && words.iter().all(|word| errors[0].contains(word));
        let calm = !self.stderr.contains("panicked at");
        assert!(self.status == status && clear && calm, "expected {status} and {words:?}: {self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {}\n{}{}", self.status, self.stdout, self.stderr)
    }
}

/// A process that is killed when this is dropped.
pub struct Running {
    child: Child,
    leads_a_group: bool,
    /// Files, since a pipe would stay open for as long as any grandchild lives.
    outputs: [NamedTempFile; 2],
}

impl Running {
    /// Starts it with no input, and keeps its output.
    pub fn start(command: &mut Command) -> Result<Self> {
        let outputs = [NamedTempFile::new()?, NamedTempFile::new()?];
        command.stdin(Stdio::null());
        command.stdout(outputs[0].as_file().try_clone()?).stderr(outputs[1].as_file().try_clone()?);
        Ok(Self { child: command.spawn()?, leads_a_group: false, outputs })
    }

    /// As [`start`](Self::start), but all that it starts in turn is killed with it.
    pub(crate) fn start_group(command: &mut Command) -> Result<Self> {
        let mut running = Self::start(command.process_group(0))?;
        running.leads_a_group = true;
        Ok(running)
    }

    /// Its process id.
    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.id(), signal)?)
    }

    /// Waits for its end.
    pub fn finish(mut self) -> Result<Outcome> {
        let ended = wait_until(PATIENCE, || !matches!(self.child.try_wait(), Ok(None)));
        let [stdout, stderr] = self.outputs.each_ref().map(|file| {
            String::from_utf8_lossy(&std::fs::read(file).unwrap_or_default()).into_owned()
        });
        ensure!(ended, "it still runs after {PATIENCE:?}\n{stdout}{stderr}");
        let status = self.child.wait()?;
        let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(-1);
        Ok(Outcome { status, stdout, stderr })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.leads_a_group {
            let _ = kill_process_group(self.id(), Signal::KILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a command to its end.
pub fn run(command: &mut Command) -> Result<Outcome> {
    Running::start(command)?.finish()
}

/// Whether `condition` came to hold in time.
pub fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}
