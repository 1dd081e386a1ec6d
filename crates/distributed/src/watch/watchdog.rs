//! The thread that sends a rank's pulse, sees it stall, and ends it if it is stuck when the job fails.

use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nilas_core::Error;

use super::{State, Watch};
use crate::lock;
use crate::rendezvous::ToHub;

/// How long the rank's own thread has to act on a failure.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);

/// Time is counted in ticks, so that being suspended isn't a stall.
pub(super) fn run(watch: &Weak<Watch>, tick: Duration) {
    let mut beats = 0;
    let mut idle = Duration::ZERO;
    let mut failed = Duration::ZERO;
    loop {
        std::thread::sleep(tick);
        let Some(watch) = watch.upgrade() else { return };
        if watch.has_failed() {
            failed += tick;
            if failed > PATIENCE {
                watch.take_over(failed > 3 * PATIENCE);
            }
        }
        let mut state = watch.state();
        let is_watched =
            state.activity.is_some() || state.awaited.is_some() || !state.on_device.is_empty();
        idle = if std::mem::replace(&mut beats, state.beats) == beats && is_watched {
            idle + tick
        } else {
            Duration::ZERO
        };
        // A peer that waits in the built-in engine knows exactly for whom, so it goes first.
        if idle > watch.timeout + 4 * tick {
            let error = watch.explain_stall(&state);
            state.trouble.get_or_insert((error, false));
        }
        let calls = state.calls;
        let whereabouts = state.whereabouts();
        let silence = state.hub_silence;
        drop(state);

        watch.lifeline.iter().for_each(|lifeline| lifeline.pulse(&whereabouts));
        if silence > watch.timeout / 2 {
            let time = watch.timeout / 2;
            watch.lose_hub(format!("nothing has been heard for {time:?} from rank 0: it is stopped, or its machine or link is down"));
        } else if lock(&watch.to_hub).is_some() {
            watch.state().hub_silence += tick;
            watch.tell_hub(&ToHub::Pulse(calls, whereabouts));
        }
    }
}

impl Watch {
    fn explain_stall(&self, state: &State) -> Error {
        let timeout = self.timeout;
        let waits = state.awaited.is_some() || !state.on_device.is_empty();
        Error::failed(match state.laggards.as_str() {
            _ if !waits => format!(
                "it has made no progress for {timeout:?}; if that is expected, raise the timeout"
            ),
            "" => format!(
                "it hasn't ended after {timeout:?}, and no rank is known to be behind: a GPU or the network is stuck"
            ),
            laggards => format!("no answer within {timeout:?} from {laggards}"),
        })
    }

    /// Reports in place of the rank's own thread, unless that has the error and can move.
    ///
    /// An aborted NCCL call would leave half-summed values for a checkpoint to take, so a thread that
    /// waits behind one is never released.
    fn take_over(&self, is_overdue: bool) {
        let Ok(outcome) = self.outcome.try_lock() else { return };
        let (failure, is_stuck) = {
            let state = self.state();
            (state.failure(), !state.on_device.is_empty())
        };
        let error = match (&*outcome, failure) {
            (None, Some((error, bystander))) => self.settle(self.locate(error), bystander),
            (Some(error), _) if is_overdue && is_stuck => error.clone(),
            _ => return,
        };
        if outcome.is_none() || !self.delivered.load(Relaxed) {
            // Past the standard library's lock, which the stuck thread may hold.
            let _ =
                rustix::io::write(rustix::stdio::stderr(), format!("error: {error}\n").as_bytes());
        }
        // `exit` would run the GPU libraries' handlers, which can wait for a peer for ever.
        signal_hook::low_level::exit(error.exit_status().into());
    }
}
