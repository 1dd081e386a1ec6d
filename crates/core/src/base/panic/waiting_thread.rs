//! Records the stack of the thread that runs a step, when one of Rayon's workers panics.
//!
//! Burn's CPU backend gives large operations, such as an embedding's lookup, to Rayon. The worker's
//! stack has none of the user's frames, and Rayon passes the panic on without calling the panic hook
//! again. So the worker interrupts the waiting thread with a signal, whose handler records its stack.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGURG;

use super::origin::{Frame, Stack};
use crate::base::mutex::lock;

const MOST_FRAMES: usize = 256;
const PENDING: usize = usize::MAX;

struct Waiting {
    thread: libc::pthread_t,
    stack: Option<Stack>,
}

// SAFETY: where `pthread_t` is a pointer, it is still only a name, which any thread may use.
unsafe impl Send for Waiting {}

static WAITING: Mutex<Option<Waiting>> = Mutex::new(None);
/// A signal handler may neither allocate nor lock, so it writes the frames here, and then their number.
static FRAMES: [[AtomicUsize; 2]; MOST_FRAMES] =
    [const { [AtomicUsize::new(0), AtomicUsize::new(0)] }; MOST_FRAMES];
static FRAME_COUNT: AtomicUsize = AtomicUsize::new(0);

/// While it lives, a panic on a worker records the stack of the thread that made it.
pub(super) struct Registration(());

impl Registration {
    /// Returns `None` if a thread is already registered.
    pub fn of_this_thread() -> Option<Self> {
        let mut waiting = lock(&WAITING);
        if waiting.is_some() {
            return None;
        }
        // SAFETY: the call takes nothing and can't fail.
        *waiting = Some(Waiting { thread: unsafe { libc::pthread_self() }, stack: None });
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

fn write_frames() {
    let mut count = 0;
    let write = |frame: &backtrace::Frame| {
        let frame = Frame::from(frame);
        FRAMES[count][0].store(frame.return_address, SeqCst);
        FRAMES[count][1].store(frame.stack_pointer, SeqCst);
        count += 1;
        count < MOST_FRAMES
    };
    // SAFETY: on Unix the unwinder needs no lock, and the callback doesn't panic.
    unsafe { backtrace::trace_unsynchronized(write) };
    FRAME_COUNT.store(count, SeqCst);
}

/// Joins the stack of a worker that panics to that of the registered thread. Only the first one counts.
pub(super) fn record_stack(worker: Stack) {
    let mut waiting = lock(&WAITING);
    let Some(waiting) = waiting.as_mut().filter(|waiting| waiting.stack.is_none()) else { return };
    FRAME_COUNT.store(PENDING, SeqCst);
    // SIGURG is ignored by default, so it harms nothing if it arrives late.
    // SAFETY: the handler only walks its own stack and writes atomics.
    let Ok(handler) = (unsafe { signal_hook::low_level::register(SIGURG, write_frames) }) else {
        return;
    };
    // SAFETY: the thread is alive, since it takes the lock that we hold before it leaves its step.
    unsafe { libc::pthread_kill(waiting.thread, SIGURG) };
    let deadline = Instant::now() + Duration::from_secs(5);
    while FRAME_COUNT.load(SeqCst) == PENDING && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    signal_hook::low_level::unregister(handler);
    let written = FRAMES.get(..FRAME_COUNT.load(SeqCst)).unwrap_or_default();
    let frames = written.iter().map(|[address, pointer]| Frame {
        return_address: address.load(SeqCst),
        stack_pointer: pointer.load(SeqCst),
    });
    waiting.stack = Some(worker.called_from(frames));
}
