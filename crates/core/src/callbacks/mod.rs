//! The callbacks that come with Nilas.

mod early_stopping;
mod filename;
mod model_checkpoint;
mod model_summary;
mod monitors;
mod non_finite_guard;
mod profiler;
mod progress_bar;
mod timer;
mod weight_averaging;

pub use early_stopping::EarlyStopping;
pub use model_checkpoint::ModelCheckpoint;
pub use model_summary::ModelSummary;
pub use monitors::{DeviceStatsMonitor, LearningRateMonitor, ThroughputMonitor};
pub use non_finite_guard::NonFiniteGuard;
pub use profiler::{Profile, Profiler};
pub use progress_bar::ProgressBar;
pub use timer::Timer;
pub use weight_averaging::WeightAveraging;

use crate::{Context, Error, Result, Stage};

/// Which way a monitored metric improves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Lower is better.
    #[default]
    Min,
    /// Higher is better.
    Max,
}

impl Mode {
    /// The score as a cost: lower is better, and NaN is worst.
    pub(crate) fn cost(self, score: f64) -> f64 {
        match self {
            _ if score.is_nan() => f64::INFINITY,
            Self::Min => score,
            Self::Max => -score,
        }
    }
}

fn monitored(context: &Context, callback: &str, name: &str) -> Result<f64> {
    context.metrics().get(name).copied().ok_or_else(|| {
        let logged: Vec<_> = context.metrics().keys().collect();
        Error::invalid(format!(
            "{callback} monitors {name:?}, which wasn't logged; there are {logged:?}"
        ))
    })
}

/// Whether a monitor acts at the end of a training epoch, or else at the end of a validation. As in
/// Lightning, it is the former by default unless epochs are validated other than once each.
fn is_its_turn(context: &Context, on_train_epoch_end: Option<bool>, at_epoch_end: bool) -> bool {
    context.stage() == Stage::Fit
        && !context.sanity_checking()
        && on_train_epoch_end.unwrap_or(context.validates_once_an_epoch) == at_epoch_end
}
