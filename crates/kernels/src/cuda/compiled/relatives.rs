//! Lets a new segment learn what changes from an earlier one that is much like it.
//!
//! Burn makes a new segment for each order of a sum. Each would otherwise have to run twice, with a
//! plan of the whole step each time, before it knew that its CutMix box and its loss's weight change.

use std::collections::HashMap;
use std::sync::Arc;

use burn_ir::ScalarIr;

use super::outline::{Operations, Sizes};
use crate::cuda::locks::PerGpu;

/// The first run of some operations.
pub(super) struct FirstRun {
    pub operations: Arc<Operations>,
    pub sizes: Sizes,
    pub scalars: Vec<ScalarIr>,
}

impl FirstRun {
    /// Notes this run, and returns the latest earlier one of other operations, but of as many
    /// operations and scalars. A wrong guess costs only speed.
    pub fn relative(self, gpu: usize) -> Option<Arc<Self>> {
        static LATEST_RUNS: PerGpu<HashMap<[usize; 2], Arc<FirstRun>>> = PerGpu::new();
        let run = Arc::new(self);
        let key = [run.operations.list.len(), run.scalars.len()];
        let earlier = LATEST_RUNS.lock(gpu).insert(key, run.clone())?;
        // Results mustn't depend on earlier steps then, and a constant may be rounded in another way.
        (!run.sizes.tuning.deterministic && earlier.operations != run.operations).then_some(earlier)
    }
}
