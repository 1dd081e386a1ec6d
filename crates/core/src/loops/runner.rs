use burn::tensor::Device;

use super::options::FitOptions;
use crate::api::weights::for_training;
use crate::report::logger::Loggers;
use crate::{Callback, FullPrecision, Logger, Precision, Progress, Ranks, Result, Task, Weights};

type Prepare<T> = Box<dyn Fn(&mut T) -> Result<()>>;

/// One rank's loops, with the parts that they run over.
pub struct Runner<T> {
    /// The loops' settings.
    pub options: FitOptions,
    /// Where this rank computes.
    pub device: Device,
    /// The compute type and the loss scale.
    pub precision: Box<dyn Precision>,
    /// The other ranks.
    pub ranks: Ranks,
    /// Called in this order.
    pub callbacks: Vec<Box<dyn Callback<T>>>,
    /// Called after a start hook that has a body. It may have replaced parameters, as `Param::map`
    /// does, and the new ones lack what the precision had attached.
    #[doc(hidden)]
    pub prepare_again: Option<Prepare<T>>,
    pub(super) loggers: Loggers,
    /// Where the last fit ended, which later rows of metrics are logged at.
    pub(super) progress: Progress,
    /// The fits so far that kept checkpoints to resume from.
    pub(super) fits: u32,
}

impl<T: Task> Runner<T> {
    /// One rank in `f32`, with no callbacks or loggers.
    pub fn new(device: &Device) -> Self {
        Self {
            options: FitOptions::default(),
            device: if device.is_autodiff() { device.clone() } else { device.clone().autodiff() },
            precision: Box::new(FullPrecision),
            ranks: Ranks::default(),
            callbacks: Vec::new(),
            prepare_again: None,
            loggers: Loggers::default(),
            progress: Progress::default(),
            fits: 0,
        }
    }

    /// Adds a logger, which rank 0 alone calls.
    pub fn add_logger(&mut self, logger: Box<dyn Logger>) {
        self.loggers.add(logger);
    }

    /// Moves `task` to the device. Burn draws a parameter's values at its first use, so any that
    /// are still to be drawn are drawn now, from the run's seed. Each stage begins with this.
    pub fn place(&self, task: &mut T) {
        self.device.seed(self.options.seed.derive("weights", 0).0);
        Weights::of(task);
        *task = for_training(task.clone().fork(&self.device));
    }
}
