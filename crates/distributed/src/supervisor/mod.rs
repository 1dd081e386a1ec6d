//! The launching process, which watches the ranks until the job ends.
//!
//! A job has one error. The first rank to fail is left to report it in its own way and the others
//! are ended. A rank that dies without a word is reported here.

pub(crate) mod lifeline;
pub(crate) mod protocol;
mod spawn;

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nilas_core::{Error, Result};
use protocol::{GO, supervisor_socket};
use rustix::process::Signal;
use spawn::Event;
pub(crate) use spawn::this_program;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio::net::unix::OwnedWriteHalf;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use crate::Job;
use crate::launcher::{Seat, Variables};

/// How long a rank has to exit once the job is over.
const GRACE: Duration = Duration::from_secs(8);
/// How long the report of a lost peer waits for that peer's own.
const INQUEST: Duration = Duration::from_secs(2);

/// Runs the job, and returns the status to exit with.
pub(crate) fn supervise(job: &Job) -> Result<i32> {
    // A thread of its own, since the caller may be inside another runtime.
    let supervise =
        || tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(job));
    std::thread::scope(|scope| scope.spawn(supervise).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

async fn run(job: &Job) -> Result<i32> {
    let mut restarts = 0;
    loop {
        let (status, might_pass) = attempt(job, restarts).await?;
        if !might_pass || restarts == job.max_restarts {
            return Ok(status);
        }
        restarts += 1;
        let _ = writeln!(
            std::io::stderr(),
            "Restarting the ranks ({restarts} of {}).",
            job.max_restarts
        );
    }
}

/// The status to exit with, and whether it is a failure that another attempt might get past.
async fn attempt(job: &Job, restarts: u64) -> Result<(i32, bool)> {
    let folder = spawn::private_folder()?;
    let socket = supervisor_socket(folder.path());
    let listener = UnixListener::bind(&socket).map_err(|cause| Error::writing(&socket, cause))?;
    let (sender, events) = unbounded_channel();
    spawn::forward_signals(&sender)?;
    let reports = tokio::spawn(spawn::forward_reports(listener, sender.clone(), job.timeout));

    let mut supervisor = Supervisor { ranks: Vec::new(), first: 0, events, signalled: None };
    for rank in 0..job.ranks {
        let seat = Seat::own(job, folder.path().into(), rank, &Variables::REAL)?;
        let signals = spawn::start_rank(job, &seat, restarts, folder.path(), sender.clone())?;
        supervisor.first = seat.rank - rank;
        supervisor.ranks.push(Rank { signals, answers: None, status: None });
    }
    let ending = match supervisor.gather(job.timeout).await {
        Some(ending) => ending,
        None => {
            let _ = std::fs::remove_file(&socket);
            supervisor.watch(job.timeout).await
        }
    };
    reports.abort();
    let might_pass = matches!(ending, Ending::Reported(_, _, 1) | Ending::Unreported(_, 1));
    let status = supervisor.end(ending).await;
    Ok(supervisor.signalled.map_or((status, might_pass), |signal| (128 + signal.as_raw(), false)))
}

struct Rank {
    signals: UnboundedSender<Signal>,
    answers: Option<OwnedWriteHalf>,
    /// Its exit status, once it has one.
    status: Option<i32>,
}

impl Rank {
    async fn let_go_on(&mut self) {
        // A rank that can't be told has died, and its exit is on its way.
        if let Some(answers) = &mut self.answers {
            let _ = answers.write_all(&[GO]).await;
        }
    }
}

enum Ending {
    Finished,
    Signalled(Signal),
    /// This rank has an error to report, which calls for this status.
    Reported(usize, String, u8),
    /// Nobody else will tell the user, so the supervisor must; with the status to exit with.
    Unreported(String, i32),
}

impl Ending {
    /// With what a peer of the rank that died has said.
    fn witnessed(self, witness: &str) -> Self {
        match self {
            Self::Unreported(message, status) => {
                Self::Unreported(format!("{message}. Seen by {witness}"), status)
            }
            other => other,
        }
    }
}

struct Supervisor {
    ranks: Vec<Rank>,
    /// The number that the first of them has in the whole job.
    first: usize,
    events: UnboundedReceiver<Event>,
    /// The first signal that asked the supervisor itself to end the job.
    signalled: Option<Signal>,
}

impl Supervisor {
    /// The next event, or `None` at the deadline.
    async fn next(&mut self, deadline: Option<Instant>) -> Option<Event> {
        let event = match deadline {
            Some(deadline) => timeout_at(deadline, self.events.recv()).await.ok()?,
            None => self.events.recv().await,
        }?;
        if let Event::Exited(rank, status) = &event {
            self.ranks[*rank].status =
                Some(status.as_ref().ok().and_then(ExitStatus::code).unwrap_or(1));
        }
        if let Event::Signalled(signal @ (Signal::INT | Signal::TERM | Signal::HUP)) = event {
            self.signalled.get_or_insert(signal);
        }
        Some(event)
    }

    /// Waits until all ranks have arrived, unless the job ends first.
    async fn gather(&mut self, timeout: Duration) -> Option<Ending> {
        let deadline = Instant::now() + timeout;
        while let Some(missing) = self.ranks.iter().position(|rank| rank.answers.is_none()) {
            match self.next(Some(deadline)).await {
                Some(Event::Arrived(rank, answers)) => {
                    if let Some(Rank { answers: vacant @ None, .. }) = self.ranks.get_mut(rank) {
                        *vacant = Some(answers);
                    }
                }
                Some(Event::Exited(rank, status)) => {
                    return Some(explain_exit(
                        self.first + rank,
                        status,
                        " before it joined the job",
                    ));
                }
                Some(Event::Failed { .. } | Event::Silent(..) | Event::Signalled(Signal::USR1)) => {
                }
                Some(Event::Signalled(signal)) => return Some(Ending::Signalled(signal)),
                None => {
                    return Some(Ending::Unreported(
                        format!(
                            "rank {} hasn't joined the job after {timeout:?}",
                            self.first + missing
                        ),
                        1,
                    ));
                }
            }
        }
        None
    }

    async fn watch(&mut self, timeout: Duration) -> Ending {
        for rank in &mut self.ranks {
            rank.let_go_on().await;
        }
        // How the job ends unless something better is heard in time.
        let mut likely: Option<(Instant, Ending)> = None;
        let mut interrupts = 0;
        while self.ranks.iter().any(|rank| rank.status.is_none()) {
            let Some(event) = self.next(likely.as_ref().map(|(deadline, _)| *deadline)).await
            else {
                break;
            };
            match (event, likely.take()) {
                (Event::Exited(_, Ok(status)), earlier) if status.success() => likely = earlier,
                (Event::Exited(rank, status), earlier) => {
                    match (explain_exit(self.first + rank, status, ""), earlier) {
                        (ending, Some((_, Ending::Reported(_, witness, _)))) => {
                            return ending.witnessed(&witness);
                        }
                        (_, Some((_, first @ Ending::Unreported(..)))) => return first,
                        // A peer that misses it can say at which step.
                        (ending @ Ending::Unreported(..), _) => {
                            likely = Some((Instant::now() + INQUEST, ending))
                        }
                        (ending, _) => return ending,
                    }
                }
                (Event::Silent(rank, whereabouts), None) => {
                    let rank = self.first + rank;
                    return Ending::Unreported(
                        format!("rank {rank} has been stopped for {timeout:?}{whereabouts}"),
                        1,
                    );
                }
                (Event::Signalled(Signal::USR1), earlier) => {
                    self.signal(Signal::USR1, None);
                    likely = earlier;
                }
                (Event::Signalled(signal), earlier) => {
                    interrupts += u32::from(signal == Signal::INT);
                    if interrupts > 1 {
                        return Ending::Signalled(signal);
                    }
                    // A terminal sends its Ctrl-C to the ranks too, and a second would end them at once.
                    self.signal(Signal::TERM, None);
                    likely =
                        earlier.or(Some((Instant::now() + timeout, Ending::Signalled(signal))));
                }
                (Event::Failed { message, .. }, Some((_, ending @ Ending::Unreported(..)))) => {
                    return ending.witnessed(&message);
                }
                (Event::Failed { rank, message, status, bystander }, earlier)
                    if rank < self.ranks.len() =>
                {
                    let ending = Ending::Reported(rank, message, status);
                    if !bystander {
                        return ending;
                    }
                    let earlier =
                        earlier.filter(|(_, earlier)| matches!(earlier, Ending::Reported(..)));
                    likely = earlier.or(Some((Instant::now() + INQUEST, ending)));
                }
                (_, earlier) => likely = earlier,
            }
        }
        likely.map_or(Ending::Finished, |(_, ending)| ending)
    }

    /// Leaves no rank running, and returns the status to exit with.
    async fn end(&mut self, ending: Ending) -> i32 {
        let status = match ending {
            Ending::Finished => 0,
            Ending::Signalled(signal) => 128 + signal.as_raw(),
            Ending::Reported(rank, message, status) => {
                self.signal(Signal::KILL, Some(rank));
                self.ranks[rank].let_go_on().await;
                self.wait_for_exits().await;
                match self.ranks[rank].status {
                    // The program swallowed its error.
                    None | Some(0) => complain(&message, status.into()),
                    Some(_) if status > 128 => status.into(),
                    Some(own) => own,
                }
            }
            Ending::Unreported(message, status) => complain(&message, status),
        };
        self.signal(Signal::KILL, None);
        self.wait_for_exits().await;
        status
    }

    fn signal(&self, signal: Signal, spared: Option<usize>) {
        for (_, rank) in self.ranks.iter().enumerate().filter(|(index, _)| Some(*index) != spared) {
            let _ = rank.signals.send(signal);
        }
    }

    async fn wait_for_exits(&mut self) {
        let deadline = Instant::now() + GRACE;
        while self.ranks.iter().any(|rank| rank.status.is_none())
            && self.next(Some(deadline)).await.is_some()
        {}
    }
}

fn explain_exit(rank: usize, status: std::io::Result<ExitStatus>, when: &str) -> Ending {
    let status = match status {
        Ok(status) => status,
        Err(cause) => {
            return Ending::Unreported(format!("rank {rank} can't be watched: {cause}"), 1);
        }
    };
    match (status.signal().and_then(Signal::from_named_raw), status.code()) {
        // A terminal or a scheduler signals all processes, and a rank's exit can come first.
        (Some(signal @ (Signal::INT | Signal::TERM | Signal::HUP)), _) => Ending::Signalled(signal),
        (Some(Signal::KILL), _) => Ending::Unreported(
            format!(
                "rank {rank} was killed{when} ({status}); a machine that is out of memory does that"
            ),
            1,
        ),
        (_, Some(129)) => Ending::Signalled(Signal::HUP),
        (_, Some(130)) => Ending::Signalled(Signal::INT),
        (_, Some(2)) => Ending::Unreported(format!("rank {rank} ended{when} ({status})"), 2),
        _ => Ending::Unreported(format!("rank {rank} ended{when} ({status})"), 1),
    }
}

fn complain(message: &str, status: i32) -> i32 {
    let _ = writeln!(std::io::stderr(), "error: {message}");
    status
}
