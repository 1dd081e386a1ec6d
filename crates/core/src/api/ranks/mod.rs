//! The ranks of a job, and the collectives between them.

mod collectives;
mod modules;

pub use collectives::Ranks;
pub(crate) use collectives::layout_for;
