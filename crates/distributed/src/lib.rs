//! Data-parallel ranks for Burn: launch, supervision and collectives, on one machine or many.
//!
//! [`Job::launch`] executes the program afresh for each rank, with the same arguments. Nothing is
//! forked, so no rank inherits another process's GPU state. The first process stays behind to
//! supervise, and exits with the job. Under `torchrun`, `srun` or `mpiexec`, the ranks are the
//! processes that they started.
//!
//! ```standalone_crate
//! use burn::tensor::Tensor;
//! use nilas_distributed::Job;
//!
//! let group = Job::cpu(3).launch()?;
//! // From here on, three processes run.
//! let own = Tensor::<1>::full([4], group.rank() as f32, group.device());
//! let sum = group.all_reduce(own)?;
//! assert_eq!(sum.mean().into_scalar::<f32>(), 3.0);
//! # Ok::<(), nilas_distributed::Error>(())
//! ```

mod engine;
#[allow(unsafe_code)]
mod exit;
mod group;
mod job;
mod join;
mod launcher;
mod links;
mod rendezvous;
mod supervisor;
mod watch;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use group::Group;
pub use job::{Engine, Job};
#[doc(hidden)]
pub use launcher::is_rank_of_srun;
pub use nilas_core::{Error, Ranks, Result};

/// Locks data that a panic can't leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    Ok(std::thread::Builder::new().name(format!("nilas-{name}")).spawn(work).map(drop)?)
}

/// "rank 1", or "ranks 1, 2, 5".
fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;
    let list: Vec<_> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", list[0]),
        ..=SHOWN => format!("ranks {}", list.join(", ")),
        count => format!("ranks {} and {} more", list.join(", "), count - SHOWN),
    }
}
