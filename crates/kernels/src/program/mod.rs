//! The operations that a pass's outputs depend on, and the two ways to run them: on an engine,
//! or as their twins in plain Burn.

pub(crate) mod graph;
pub(crate) mod plain;
pub(crate) mod tape;
