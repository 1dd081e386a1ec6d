//! Values that are logged, and their reduction over batches and ranks.

mod buffer;
mod limit;
mod logged;
mod metric;
mod scorer;
pub mod stock;
mod tally;

pub(crate) use buffer::{MetricBuffer, MetricState, Period};
pub(crate) use limit::BatchesLeft;
pub(crate) use logged::{Entry, Scope};
pub use logged::{Logged, MetricValue, Metrics, Mode, Reduction};
