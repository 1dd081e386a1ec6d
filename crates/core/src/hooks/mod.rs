//! The user's code, and what it sees of a run.

pub(crate) mod context;
mod gradients;
pub(crate) mod task;
