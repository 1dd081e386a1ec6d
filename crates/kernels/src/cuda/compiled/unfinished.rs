//! A compiled step whose results have their memory, and whose last kernels aren't queued yet.

use std::collections::HashMap;

use burn_ir::TensorId;

use super::executor::Execution;
use super::handle::Handle;
use crate::base::error::Result;

pub(crate) struct Unfinished {
    execution: Execution,
    /// For each result, how many steps must have run for it to be there.
    ready_after: HashMap<TensorId, usize>,
}

impl Unfinished {
    pub(super) fn new(
        execution: Execution,
        ready_after: impl IntoIterator<Item = (TensorId, usize)>,
    ) -> Self {
        Self { execution, ready_after: ready_after.into_iter().collect() }
    }

    pub fn ready_after(&self, tensor: &Handle) -> usize {
        self.ready_after.get(&tensor.0.id).copied().unwrap_or(0)
    }

    pub fn queue_until(&mut self, end: usize) -> Result<()> {
        self.execution.queue_until(end)
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        // Steps are left only if another error is on its way. No result may stay unwritten even then.
        let _ = self.queue_until(usize::MAX);
    }
}
