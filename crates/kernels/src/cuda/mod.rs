//! The CUDA engine.
//!
//! Our kernels, cuDNN, cuBLAS and NCCL run on a stream of our own, in memory of our own. A
//! [`Stretch`] borrows Burn's tensors at its start, gives new ones at its end, and orders the two
//! streams at those points without blocking the host.

mod arena;
mod audition;
mod bridge;
mod buffer;
mod cache;
mod collective;
mod conv;
mod cudnn_plans;
mod engine;
#[allow(unsafe_code)]
mod ffi;
mod gpu;
mod hopper;
mod kernel;
mod preflight;
mod replay;
mod stretch;
mod transfer;
mod update;

pub use bridge::drop_all;
pub(crate) use bridge::index_of;
pub use collective::{Nccl, NcclProgress, NcclTransfers};
pub(crate) use gpu::{memory, reset_memory_peak, wait};
pub(crate) use preflight::{count, describe, open};
pub(crate) use stretch::Stretch;
pub(crate) use transfer::{
    PendingCopy, PendingRead, PendingUpload, reserve_for_copy, start_copy, start_read, start_upload,
};
pub(crate) use update::{accumulate, adamw, split};
