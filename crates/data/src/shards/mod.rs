//! Streams of records from files, which ranks divide and a resume seeks into.

mod feed;
mod format;
mod lines;
mod loader;
mod part;
mod windows;

pub use format::{Records, ShardFiles, Shards};
pub use lines::TextLines;
pub use loader::ShardLoader;
