//! The user's code, and what it sees of a run.

pub(crate) mod context;
pub(crate) mod task;
