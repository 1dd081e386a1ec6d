//! Parameters that are divided among the ranks.
//!
//! While a stage runs, the task holds this rank's shard in the place of each large parameter. So the
//! optimizer, averages and checkpoints work on shards as they would on weights. For a step, the task
//! is lent lazy parameters instead, each of which gathers its block at its first use.

mod cutting;
mod exchange;
mod gathering;
mod handle;
mod lazy_loading;
mod loan;
mod table;

pub(crate) use gathering::copy_to_rank_zero;
pub(crate) use handle::Sharding;
pub use lazy_loading::load_lazily;
pub(crate) use loan::{Leaves, Loan};
pub(crate) use table::{Cut, Table};
