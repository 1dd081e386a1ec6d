use nilas_core::Seed;

/// One epoch's order of samples, cut into numbered micro-batches.
///
/// Every sample is in exactly one, and nothing is padded. A rank takes the numbers of its
/// [`Share`](nilas_core::Share).
///
/// ```
/// use nilas_data::{Sampler, Seed};
///
/// let sampler = Sampler::sequential(5, 2);
/// assert_eq!((sampler.batch_count(), sampler.batch(2)), (3, vec![4]));
/// assert_eq!(Sampler::shuffled(5, 2, Seed(1)).batch(0), Sampler::shuffled(5, 2, Seed(1)).batch(0));
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    len: usize,
    batch_size: usize,
    order: Option<Vec<usize>>,
}

impl Sampler {
    /// The samples in the dataset's order. A `batch_size` of 0 counts as 1.
    pub fn sequential(len: usize, batch_size: usize) -> Self {
        Self { len, batch_size: batch_size.max(1), order: None }
    }

    /// The samples in an order that depends on `seed` alone.
    pub fn shuffled(len: usize, batch_size: usize, seed: Seed) -> Self {
        let mut order: Vec<_> = (0..len).collect();
        seed.derive("order", 0).rng().shuffle(&mut order);
        Self { order: Some(order), ..Self::sequential(len, batch_size) }
    }

    /// The number of micro-batches, of which the last may be short.
    pub fn batch_count(&self) -> usize {
        self.len.div_ceil(self.batch_size)
    }

    /// The indices of the samples in a micro-batch.
    pub fn batch(&self, number: usize) -> Vec<usize> {
        let start = number.saturating_mul(self.batch_size).min(self.len);
        let positions = start..start.saturating_add(self.batch_size).min(self.len);
        match &self.order {
            Some(order) => order[positions].to_vec(),
            None => positions.collect(),
        }
    }
}
