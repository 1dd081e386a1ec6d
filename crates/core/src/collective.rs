use burn::tensor::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Communication between the ranks of a job. All ranks make the same calls in the same order.
pub trait Collective {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// This process's number among those on its machine.
    fn local_rank(&self) -> usize {
        self.rank()
    }

    /// Every rank's message, in the order of the ranks. It involves no device. `purpose` names the
    /// exchange in errors.
    fn all_gather(&mut self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// The sum of an `f32` or `f64` tensor over the ranks, the same to the bit on each.
    fn all_reduce(&mut self, values: Tensor<1>) -> Result<Tensor<1>>;

    /// The `root` rank's `f32` or `f64` tensor.
    fn broadcast(&mut self, values: Tensor<1>, root: usize) -> Result<Tensor<1>>;

    /// Hears which step is under way, for errors that the job reports by itself.
    fn note_step(&mut self, step: u64) {
        let _ = step;
    }

    /// Ends the job because of `error`, and returns the error to report. If another rank failed
    /// first, this process is ended instead, so that the job has one error.
    fn abort(&mut self, error: Error) -> Error {
        error
    }
}

/// A job of one process.
#[derive(Clone, Copy, Debug, Default)]
pub struct SingleRank;

impl Collective for SingleRank {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn all_gather(&mut self, _: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message.to_vec()])
    }

    fn all_reduce(&mut self, values: Tensor<1>) -> Result<Tensor<1>> {
        Ok(values)
    }

    fn broadcast(&mut self, values: Tensor<1>, _: usize) -> Result<Tensor<1>> {
        Ok(values)
    }
}

/// Every rank's `value`, in the order of the ranks.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    collective: &mut dyn Collective,
    purpose: &str,
    value: T,
) -> Result<Vec<T>> {
    if collective.world_size() == 1 {
        return Ok(vec![value]);
    }
    let message = rmp_serde::to_vec_named(&value).map_err(Error::failed)?;
    let messages = collective.all_gather(purpose, &message)?;
    messages.iter().map(|message| rmp_serde::from_slice(message).map_err(Error::failed)).collect()
}
