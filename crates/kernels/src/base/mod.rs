//! The types and settings that every other module uses.

pub mod any_tensor;
pub mod autocast;
pub mod description;
pub mod error;
#[cfg(any(feature = "cuda", all(test, feature = "internal-sources")))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))] // Only the tests of `pieces` use it then.
pub mod geometry;
pub mod installation;
pub mod layout;
pub mod notice;
#[cfg(any(feature = "cuda", all(test, feature = "internal-sources")))]
pub mod pieces;
pub mod report;
pub mod tuning;
pub mod update;
