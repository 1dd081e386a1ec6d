//! Errors, messages and random numbers, which all other modules use.

pub(crate) mod error;
pub(crate) mod json;
pub(crate) mod memory;
pub(crate) mod mutex;
pub(crate) mod notice;
pub(crate) mod panic;
pub(crate) mod random;
pub(crate) mod redact;
pub(crate) mod watched;
pub(crate) mod written;
