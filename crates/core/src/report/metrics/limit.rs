//! Bounds the memory of the metrics that keep every sample, such as AUROC.

use super::logged::Scope;
use crate::{Result, ensure};

/// The values that all ranks together can keep. Those of a training epoch go into a checkpoint's
/// manifest, and those of an evaluation into one message.
const MAX_IN_TRAINING: usize = 2_000_000;
const MAX_IN_EVALUATION: usize = 16_000_000;

/// How many batches follow the current one on all ranks together. An unknown number is 0.
#[derive(Clone, Copy, Default)]
pub(crate) struct BatchesLeft {
    /// In the training epoch, if the batch is a training batch.
    pub training: usize,
    /// In the evaluation's source, if it is an evaluation batch.
    pub evaluation: usize,
    pub world_size: usize,
}

/// The values that one batch has logged for such metrics.
#[derive(Clone, Copy, Default)]
struct BatchValues {
    scope: Scope,
    count: usize,
}

#[derive(Default)]
pub(super) struct SampleLimit {
    left: BatchesLeft,
    previous: BatchValues,
    current: BatchValues,
}

impl SampleLimit {
    pub fn new(world_size: usize) -> Self {
        Self { left: BatchesLeft { world_size, ..BatchesLeft::default() }, ..Self::default() }
    }

    pub fn begin_batch(&mut self, left: BatchesLeft) {
        self.left = left;
        self.previous = std::mem::take(&mut self.current);
    }

    /// Notes that the current batch has logged `count` values, and fails if the batches to come would
    /// pass the limit at that rate. It takes two batches in a row to tell, since a metric may be
    /// logged only now and then.
    pub fn check_ahead(&mut self, name: &str, scope: Scope, count: usize) -> Result<()> {
        let batches_left = match scope {
            Scope::TrainBatch => self.left.training,
            Scope::EvaluationBatch => self.left.evaluation,
            _ => return Ok(()),
        };
        self.current = BatchValues { scope, count: self.current.count + count };
        if self.previous.scope != scope {
            return Ok(());
        }
        let (previous, current) = (self.previous.count, self.current.count);
        // If the batches differ in size, those to come may be smaller still.
        let per_batch = if previous == current { current } else { previous.min(current) / 2 };
        // The last batch may be short, so it isn't counted.
        check(name, scope, per_batch.saturating_mul(batches_left.saturating_add(1)))
    }

    /// Fails if this rank keeps more than its share.
    pub fn check_kept(&self, name: &str, scope: Scope, count: usize) -> Result<()> {
        check(name, scope, count.saturating_mul(self.left.world_size))
    }
}

fn check(name: &str, scope: Scope, needed: usize) -> Result<()> {
    let (limit, period) = match scope {
        Scope::EvaluationBatch | Scope::EvaluationEpoch => (MAX_IN_EVALUATION, "an evaluation"),
        _ => (MAX_IN_TRAINING, "a training epoch"),
    };
    // Logging only the first few batches wouldn't help, since two in a row are taken for all.
    let advice = "log it for fewer samples of each batch, or only on every n-th batch";
    ensure!(
        needed <= limit,
        "{name:?} keeps every sample, which takes at least {needed} values here, and all ranks \
         together can keep {limit} in {period}; {advice}"
    );
    Ok(())
}
