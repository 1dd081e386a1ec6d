use nilas_core::{Error, Result, Rng};

use crate::Collate;

/// Samples by index, which all workers read at once.
pub trait Dataset: Send + Sync + 'static {
    /// Host data, such as an `ndarray` array or a tuple of them.
    type Sample: Collate;

    /// The number of samples.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// One sample. Draw augmentations from `rng`: it is new for each sample and epoch, and the same
    /// whichever worker or rank asks.
    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Sample>;
}

impl<S: Collate + Clone + Sync> Dataset for Vec<S> {
    type Sample = S;

    fn len(&self) -> usize {
        Vec::len(self)
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<S> {
        let sample = self.as_slice().get(index).cloned();
        sample.ok_or_else(|| Error::invalid(format!("there are only {} samples", Vec::len(self))))
    }
}
