//! Optimizers and schedules, as a task configures them.

pub(crate) mod adamw;
pub(crate) mod one_cycle;
pub(crate) mod optimization;
pub(crate) mod plateau;
pub(crate) mod probe;
pub(crate) mod schedule;
