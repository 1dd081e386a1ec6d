//! The CUDA engine.
//!
//! Our kernels, cuDNN, cuBLASLt and NCCL run on a stream of our own, in memory of our own. A
//! [`StreamScope`](scope::StreamScope) borrows Burn's tensors at its start, gives new ones at its end, and orders the two
//! streams at those points without blocking the host.

mod arena;
mod autotuner;
mod bridge;
mod buffer;
mod cache;
mod collective;
mod compiled;
mod conv;
mod conv_pieces;
mod conv_problem;
mod copies;
mod cudnn_plans;
#[allow(unsafe_code)]
mod ffi;
mod gpu;
mod hopper;
mod imitation;
mod kernel;
mod known;
mod locks;
mod multi_tensor;
mod padding;
mod preflight;
mod scope;
mod staging;
mod toolkit;
mod transfer;
mod upload_job;

pub use bridge::drop_all;
pub(crate) use bridge::index_of;
pub use collective::{Nccl, NcclProgress, NcclTransfers};
pub use compiled::Recomputation;
pub(crate) use compiled::{CompiledUpdate, Handle, Recording, Session, Unfinished};
pub(crate) use compiled::{queue_recurrence, report, start_report, update};
pub(crate) use gpu::{memory, open, reset_memory_peak, wait};
pub(crate) use multi_tensor::{accumulate, split, squared_norms};
pub use nilas_compile::Cell;
pub(crate) use preflight::{count, describe, installed};
pub(crate) use transfer::{PendingCopy, PendingUpload, reserve_for_copy, start_copy, start_upload};
