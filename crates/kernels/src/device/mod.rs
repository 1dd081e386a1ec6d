//! Work on a device outside a pass, for the other Nilas crates: flat tensors and their update,
//! copies to and from the host, and NCCL. It is no part of the API, and may change in any release.

mod adamw;
mod flat;
mod host_copy;
mod transfer;

pub use adamw::{AdamWUpdate, adamw, squared_norms};
pub use host_copy::HostCopy;
pub use transfer::{Readback, Upload};

pub use crate::base::adamw::{AdamWRates, AdamWStep, Gradient, Moments};
pub use crate::base::installation;
pub use crate::base::layout::Layout;
pub use crate::cuda::{Nccl, NcclProgress, NcclTransfers, drop_all};
pub use crate::route::runs_ahead;
