use serde::{Deserialize, Serialize};

/// What a runner was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Training, with its validation.
    Fit,
    /// Validation alone.
    Validate,
    /// Testing.
    Test,
    /// Prediction.
    Predict,
}

/// How far a run has come. It is the same on every rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// The current epoch, from 0. After a run, the number of epochs begun.
    pub epoch: u64,
    /// The micro-batches of this epoch that have gone into updates, over all ranks.
    pub epoch_batches: usize,
    /// The micro-batches so far on the busiest rank, over all epochs.
    pub total_batches: u64,
    /// The training samples so far, over all ranks and epochs.
    pub samples: u64,
    /// Updates attempted; with manual optimization, batches.
    pub global_step: u64,
    /// Updates applied, by all optimizers.
    ///
    /// Where a step [doesn't wait](crate::Runner::fit) for a GPU to check the gradient, an update that
    /// is skipped counts as applied until the next backward pass.
    pub applied_updates: u64,
    /// Updates skipped because the gradient wasn't finite.
    pub skipped_updates: u64,
    /// Training samples that failed and were left out.
    pub skipped_samples: u64,
}

impl Stage {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fit => "fit",
            Self::Validate => "validate",
            Self::Test => "test",
            Self::Predict => "predict",
        }
    }
}
