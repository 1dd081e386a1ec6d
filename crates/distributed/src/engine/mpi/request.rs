//! The wait for one of MPI's requests.

use std::ops::ControlFlow;

use nilas_core::{Error, Result};

/// Runs between polls, and hears of a poll's error. It breaks to give the wait up.
pub(super) type Pause<'a> = &'a mut dyn FnMut(Option<Error>) -> ControlFlow<()>;

/// Polls until the request is done. A collective request can't be cancelled, and the network may
/// write to its buffers at any time, so a wait that is given up never returns: its caller goes on
/// borrowing them. The rank's own thread learns of the failure from the watch.
pub(super) fn await_request(mut is_done: impl FnMut() -> Result<bool>, pause: Pause) {
    loop {
        let failure = match is_done() {
            Ok(true) => return,
            outcome => outcome.err(),
        };
        let has_failed = failure.is_some();
        if pause(failure).is_break() || has_failed {
            loop {
                std::thread::park();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{RecvTimeoutError, channel};
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_buffer_outlives_a_request_that_is_given_up() {
        for poll in [Ok(false), Err(Error::failed("the link is down"))] {
            // The sender stands for the buffer: the receiver hears when it is dropped.
            let (buffer, fate) = channel();
            std::thread::spawn(move || {
                let mut give_up = |failure: Option<Error>| {
                    buffer.send(failure.is_some()).unwrap();
                    ControlFlow::Break(())
                };
                await_request(|| poll.clone(), &mut give_up);
            });
            assert!(fate.recv().is_ok());
            assert_eq!(
                fate.recv_timeout(Duration::from_millis(200)),
                Err(RecvTimeoutError::Timeout)
            );
        }
    }
}
