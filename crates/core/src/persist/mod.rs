//! Checkpoints on disk: their format, which run each belongs to, and their writing.

pub(crate) mod checkpoint;
mod checksum;
pub(crate) mod decision;
#[allow(unsafe_code)]
mod exit_hook;
pub(crate) mod format_1;
pub(crate) mod frozen;
pub(crate) mod header;
pub(crate) mod job_status;
pub(crate) mod key;
pub(crate) mod loop_state;
pub(crate) mod loss_probe;
pub(crate) mod mirror;
pub(crate) mod ownership;
pub(crate) mod parts;
pub(crate) mod record;
pub(crate) mod search;
pub(crate) mod signals;
pub(crate) mod starting_weights;
pub(crate) mod store;
mod upgrade;
pub(crate) mod writer;
