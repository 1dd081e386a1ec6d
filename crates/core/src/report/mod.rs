//! Metrics, and the loggers that record them.

pub(crate) mod logger;
pub(crate) mod metrics;
