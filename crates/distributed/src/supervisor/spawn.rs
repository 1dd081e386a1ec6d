//! Starts ranks, and turns what they do into events.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use nilas_core::internal::{ignores_hangups, running_executable};
use nilas_core::{Error, Result};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixListener;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::protocol::{FOLDER, LOCAL_RANK, RESTARTS, Report, socket_parent};
use crate::Job;
use crate::launcher::Seat;
use crate::watch::tick_of;

/// More than any rank has to say.
const MAX_REPORT_BYTES: u64 = 1 << 20;

pub(super) enum Event {
    Arrived(usize, OwnedWriteHalf),
    Failed {
        rank: usize,
        message: String,
        status: u8,
        bystander: bool,
    },
    /// Its pulse has stopped; with where it last was.
    Silent(usize, String),
    Exited(usize, std::io::Result<ExitStatus>),
    /// The supervisor itself was signalled.
    Signalled(Signal),
}

pub(super) fn private_folder() -> Result<TempDir> {
    let parent = &socket_parent();
    let folder = tempfile::Builder::new()
        .prefix("nilas-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(parent);
    folder.map_err(|cause| Error::writing(parent, cause))
}

/// The program that is running, with its arguments, even if its file has been rebuilt since it started.
pub(crate) fn this_program() -> Result<std::process::Command> {
    let mut arguments = std::env::args_os();
    let path = std::env::current_exe().ok().filter(|path| is_running_executable(path));
    // By its own path where that still holds, since `ps` shows the name that a process is started by.
    let mut command = std::process::Command::new(path.map_or_else(running_executable, Ok)?);
    if let Some(name) = arguments.next() {
        command.arg0(name);
    }
    command.args(arguments);
    Ok(command)
}

fn is_running_executable(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    running_executable().is_ok_and(|running| identity(&running) == identity(path))
}

/// Executes this program as a rank. The result sends it signals for as long as it lives.
pub(super) fn start_rank(
    job: &Job,
    seat: &Seat,
    restarts: u64,
    folder: &Path,
    events: UnboundedSender<Event>,
) -> Result<UnboundedSender<Signal>> {
    let rank = seat.local_rank;
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut command = Command::from(this_program()?);
    command.kill_on_drop(true).env(FOLDER, folder);
    command.env(LOCAL_RANK, rank.to_string()).env(RESTARTS, restarts.to_string());
    let threads = ("RAYON_NUM_THREADS", (cores / job.ranks).max(1).to_string());
    let defaults = job.nccl_variables(seat).into_iter().chain([threads]);
    command.envs(defaults.filter(|(name, _)| std::env::var_os(name).is_none()));
    if rank > 0 {
        command.stdin(Stdio::null());
    }
    let mut child = command
        .spawn()
        .map_err(|cause| Error::failed(format!("can't start rank {rank}: {cause}")))?;
    let (signals, mut to_send) = unbounded_channel();
    tokio::spawn(async move {
        let status = loop {
            tokio::select! {
                status = child.wait() => break status,
                // The id is gone once the child is reaped, so a reused one is never signalled.
                Some(signal) = to_send.recv() => if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
                    let _ = kill_process(pid, signal);
                },
            }
        };
        let _ = events.send(Event::Exited(rank, status));
    });
    Ok(signals)
}

pub(super) fn forward_signals(events: &UnboundedSender<Event>) -> Result<()> {
    let hangup = (!ignores_hangups()).then_some(Signal::HUP);
    for number in [Signal::INT, Signal::TERM, Signal::USR1].into_iter().chain(hangup) {
        let mut arrivals = signal(SignalKind::from_raw(number.as_raw()))?;
        let events = events.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() && events.send(Event::Signalled(number)).is_ok() {
            }
        });
    }
    Ok(())
}

pub(super) async fn forward_reports(
    listener: UnixListener,
    events: UnboundedSender<Event>,
    timeout: Duration,
) {
    while let Ok((stream, _)) = listener.accept().await {
        let (reader, writer) = stream.into_split();
        let events = events.clone();
        tokio::spawn(async move {
            let mut reader = BufReader::new(reader);
            let mut line = Vec::new();
            let mut writer = Some(writer);
            let mut rank = 0;
            let mut whereabouts = None::<String>;
            // Counted in ticks, so that a job that is suspended as a whole finds nobody silent.
            let tick = tick_of(timeout);
            let mut silence = Duration::ZERO;
            loop {
                let mut limited =
                    (&mut reader).take(MAX_REPORT_BYTES.saturating_sub(line.len() as u64));
                if tokio::time::timeout(tick, limited.read_until(b'\n', &mut line)).await.is_err() {
                    silence += tick;
                    if let Some(whereabouts) =
                        whereabouts.take_if(|_| silence > timeout + 2 * super::INQUEST)
                    {
                        let _ = events.send(Event::Silent(rank, whereabouts));
                    }
                    continue;
                }
                let _ = match (serde_json::from_slice(&std::mem::take(&mut line)), writer.take()) {
                    (Ok(Report::Arrived(own)), Some(writer)) => {
                        rank = own;
                        events.send(Event::Arrived(rank, writer))
                    }
                    (Ok(Report::Pulse(place)), None) => {
                        whereabouts = Some(place);
                        silence = Duration::ZERO;
                        continue;
                    }
                    (Ok(Report::Failed { message, status, bystander }), None) => {
                        events.send(Event::Failed { rank, message, status, bystander })
                    }
                    _ => return,
                };
            }
        });
    }
}
