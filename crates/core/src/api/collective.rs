//! The seam between the loops and whatever connects the ranks.

use burn::tensor::Tensor;

use crate::{Error, Result};

/// Carries data between the ranks of a job. [`Ranks`](crate::Ranks) is the way to use one.
///
/// All ranks start the same exchanges and transfers in the same order. `purpose` names them in errors.
pub trait Collective: Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// This process's number among those on its machine.
    fn local_rank(&self) -> usize {
        self.rank()
    }

    /// Every rank's message, in the order of the ranks.
    fn exchange(&self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Starts transfers, which may run while the caller goes on. Ranks needn't group them alike.
    fn start(&self, purpose: &str, transfers: Vec<Transfer>) -> Result<Pending>;

    /// Starts transfers of shards. All ranks must pass the same list. Each `group` consecutive ranks
    /// hold one copy of a tensor between them.
    #[doc(hidden)]
    fn start_sharded(
        &self,
        purpose: &str,
        group: usize,
        transfers: Vec<ShardTransfer>,
    ) -> Result<PendingShards> {
        let _ = (purpose, group, transfers);
        Err(Error::invalid("shard_parameters needs one of Nilas's own engines"))
    }

    /// Hears what this rank does next, so that a stall can be seen and named. `None` ends the watch.
    fn note(&self, activity: Option<Activity>) {
        let _ = activity;
    }

    /// Ends the job because of `error`, and returns the error to report. If another rank is to
    /// report, this process is ended instead, so that the job has one error.
    fn abort(&self, error: Error) -> Error {
        error
    }
}

/// A tensor of `f32`, `f64` or `bf16`, of the same length on each rank, and what becomes of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// This rank's values.
    pub values: Tensor<1>,
    /// The rank whose values all get. With none, all get the sum, the same to the bit.
    pub root: Option<usize>,
}

impl Transfer {
    pub(crate) fn sum(values: Tensor<1>) -> Self {
        Self { values, root: None }
    }

    pub(crate) fn broadcast(values: Tensor<1>, root: usize) -> Self {
        Self { values, root: Some(root) }
    }
}

/// Gives the results of some transfers, in their order.
pub type Pending = Box<dyn FnOnce() -> Result<Vec<Tensor<1>>>>;

/// A collective operation on a tensor that has the same length on each rank.
pub enum ShardTransfer {
    /// Gives the group's shards, one after another.
    AllGather(Tensor<1>),
    /// Sums whole tensors over all ranks, and gives this rank's shard. Ranks in different groups that
    /// hold the same shard get the same bits.
    ReduceScatter(Tensor<1>),
}

/// Gives the results of some such transfers, in their order. It must be called.
pub type PendingShards = Box<dyn FnOnce() -> Result<Vec<Tensor<1>>> + Send>;

/// Where a rank is in a run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Activity {
    /// The number of the step.
    pub step: u64,
    /// Such as `training_step`.
    pub operation: &'static str,
}

/// A job of one process.
pub(crate) struct SingleRank;

impl Collective for SingleRank {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn exchange(&self, _: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message.to_vec()])
    }

    fn start(&self, _: &str, transfers: Vec<Transfer>) -> Result<Pending> {
        Ok(Box::new(|| Ok(transfers.into_iter().map(|transfer| transfer.values).collect())))
    }
}
