use burn::tensor::Device;
use nilas_core::{BatchSource, FitReport, Result, Runner, Task};

use crate::TrainerBuilder;

/// Trains tasks of type `T` on one rank of a job.
pub struct Trainer<T> {
    pub(crate) runner: Runner<T>,
}

impl<T: Task> Trainer<T> {
    /// Starts from Lightning's defaults.
    pub fn builder() -> TrainerBuilder<T> {
        TrainerBuilder::new()
    }

    /// Trains `task` in place. [`Runner::fit`] gives the order of the hooks.
    pub fn fit(
        &mut self,
        task: &mut T,
        train: &mut dyn BatchSource<Batch = T::Batch>,
        validation: Option<&mut dyn BatchSource<Batch = T::Batch>>,
    ) -> Result<FitReport> {
        self.runner.fit(task, train, validation)
    }

    /// Where this rank computes, with autodiff.
    pub fn device(&self) -> &Device {
        &self.runner.device
    }

    /// This process's number, from 0. Leave the writing of results to rank 0.
    pub fn rank(&self) -> usize {
        self.runner.collective.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.runner.collective.world_size()
    }
}
