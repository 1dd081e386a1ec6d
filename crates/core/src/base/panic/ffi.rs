//! Reads the call stack of another thread, by interrupting it with a signal.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use signal_hook::consts::SIGURG;

use super::origin::Frame;

const MOST_FRAMES: usize = 256;
const PENDING: usize = usize::MAX;

/// A signal handler may neither allocate nor lock, so it writes the frames here, and then their number.
static FRAMES: [[AtomicUsize; 2]; MOST_FRAMES] =
    [const { [AtomicUsize::new(0), AtomicUsize::new(0)] }; MOST_FRAMES];
static FRAME_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A thread that can be interrupted. Its owner must drop this before that thread ends.
pub(super) struct Thread(libc::pthread_t);

// SAFETY: where `pthread_t` is a pointer, it is still only a name, which any thread may use.
unsafe impl Send for Thread {}

impl Thread {
    pub fn current() -> Self {
        // SAFETY: the call takes nothing and can't fail.
        Self(unsafe { libc::pthread_self() })
    }

    /// Returns the thread's frames, the innermost first, or none if it doesn't answer. Calls must not
    /// overlap, since they share one buffer.
    pub fn frames(&self) -> Vec<Frame> {
        FRAME_COUNT.store(PENDING, SeqCst);
        // SIGURG is ignored by default, so it harms nothing if it arrives late.
        // SAFETY: the handler only walks its own stack and writes atomics.
        let Ok(handler) = (unsafe { signal_hook::low_level::register(SIGURG, write_frames) })
        else {
            return Vec::new();
        };
        // SAFETY: the thread is alive for as long as `self` is.
        unsafe { libc::pthread_kill(self.0, SIGURG) };
        let deadline = Instant::now() + Duration::from_secs(5);
        while FRAME_COUNT.load(SeqCst) == PENDING && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        signal_hook::low_level::unregister(handler);
        let written = FRAMES.get(..FRAME_COUNT.load(SeqCst)).unwrap_or_default();
        let read = |[address, pointer]: &[AtomicUsize; 2]| Frame {
            return_address: address.load(SeqCst),
            stack_pointer: pointer.load(SeqCst),
        };
        written.iter().map(read).collect()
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
