//! All of the workspace's GPU `unsafe`.
//!
//! Device addresses cross this boundary as integers, and are never read on the host. Callers pass
//! only addresses of live buffers that are as large as the call's shapes say.

pub mod cublas;
pub mod cudnn;
pub mod driver;
pub mod graph;
mod library;
pub mod nccl;
pub mod pinned;

/// An address in device memory.
pub type Address = u64;
