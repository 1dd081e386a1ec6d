//! The loops: small functions over a [`Run`](run::Run).

mod batches_left;
mod boundary;
mod calls;
mod checks;
mod evaluate;
mod fault;
mod fit;
mod identify;
mod options;
mod plan;
mod probe;
mod replay;
mod restore;
mod resume;
mod run;
mod runner;
mod save;
mod save_sharded;
mod start;
mod state;
mod step;
mod train;
mod tune;

pub use fit::FitReport;
pub use options::{FitOptions, Limit, ValCheckInterval};
pub use runner::Runner;
pub use tune::{LrCurve, LrSweep};
