//! Records the stack of the thread that runs a step, when one of Rayon's workers panics.
//!
//! Burn's CPU backend gives large operations, such as an embedding's lookup, to Rayon. The worker's
//! stack has none of the user's frames, and Rayon passes the panic on without calling the panic hook
//! again. So the worker interrupts the waiting thread with a signal, whose handler records its stack.

use std::sync::Mutex;

use super::ffi::Thread;
use super::origin::Stack;
use crate::base::mutex::lock;

struct Waiting {
    thread: Thread,
    stack: Option<Stack>,
}

static WAITING: Mutex<Option<Waiting>> = Mutex::new(None);

/// While it lives, a panic on a worker records the stack of the thread that made it.
pub(super) struct Registration(());

impl Registration {
    /// Returns `None` if a thread is already registered.
    pub fn of_this_thread() -> Option<Self> {
        let mut waiting = lock(&WAITING);
        if waiting.is_some() {
            return None;
        }
        *waiting = Some(Waiting { thread: Thread::current(), stack: None });
        Some(Self(()))
    }

    pub fn take_stack(self) -> Option<Stack> {
        lock(&WAITING).as_mut()?.stack.take()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        *lock(&WAITING) = None;
    }
}

/// Joins the stack of a worker that panics to that of the registered thread. Only the first one counts.
pub(super) fn record_stack(worker: Stack) {
    let mut waiting = lock(&WAITING);
    let Some(waiting) = waiting.as_mut().filter(|waiting| waiting.stack.is_none()) else { return };
    // The thread is alive, since it takes the lock that we hold before it leaves its step.
    waiting.stack = Some(worker.called_from(waiting.thread.frames().into_iter()));
}
