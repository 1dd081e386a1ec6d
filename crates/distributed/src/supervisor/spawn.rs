//! Starts ranks, and turns what they do into events.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};

use nilas_core::{Error, Result};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixListener;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::Job;
use crate::protocol::{Placement, Report};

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
    Exited(usize, std::io::Result<ExitStatus>),
    /// The supervisor itself was signalled.
    Signalled(Signal),
}

pub(super) fn private_folder() -> Result<TempDir> {
    // A socket's path is limited to about a hundred bytes.
    let usual = std::env::temp_dir();
    let parent = if usual.as_os_str().len() <= 64 { usual.as_path() } else { Path::new("/tmp") };
    let folder = tempfile::Builder::new()
        .prefix("nilas-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(parent);
    folder.map_err(|cause| Error::writing(parent, cause))
}

/// Executes this program as a rank. The result sends it signals for as long as it lives.
pub(super) fn start_rank(
    job: &Job,
    placement: &Placement,
    events: UnboundedSender<Event>,
) -> Result<UnboundedSender<Signal>> {
    let rank = placement.rank;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).envs(placement.environment()).kill_on_drop(true);
    command
        .envs(defaults(job, rank).into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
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

/// Variables that a rank gets unless the user has set them.
fn defaults(job: &Job, rank: usize) -> Vec<(&'static str, String)> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut variables = vec![("RAYON_NUM_THREADS", (cores / job.ranks).max(1).to_string())];
    if job.uses_nccl() {
        variables.push(("NCCL_SOCKET_IFNAME", "lo".into()));
    }
    if job.uses_nccl() && job.shares_a_gpu() {
        // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        variables.extend([
            ("NCCL_HOSTID", format!("nilas-rank-{rank}")),
            ("NCCL_IB_DISABLE", "1".into()),
        ]);
    }
    variables
}

pub(super) fn forward_signals(events: &UnboundedSender<Event>) -> Result<()> {
    for number in [Signal::INT, Signal::TERM, Signal::USR1] {
        let (mut arrivals, events) =
            (signal(SignalKind::from_raw(number.as_raw()))?, events.clone());
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() && events.send(Event::Signalled(number)).is_ok() {
            }
        });
    }
    Ok(())
}

pub(super) async fn forward_reports(listener: UnixListener, events: UnboundedSender<Event>) {
    while let Ok((stream, _)) = listener.accept().await {
        let ((reader, writer), events) = (stream.into_split(), events.clone());
        tokio::spawn(async move {
            let mut lines = BufReader::new(reader.take(MAX_REPORT_BYTES)).lines();
            let mut next = async || serde_json::from_str(&lines.next_line().await.ok()??).ok();
            let Some(Report::Arrived(rank)) = next().await else { return };
            let _ = events.send(Event::Arrived(rank, writer));
            if let Some(Report::Failed { message, status, bystander }) = next().await {
                let _ = events.send(Event::Failed { rank, message, status, bystander });
            }
        });
    }
}
