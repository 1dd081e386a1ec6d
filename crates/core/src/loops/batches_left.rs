//! Counts the batches to come, so that a metric that would outgrow its limit is refused early.

use super::plan::Plan;
use crate::Context;
use crate::report::metrics::BatchesLeft;

impl Plan {
    /// The batches of all ranks that follow the one with this `number`.
    pub(super) fn batches_left(&self, context: &Context, number: usize) -> BatchesLeft {
        let world_size = context.world_size();
        let after = |count: Option<usize>| count.unwrap_or(0).saturating_sub(number + 1);
        // `max_steps` may end the run within the epoch.
        let until_the_last_step = self.steps.map_or(usize::MAX, |steps| {
            let later_steps = steps.saturating_sub(context.position.progress.global_step + 1);
            (later_steps as usize).saturating_mul(self.sizes.per_update)
        });
        // In a fit the plan has the whole validation, of which the sanity check reads only a few batches.
        let evaluation = match self.validation.get(context.metrics.source.unwrap_or(0)) {
            Some(extent) => extent.count(),
            None => context.position.batch_count.map(|own| own.saturating_sub(1) * world_size + 1),
        };
        BatchesLeft {
            training: after(self.train.count()).min(until_the_last_step),
            evaluation: after(evaluation),
            world_size,
        }
    }
}
