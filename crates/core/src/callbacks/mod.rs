//! The callbacks that come with Nilas.

mod early_stopping;
mod filename;
mod model_checkpoint;
mod model_summary;
mod monitoring;
mod monitors;
mod non_finite_guard;
mod profiler;
mod progress_bar;
mod timer;
mod weight_averaging;

pub use early_stopping::EarlyStopping;
pub use model_checkpoint::ModelCheckpoint;
pub use model_summary::ModelSummary;
pub use monitors::{
    DeviceStatsMonitor, GradientNormMonitor, LearningRateMonitor, ThroughputMonitor,
};
pub use non_finite_guard::NonFiniteGuard;
pub use profiler::{Profile, Profiler};
pub use progress_bar::ProgressBar;
pub use timer::Timer;
pub use weight_averaging::WeightAveraging;
