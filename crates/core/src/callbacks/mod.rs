//! The callbacks that come with Nilas.

mod early_stopping;
mod filename;
mod model_checkpoint;
mod model_summary;
mod progress_bar;

pub use early_stopping::EarlyStopping;
pub use model_checkpoint::ModelCheckpoint;
pub use model_summary::ModelSummary;
pub use progress_bar::ProgressBar;

use crate::{Context, Error, Result};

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
    fn cost(self, score: f64) -> f64 {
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
