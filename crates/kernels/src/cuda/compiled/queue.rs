//! Marks and empties Burn's queue of operations.

use std::sync::mpsc;
use std::time::Duration;

use burn_cubecl::CubeBackend;
use burn_fusion::custom::{CustomOpIr, OperationIr, StreamId};
use burn_fusion::{NoOp, get_client};

use crate::base::error::{Error, Result};
use crate::cuda::bridge::{RESUME, cube_device};

/// Has Burn run all that this thread has queued.
pub(super) fn drain(gpu: usize) -> Result<()> {
    let outcome = get_client::<CubeBackend>(&cube_device(gpu)).try_sync(|| ());
    outcome.map_err(|error| Error::from_burn(format!("{error:?}")))
}

/// Queues an operation that does nothing.
pub(super) fn mark(gpu: usize, name: &'static str) {
    let marker = OperationIr::Custom(CustomOpIr::new(name, &[], &[]));
    get_client::<CubeBackend>(&cube_device(gpu)).register(
        StreamId::current(),
        marker,
        NoOp::<CubeBackend>::new(),
    );
}

/// Puts a marker at the head of Burn's queue after a graph break. Burn keeps the plans that it has made
/// outside steps, and one of them could otherwise take the step's next operations.
///
/// The caller is Burn's fusion thread, which can't queue an operation itself. The step's own thread is
/// waiting for it, so the marker precedes whatever that thread queues next.
pub(super) fn mark_resumption(gpu: usize) {
    /// Other threads may have filled Burn's channel, which empties only once the caller has returned.
    const PATIENCE: Duration = Duration::from_millis(200);
    let stream = StreamId::current();
    let (sender, receiver) = mpsc::channel::<()>();
    let queue_marker = move || {
        stream.executes(|| mark(gpu, RESUME));
        drop(sender);
    };
    if std::thread::Builder::new().spawn(queue_marker).is_ok() {
        let _ = receiver.recv_timeout(PATIENCE);
    }
}
