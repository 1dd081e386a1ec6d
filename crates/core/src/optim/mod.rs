//! Optimizers and schedules, as a task configures them.

pub(crate) mod adam;
pub(crate) mod lion;
pub(crate) mod muon;
pub(crate) mod one_cycle;
pub(crate) mod optimization;
pub(crate) mod optimizer;
pub(crate) mod plateau;
pub(crate) mod probe;
pub(crate) mod rule;
pub(crate) mod schedule;
pub(crate) mod sgd;
pub(crate) mod trial;
