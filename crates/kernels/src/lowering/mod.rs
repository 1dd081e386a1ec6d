//! Turns a pass into the compiler's graphs, one forward and one backward. That is how it runs on a
//! GPU: inside a compiled step they become part of its graph, and otherwise each has its own plan.

mod engine;
mod graphs;
mod norms;
mod target;
mod views;

pub use graphs::Subgraph;
pub(crate) use graphs::{Forward, Key};
pub use target::Target;
