//! A trainer for Burn models: several ranks, mixed precision, loader workers, logs and checkpoints.
//!
//! This crate only wires the others together, and re-exports them.
//!
//! ```
//! use burn::nn::{Linear, LinearConfig};
//! use burn::prelude::*;
//! use nilas_trainer::{data::ndarray::arr1, prelude::*};
//!
//! #[derive(Module, Debug)]
//! struct Regression {
//!     line: Linear,
//! }
//!
//! impl Task for Regression {
//!     type Batch = (Tensor<2>, Tensor<2>);
//!
//!     fn training_step(&mut self, (x, y): Self::Batch, context: &mut Context) -> Result<Tensor<1>> {
//!         let loss = (self.line.forward(x) - y).square().mean();
//!         context.log("loss", &loss).prog_bar(true);
//!         Ok(loss)
//!     }
//!
//!     fn configure_optimizers(&self) -> Result<Optimization> {
//!         Ok(Optimization::new(AdamW::new(0.1)).schedule(OneCycle::new(0.1)))
//!     }
//! }
//!
//! # let folder = tempfile::tempdir()?;
//! let points: Vec<_> = (0..64).map(|i| i as f32 / 64.0).map(|x| (arr1(&[x]), arr1(&[3.0 * x]))).collect();
//! let mut loader = DataLoader::new(points).batch_size(8).shuffle(true);
//! let mut trainer = Trainer::builder()
//! #   .default_root_dir(folder.path()).accelerator(Accelerator::Cpu)
//!     .max_epochs(30)
//!     .build()?;
//! let mut task = Regression { line: LinearConfig::new(1, 1).init(trainer.device()) };
//! let report = trainer.fit(&mut task, &mut loader, ())?;
//! assert!(report.metrics["loss"] < 0.01);
//! # Ok::<(), Error>(())
//! ```

mod builder;
#[doc(hidden)]
pub mod config;
mod data_module;
mod diagnostics;
mod hardware;
mod trainer;
mod wiring;

pub use builder::TrainerBuilder;
pub use data_module::{DataModule, Loader};
pub use diagnostics::print_diagnostics;
pub use hardware::Accelerator;
pub use trainer::Trainer;
pub use {
    nilas_core as core, nilas_data as data, nilas_distributed as distributed,
    nilas_precision as precision,
};

/// What most training programs use.
pub mod prelude {
    pub use nilas_core::{
        Adam, AdamW, BatchSource, Callback, Checkpoint, Compile, Context, Cosine, CsvLogger,
        EarlyStopping, Error, FitReport, Image, Limit, Lion, LogDir, Mode, ModelCheckpoint, Muon,
        OneCycle, Optimization, Optimizer, Predict, Result, Resume, Rng, Seed, Sgd, Stage, Task,
        Warmup, seed_everything,
    };
    pub use nilas_data::{DataLoader, Dataset, Padded};
    pub use nilas_distributed::Engine;
    pub use nilas_precision::{PrecisionMode, cast, loss, widen};

    pub use crate::{Accelerator, DataModule, Loader, Trainer};
}
