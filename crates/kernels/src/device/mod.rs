//! Work on a device outside a step, for the other Nilas crates: flat tensors and their update,
//! copies to and from the host, and NCCL. It is no part of the API, and may change in any release.

mod flat;
mod host_copy;
mod transfer;
mod update;

pub use host_copy::HostCopy;
pub use transfer::{Readback, Upload};
pub use update::{FlatOptimizer, Updated, squared_norms};

pub use crate::base::installation;
pub use crate::base::layout::Layout;
pub use crate::base::update::{
    Gradient, Group, StepValues, UpdateArgs, UpdateContext, UpdateFunction, stack_dims,
};
pub use crate::cuda::{Nccl, NcclProgress, NcclTransfers, drop_all};
pub use crate::route::runs_ahead;
