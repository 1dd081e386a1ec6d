//! Data-parallel ranks for Burn on one machine: launch, supervision and collectives.
//!
//! [`Job::launch`] executes the program afresh for each rank, with the same arguments. Nothing is
//! forked, so no rank inherits another process's GPU state. The first process stays behind to
//! supervise, and exits with the job.
//!
//! ```standalone_crate
//! use burn::tensor::Tensor;
//! use nilas_distributed::{Collective, Job};
//!
//! let mut group = Job::cpu(3).launch()?;
//! // From here on, three processes run.
//! let own = Tensor::<1>::full([4], group.rank() as f32, group.device());
//! let sum = group.all_reduce(own)?;
//! assert_eq!(sum.mean().into_scalar::<f32>(), 3.0);
//! # Ok::<(), nilas_distributed::Error>(())
//! ```

mod group;
mod job;
mod lifeline;
mod local;
mod mesh;
mod protocol;
mod supervisor;

pub use group::Group;
pub use job::{Engine, Job};
pub use nilas_core::{Collective, Error, Result};
