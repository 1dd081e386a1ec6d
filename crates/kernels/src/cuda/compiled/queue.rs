//! Puts markers in Burn's queue of operations.

use std::sync::mpsc;
use std::time::Duration;

use burn_fusion::custom::StreamId;

use super::state::open_step;
use crate::cuda::bridge::{RESUME, enqueue};

/// Queues an operation that does nothing.
pub(super) fn mark(gpu: usize, name: &'static str) {
    enqueue(gpu, name, [&[]; 2], |_| {});
}

/// Queues what must follow a graph break, and returns whether that was done in time.
///
/// A marker goes to the head of the step's queue. Burn keeps the plans that it has made outside steps,
/// and one of them could otherwise take the step's next operations. If the step `hides` its narrowed
/// tensors, that happens on a stream with no step, where Burn runs it as soon as it has served the read.
///
/// The caller is Burn's fusion thread, which can't queue an operation itself. The step's own thread is
/// waiting for it, so both precede whatever that thread queues next.
pub(super) fn follow_break(gpu: usize, hides: bool) -> bool {
    /// Other threads may have filled Burn's channel, which empties only once the caller has returned.
    const PATIENCE: Duration = Duration::from_millis(200);
    const IDLE_STREAM: StreamId = StreamId { value: u64::MAX };
    let stream = StreamId::current();
    let (sender, receiver) = mpsc::channel();
    let queue_both = move || {
        let hide = move |handles: &mut _| {
            let mut step = stream.executes(|| open_step(gpu));
            step.iter_mut().for_each(|step| step.carried.narrowed.hide(handles));
        };
        if hides {
            IDLE_STREAM.executes(|| enqueue(gpu, "nilas_hide", [&[]; 2], hide));
        }
        stream.executes(|| mark(gpu, RESUME));
        let _ = sender.send(());
    };
    HELPER.with(|helper| helper.send(Box::new(queue_both))).is_ok()
        && receiver.recv_timeout(PATIENCE).is_ok()
}

thread_local! {
    /// Sends work to a thread of this fusion thread's own. Sending fails if none could be started.
    static HELPER: mpsc::Sender<Box<dyn FnOnce() + Send>> = {
        let (sender, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::Builder::new().name("nilas-breaks".into());
        drop(thread.spawn(move || jobs.into_iter().for_each(|job| job())));
        sender
    };
}
