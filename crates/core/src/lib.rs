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

mod base;
#[doc(hidden)]
pub mod files;

mod api;
mod report;
mod sharding;

mod recompute;

mod optim;
mod step;

mod persist;

mod hooks;

mod callbacks;
mod loops;

pub use api::batches::{Batch, BatchSource, Batches, FixedBatches, PerRank, Share, Sources};
pub use api::collective::{Activity, Collective, Pending, Transfer};
pub use api::compile_mode::Compile;
pub use api::precision::{FullPrecision, NonFinite, Precision};
pub use api::progress::{Progress, Stage};
pub use api::ranks::Ranks;
pub use api::stateful::Stateful;
pub use api::tensors::Tensors;
pub use api::weights::{LoraConfig, Weights};
pub use base::error::{Error, ErrorKind, Result};
pub use base::random::{Rng, Seed, seed_everything};
pub use callbacks::{
    DeviceStatsMonitor, EarlyStopping, GradientNormMonitor, LearningRateMonitor, ModelCheckpoint,
    ModelSummary, NonFiniteGuard, Profile, Profiler, ProgressBar, ThroughputMonitor, Timer,
    WeightAveraging,
};
pub use hooks::context::Context;
pub use hooks::task::{Callback, Effect, Predict, Task};
pub use loops::{FitOptions, FitReport, Limit, LrCurve, LrSweep, Runner, ValCheckInterval};
pub use nilas_kernels::device::{StepValues, UpdateContext};
pub use nilas_kernels::{AnyTensor, Finding, Tuning, compile, doctor, gpu};
pub use optim::adam::{Adam, AdamW};
pub use optim::lion::Lion;
pub use optim::muon::{AdjustLrFn, Muon};
pub use optim::one_cycle::{Anneal, OneCycle};
pub use optim::optimization::{ClipAlgorithm, Optimization};
pub use optim::optimizer::Optimizer;
pub use optim::plateau::Plateau;
pub use optim::rule::UpdateRule;
pub use optim::schedule::{BurnSchedule, Cosine, Interval, Rates, Schedule, Warmup};
pub use optim::sgd::Sgd;
pub use persist::checkpoint::Checkpoint;
pub use persist::ownership::FileOwner;
pub use persist::search::Resume;
pub use recompute::{recompute, recompute_many};
pub use report::logger::{
    CsvLogger, Histogram, HtmlReport, Image, JsonLinesLogger, LogDir, LogEnd, LogStart, Logger,
    TensorBoardLogger,
};
#[doc(inline)]
pub use report::metrics::stock as metrics;
pub use report::metrics::{Logged, MetricValue, Metrics, Mode, Reduction};
/// The version that hyperparameters and saved state are made of.
pub use serde_json;
pub use sharding::load_lazily;

/// What the other Nilas crates need of this one. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use nilas_kernels::device::Upload;

    pub use crate::api::batch_tensors::{note_host_data, noted_in_batch};
    pub use crate::api::batches::needs_format_1_order;
    pub use crate::api::bookmark::Bookmark;
    pub use crate::api::collective::{PendingShards, ShardTransfer};
    pub use crate::api::weights::{
        Convention, FieldTracker, FileLayout, check_tied_adapters, load_held, product_weights,
        transposed,
    };
    pub use crate::base::json::{as_plain_text, flatten};
    pub use crate::base::memory::check_memory;
    pub use crate::base::notice::warn;
    pub use crate::base::panic::{guarded, raise, with_plain_errors};
    pub use crate::base::redact::was_redacted;
    pub use crate::base::watched::Watched;
    pub use crate::base::written::parsed;
    pub use crate::persist::checkpoint::{ScoredWeights, hyperparameters_of, is_checkpoint};
    pub use crate::persist::frozen::Fingerprint;
    pub use crate::persist::header::CheckpointHeader;
    pub use crate::persist::key::running_executable;
    pub use crate::persist::mirror::Mirror;
    pub use crate::persist::signals::ignores_hangups;
    pub use crate::step::batch_statistics::{pool_statistics, pools_statistics};
}
