//! The heart of Nilas: the training and validation loops, and the traits that they run over.
//!
//! | Trait | Supplies | Simplest form |
//! |---|---|---|
//! | [`Task`] | the model and its steps | yours |
//! | [`BatchSource`] | numbered micro-batches | [`FixedBatches`] |
//! | [`Precision`] | autocast and the loss scale | [`FullPrecision`] |
//! | [`Collective`] | communication between ranks | [`Ranks::default`] |
//! | [`Callback`] | hooks | [`EarlyStopping`] and others |
//! | [`Logger`] | a record of the metrics | [`CsvLogger`] |
//!
//! [`Runner`] holds one of each. Most programs let `nilas-trainer` put it together.
//!
//! ```
//! use burn::nn::{Linear, LinearConfig};
//! use burn::prelude::*;
//! use nilas_core::{AdamW, Context, FixedBatches, Optimization, Result, Runner, Task};
//!
//! #[derive(Module, Debug)]
//! struct Doubler {
//!     line: Linear,
//! }
//!
//! impl Task for Doubler {
//!     type Batch = Tensor<2>;
//!
//!     fn training_step(&mut self, x: Tensor<2>, context: &mut Context) -> Result<Tensor<1>> {
//!         let loss = (self.line.forward(x.clone()) - x * 2.0).square().mean();
//!         context.log("loss", &loss);
//!         Ok(loss)
//!     }
//!
//!     fn configure_optimizers(&self) -> Result<Optimization> {
//!         Ok(Optimization::new(AdamW::new(0.1)))
//!     }
//! }
//!
//! let device = Device::flex();
//! let mut task = Doubler { line: LinearConfig::new(1, 1).init(&device) };
//! let mut batches = FixedBatches::new([(Tensor::from_floats([[1.0], [-1.0]], &device), 2)]);
//! let mut runner = Runner::new(&device);
//! runner.options.max_epochs = Some(200);
//! let report = runner.fit(&mut task, &mut batches, ())?;
//! assert!(report.metrics["loss"] < 1e-3);
//! # Ok::<(), nilas_core::Error>(())
//! ```

#[macro_use]
mod setters;

mod batch_statistics;
mod batches;
mod callbacks;
mod checkpoint;
mod collective;
mod context;
mod error;
#[doc(hidden)]
pub mod files;
mod fit;
mod hooks;
mod logger;
mod metrics;
mod optim;
mod precision;
mod random;
mod ranks;
mod recompute;
mod weights;

pub use batches::{Batch, BatchSource, Batches, FixedBatches, PerRank, Share, Sources};
pub use callbacks::{
    DeviceStatsMonitor, EarlyStopping, LearningRateMonitor, Mode, ModelCheckpoint, ModelSummary,
    NonFiniteGuard, Profile, Profiler, ProgressBar, ThroughputMonitor, Timer, WeightAveraging,
};
pub use checkpoint::{Checkpoint, Stateful};
pub use collective::{Activity, Collective, Pending, Transfer};
pub use context::{Context, Progress, Stage};
pub use error::{Error, ErrorKind, Result};
pub use fit::{FitOptions, FitReport, Limit, LrCurve, LrSweep, Resume, Runner, ValCheckInterval};
pub use hooks::{Callback, Predict, Task};
pub use logger::{
    CsvLogger, HtmlReport, Image, JsonLinesLogger, LogDir, LogStart, Logger, TensorBoardLogger,
};
pub use metrics::{Logged, MetricValue, Metrics, Reduction};
pub use nilas_kernels::{AnyTensor, Tuning, gpu};
pub use optim::{
    AdamW, Anneal, BurnSchedule, ClipAlgorithm, Cosine, Interval, OneCycle, Optimization,
    Optimizer, Plateau, Rates, Schedule, Warmup,
};
pub use precision::{FullPrecision, NonFinite, Precision};
pub use random::{Rng, Seed, seed_everything};
pub use ranks::Ranks;
pub use recompute::recompute;
/// The version that hyperparameters and saved state are made of.
pub use serde_json;
pub use weights::Weights;

/// What the other Nilas crates need of this one. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use nilas_kernels::internal::{Nccl, NcclProgress, Upload};

    pub use crate::batch_statistics::{pool_statistics, pools_statistics};
}

/// Tells the user what they must know even if their program shows no diagnostics.
fn notify(line: &str) {
    // A closed terminal is no reason to end a run.
    let _ = std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes());
}
