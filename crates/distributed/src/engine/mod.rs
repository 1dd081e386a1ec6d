//! What carries messages and tensors.

pub(crate) mod comm_thread;
mod frame;
pub(crate) mod local;
pub(crate) mod mesh;
pub(crate) mod mpi;
pub(crate) mod nccl;

use burn::tensor::DType;
use nilas_core::Result;

/// Collectives on host memory.
pub(crate) trait HostEngine {
    /// Every rank's message, in the order of the ranks.
    fn exchange(&mut self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Sums values of `f32`, `f64` or `bf16` in place.
    fn sum(&mut self, purpose: &str, values: &mut [u8], dtype: DType) -> Result<()>;

    fn broadcast(&mut self, purpose: &str, values: &mut [u8], root: usize) -> Result<()>;

    /// Fills `whole` with the shards of this rank's run of `group` ranks.
    fn gather(&mut self, purpose: &str, group: usize, shard: &[u8], whole: &mut [u8])
    -> Result<()>;

    /// Fills `shard` with this rank's part of the sum of all ranks' `whole`.
    fn scatter(
        &mut self,
        purpose: &str,
        group: usize,
        whole: (&[u8], DType),
        shard: &mut [u8],
    ) -> Result<()>;

    /// Whether the last failure was a peer's going away.
    fn lost_a_peer(&self) -> bool {
        false
    }

    /// The last call in a job that ends in good order.
    fn close(&mut self) {}
}
