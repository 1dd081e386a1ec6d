//! Keeps a Nilas run on S3, or on a server like it.
//!
//! Training writes to the local disk and never waits for the network. After each checkpoint the
//! run's folder is copied in the background, and a machine with an empty disk resumes from the copy.
//!
//! ```no_run
//! let mirror = nilas_s3::S3Mirror::new("s3://models/pets/first", "runs/first")?;
//! // Trainer::builder().mirror(mirror)
//! # Ok::<(), nilas_core::Error>(())
//! ```

mod background;
mod bucket;
mod download;
mod folder;
mod ledger;
mod merge;
mod mirror;
mod snapshot;
mod upload;

pub use mirror::S3Mirror;
