//! What a rank knows of its own progress and of the job's health, and how it fails.

#[cfg(test)]
mod tests;
mod watchdog;

use std::collections::VecDeque;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nilas_core::{Activity, Error, Result};

use crate::lock;
use crate::rendezvous::{Connection, FromHub, ToHub, Verdict, line};
use crate::supervisor::lifeline::Lifeline;
use crate::supervisor::protocol::Report;

/// How long a rank waits for the hub to answer, and one that doesn't speak, for the one that does.
const COURTESY: Duration = Duration::from_secs(2);

/// How often pulses are sent and deadlines are checked.
pub(crate) fn tick_of(timeout: Duration) -> Duration {
    (timeout / 20).clamp(Duration::from_millis(5), Duration::from_millis(500))
}

pub(crate) struct Watch {
    pub rank: usize,
    ranks: usize,
    timeout: Duration,
    lifeline: Option<Lifeline>,
    to_hub: Mutex<Option<Box<dyn Write + Send>>>,
    state: Mutex<State>,
    changed: Condvar,
    /// The error that this rank is to report. Whoever settles the failure holds the lock.
    outcome: Mutex<Option<Error>>,
    /// Whether the program has that error in hand, and so will show it.
    pub delivered: AtomicBool,
}

#[derive(Default)]
pub(crate) struct State {
    pub activity: Option<Activity>,
    /// Rises with any progress.
    pub beats: u64,
    /// The collective calls begun.
    pub calls: u64,
    /// What the rank's thread is waiting for.
    pub awaited: Option<String>,
    /// The purposes of the transfers that a GPU hasn't finished.
    pub on_device: VecDeque<String>,
    laggards: String,
    hub_silence: Duration,
    /// NCCL's identifier, once all ranks have met.
    welcome: Option<Vec<u8>>,
    is_deputy: bool,
    /// The fewest calls after which a rank has exited, and that rank.
    first_exit: Option<(u64, usize)>,
    /// Whether rank 0, and whether this rank, is known to the hub as leaving.
    farewells: [bool; 2],
    /// Whether the hub has nothing more to say.
    is_over: bool,
    /// What another thread of this rank has met, and whether that only follows from a peer's fate.
    trouble: Option<(Error, bool)>,
    verdict: Option<Verdict>,
}

impl State {
    fn failure(&self) -> Option<(Error, bool)> {
        let missed = self.first_exit.filter(|(calls, _)| *calls < self.calls);
        let missed = || {
            missed.map(|(_, rank)| {
                (Error::failed(format!("rank {rank} has ended, and this one still needs it")), true)
            })
        };
        let verdict = || self.verdict.as_ref().map(|verdict| (verdict.error.clone(), true));
        self.trouble.clone().or_else(verdict).or_else(missed)
    }

    /// Such as ", at step 4, in training_step".
    fn whereabouts(&self) -> String {
        let step = self.activity.map(|activity| format!(", at step {}", activity.step));
        let exchange = self
            .awaited
            .as_ref()
            .or(self.on_device.front())
            .map(|purpose| format!(", in the exchange of {purpose}"));
        let operation = || self.activity.map(|activity| format!(", in {}", activity.operation));
        step.into_iter().chain(exchange.or_else(operation)).collect()
    }
}

impl Watch {
    /// Starts the watchdog, which lives as long as the result.
    pub fn start(
        [rank, ranks]: [usize; 2],
        timeout: Duration,
        lifeline: Option<Lifeline>,
    ) -> Result<Arc<Self>> {
        let (to_hub, state, changed, outcome, delivered) = Default::default();
        let watch = Arc::new(Self {
            rank,
            ranks,
            timeout,
            lifeline,
            to_hub,
            state,
            changed,
            outcome,
            delivered,
        });
        let weak = Arc::downgrade(&watch);
        let tick = tick_of(timeout);
        crate::spawn("watchdog", move || watchdog::run(&weak, tick))?;
        Ok(watch)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Joins the rendezvous, and returns NCCL's identifier once all ranks have.
    pub fn meet(self: &Arc<Self>, (writer, messages): Connection) -> Result<Vec<u8>> {
        *lock(&self.to_hub) = Some(writer);
        let watch = Arc::clone(self);
        crate::spawn("rendezvous", move || {
            messages.for_each(|message| watch.hear(message));
            watch.lose_hub(
                "the connection to rank 0 has closed: it has died, or its machine has".into(),
            );
        })?;
        let welcome = self
            .wait_until(Duration::MAX, |state| state.welcome.is_some() || state.verdict.is_some())
            .welcome
            .take();
        self.check().map(|()| welcome.unwrap_or_default())
    }

    fn hear(&self, message: FromHub) {
        let mut state = self.state();
        state.hub_silence = Duration::ZERO;
        match message {
            FromHub::Refused(reason) => {
                let error =
                    Error::invalid(format!("the rendezvous refused this process: {reason}"));
                state.verdict.get_or_insert(Verdict { error, origin: None, speaks: true });
            }
            FromHub::Welcome { nccl_id, deputy } => {
                (state.welcome, state.is_deputy) = (Some(nccl_id), deputy)
            }
            FromHub::Pulse(laggards) => state.laggards = laggards,
            FromHub::Left { rank, calls } => {
                state.first_exit = state.first_exit.into_iter().chain([(calls, rank)]).min();
                state.farewells[0] |= rank == 0;
                state.farewells[1] |= rank == self.rank;
            }
            FromHub::AllLeft => state.is_over = true,
            FromHub::Verdict(verdict) => drop(state.verdict.get_or_insert(verdict)),
        }
        self.changed.notify_all();
    }

    fn lose_hub(&self, message: String) {
        let mut state = self.state();
        state.is_over = true;
        if state.farewells == [false; 2] {
            let speaks = state.is_deputy || state.calls == 0;
            state.verdict.get_or_insert(Verdict {
                error: Error::failed(message),
                origin: None,
                speaks,
            });
        }
        self.changed.notify_all();
    }

    /// A failed write settles nothing: the reader may yet find a verdict, or that the hub is lost.
    fn tell_hub(&self, message: &ToHub) {
        if let Some(hub) = &mut *lock(&self.to_hub) {
            let _ = hub.write_all(&line(message));
        }
    }

    fn wait_until(
        &self,
        limit: Duration,
        condition: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let outcome =
            self.changed.wait_timeout_while(self.state(), limit, |state| !condition(state));
        outcome.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Keeps the first failure, for the rank's own thread to find.
    pub fn record(&self, error: Error, bystander: bool) {
        let mut state = self.state();
        if state.failure().is_none() {
            state.trouble = Some((error, bystander));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.state().failure().is_some()
    }

    /// Fails, as [`fail`](Self::fail) does, if the job has.
    pub fn check(&self) -> Result<()> {
        let failure = self.state().failure();
        let Some((error, bystander)) = failure else { return Ok(()) };
        let mut outcome = lock(&self.outcome);
        Err(outcome.get_or_insert_with(|| self.settle(self.locate(error), bystander)).clone())
    }

    /// Ends the job with the program's own error. It returns only in a rank that is to report.
    pub fn fail(&self, error: Error) -> Error {
        let mut outcome = lock(&self.outcome);
        self.delivered.store(true, Relaxed);
        if outcome.is_some() || (self.ranks == 1 && self.lifeline.is_none()) {
            return error;
        }
        self.record(error.clone(), false);
        outcome.insert(self.settle(error.context(format!("rank {}", self.rank)), false)).clone()
    }

    fn locate(&self, error: Error) -> Error {
        error.context(format!("rank {}{}", self.rank, self.state().whereabouts()))
    }

    /// Has the hub, and then the supervisor, choose who reports which error.
    fn settle(&self, mut error: Error, mut bystander: bool) -> Error {
        let mut speaks = true;
        self.tell_hub(&ToHub::Failed(abridged(&error)));
        let patience = if lock(&self.to_hub).is_some() { COURTESY } else { Duration::ZERO };
        let is_settled =
            |state: &State| state.verdict.is_some() || state.farewells[0] || state.is_over;
        let verdict = self.wait_until(patience, is_settled).verdict.clone();
        if let Some(verdict) = verdict {
            speaks = verdict.speaks;
            if verdict.origin.is_some_and(|origin| origin != self.rank) {
                error = verdict.error;
                bystander = true;
            }
        }
        if let Some(lifeline) = &self.lifeline {
            // With no supervisor to ask, this error is as good as any.
            let _ = lifeline.report(&Report::Failed {
                message: abridged(&error).to_string(),
                status: error.exit_status(),
                bystander,
            });
        } else if !speaks {
            // A launcher ends all ranks when one exits.
            std::thread::sleep(COURTESY + watchdog::PATIENCE);
            signal_hook::low_level::exit(error.exit_status().into());
        }
        error
    }

    /// As the process exits: tells the others, and says whether the job is in good order.
    pub fn leave(&self, waits_for_all: bool) -> bool {
        self.delivered.store(true, Relaxed);
        while !self.has_failed() && !self.state().on_device.is_empty() {
            std::thread::sleep(Duration::from_millis(5));
        }
        let calls = self.state().calls;
        if self.has_failed() || lock(&self.to_hub).is_none() {
            return !self.has_failed();
        }
        self.tell_hub(&ToHub::Leaving(calls));
        if !waits_for_all {
            drop(self.wait_until(COURTESY, |state| state.farewells != [false; 2] || state.is_over));
            return true;
        }
        drop(self.wait_until(Duration::MAX, |state| state.is_over || state.verdict.is_some()));
        self.check().is_ok()
    }
}

/// The error, unless it is too long for a report.
fn abridged(error: &Error) -> Error {
    const MOST: usize = 8192;
    let text = error.to_string();
    match text.len() <= MOST {
        true => error.clone(),
        false => Error::failed(&text[..text.floor_char_boundary(MOST)]),
    }
}
