//! Streams of records from files, which ranks divide and a resume seeks into.
//!
//! `count` reads the files once, and makes an `index` of where each record starts. From that,
//! `order` and `plan` compute which records each batch of an epoch has, with no further reading.
//! `feed` then runs a rank's `part`s, which fetch just those records through `reader`.

mod ascending;
mod cache;
mod compressed;
mod count;
mod feed;
mod files;
mod format;
mod index;
mod lines;
mod loader;
mod migration;
mod order;
mod part;
mod plan;
mod reader;

pub use files::ShardFiles;
pub use format::{Records, Shards};
pub use lines::TextLines;
pub use loader::ShardLoader;
