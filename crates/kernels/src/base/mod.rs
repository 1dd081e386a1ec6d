//! The types and settings that every other module uses.

pub mod adamw;
pub mod any_tensor;
pub mod autocast;
pub mod description;
pub mod error;
pub mod geometry;
pub mod installation;
pub mod layout;
pub mod notice;
#[cfg(any(feature = "cuda", all(test, feature = "internal-lowering")))]
pub mod pieces;
pub mod report;
pub mod tuning;
