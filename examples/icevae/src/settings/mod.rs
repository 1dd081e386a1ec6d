//! A run's settings: those of a task, under the user's changes.

mod run;
mod tasks;
mod values;

pub use run::{RunSettings, Settings};
pub use tasks::read;
pub use values::Size;
