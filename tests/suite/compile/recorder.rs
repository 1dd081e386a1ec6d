//! Records the operations of a step on a GPU, for `tests/traces`.

use std::sync::{Arc, Mutex};

use burn_fusion::observer::{BlockOperations, FusionObservation, FusionObserver};
use burn_ir::OperationIr;
use nilas_tests::Result;

/// Keeps the longest block that runs.
#[derive(Default)]
struct Recorder(Mutex<Vec<OperationIr>>);

impl FusionObserver for Recorder {
    fn registered(&self, _: &OperationIr) {}

    fn block_starts(&self, block: BlockOperations<'_>) {
        let mut longest = self.0.lock().unwrap();
        if block.iter().len() > longest.len() {
            *longest = block.iter().cloned().collect();
        }
    }

    fn block_ran(&self) {}
}

/// Returns the operations of the compiled step that `work` runs.
pub fn record_step<R>(work: impl FnOnce() -> Result<R>) -> Result<Vec<OperationIr>> {
    let recorder = Arc::new(Recorder::default());
    let _observation = FusionObservation::new(recorder.clone());
    let _results = work()?;
    Ok(std::mem::take(&mut *recorder.0.lock().unwrap()))
}
