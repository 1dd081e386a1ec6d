//! From a loss to new weights: accumulation, the sum over the ranks, and the update.

mod all_reduce;
pub(crate) mod batch_statistics;
mod burn_groups;
mod gathered;
mod gradient;
mod groups;
mod selection;
mod shards;
mod stepper;
mod updater;

pub(crate) use stepper::{Event, Stepper};
pub(crate) use updater::{Contribution, PendingGradient, UpdateSettings, Updater};
