//! The order of an epoch's samples.

use nilas_core::internal::check_memory;
use nilas_core::{Result, Seed, ensure};

/// Chooses and orders an epoch's samples. Each run of `batch_size` of them is a micro-batch, and
/// each rank takes the micro-batches of its [`Share`](nilas_core::Share). Nothing is padded.
///
/// ```
/// use nilas_data::{Sampler, Seed, Shuffle};
///
/// let mut order = Shuffle.order(5, 2, Seed(1))?;
/// assert_eq!(order, Shuffle.order(5, 2, Seed(1))?);
/// order.sort();
/// assert_eq!(order, [0, 1, 2, 3, 4]);
/// # Ok::<(), nilas_data::Error>(())
/// ```
pub trait Sampler: Send + 'static {
    /// How many samples an epoch has.
    fn epoch_len(&self, dataset_len: usize) -> usize {
        dataset_len
    }

    /// That many indices, which may depend on nothing but the arguments.
    fn order(&self, dataset_len: usize, batch_size: usize, seed: Seed) -> Result<Vec<usize>>;
}

fn check_table(len: usize, what: impl FnOnce() -> String) -> Result<()> {
    check_memory((len as u64).saturating_mul(size_of::<usize>() as u64), what)
}

/// Every sample once, in a new order each epoch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shuffle;

impl Sampler for Shuffle {
    fn order(&self, dataset_len: usize, _: usize, seed: Seed) -> Result<Vec<usize>> {
        check_table(dataset_len, || format!("a table to shuffle {dataset_len} samples"))?;
        let mut order: Vec<_> = (0..dataset_len).collect();
        seed.derive("order", 0).rng().shuffle(&mut order);
        Ok(order)
    }
}

/// PyTorch's `WeightedRandomSampler`: draws each sample in proportion to its weight.
#[derive(Clone, Debug)]
pub struct WeightedSampler {
    weights: Vec<f64>,
    num_samples: usize,
    replacement: bool,
}

impl WeightedSampler {
    /// One weight for each sample, and the draws in an epoch.
    pub fn new(weights: impl IntoIterator<Item = f64>, num_samples: usize) -> Self {
        Self { weights: weights.into_iter().collect(), num_samples, replacement: true }
    }

    /// Whether an epoch may draw a sample again, as it may by default.
    pub fn replacement(self, replacement: bool) -> Self {
        Self { replacement, ..self }
    }
}

impl Sampler for WeightedSampler {
    fn epoch_len(&self, _: usize) -> usize {
        self.num_samples
    }

    fn order(&self, dataset_len: usize, _: usize, seed: Seed) -> Result<Vec<usize>> {
        let weights = &self.weights;
        let draws = self.num_samples;
        check_table(draws, || format!("WeightedSampler's num_samples of {draws}"))?;
        ensure!(
            weights.len() == dataset_len,
            "there are {} weights for {dataset_len} samples",
            weights.len()
        );
        if let Some(index) =
            weights.iter().position(|weight| !(0.0..f64::INFINITY).contains(weight))
        {
            ensure!(
                false,
                "the weight of sample {index} is {}; it must be 0 or more",
                weights[index]
            );
        }
        let candidates: Vec<_> = (0..dataset_len).filter(|&index| weights[index] > 0.0).collect();
        let needed = if self.replacement { draws.min(1) } else { draws };
        ensure!(
            candidates.len() >= needed,
            "{draws} draws need {needed} samples with a weight above 0, and there are {}",
            candidates.len()
        );
        let mut rng = seed.derive("order", 0).rng();
        let largest = weights.iter().copied().fold(0.0, f64::max);
        let mut uniform = || rng.below(1 << 53) as f64 / (1u64 << 53) as f64;
        if !self.replacement {
            // The first arrivals of exponential clocks that run at the weights' rates.
            let arrival =
                |&index: &usize| (-(1.0 - uniform()).ln() * (largest / weights[index]), index);
            let mut arrivals: Vec<_> = candidates.iter().map(arrival).collect();
            arrivals.sort_by(|a, b| a.0.total_cmp(&b.0));
            return Ok(arrivals[..draws].iter().map(|arrival| arrival.1).collect());
        }
        let mut total = 0.0;
        let add = |&index: &usize| {
            total += weights[index] / largest;
            total
        };
        let ends: Vec<_> = candidates.iter().map(add).collect();
        let mut draw = || {
            let point = uniform() * total;
            candidates[ends.partition_point(|&end| end <= point).min(ends.len() - 1)]
        };
        Ok((0..draws).map(|_| draw()).collect())
    }
}

/// Every sample once, batched with others of about its length, so that padding wastes little.
///
/// Each epoch shuffles the samples, sorts them within pools of a number of batches, and shuffles
/// the batches.
#[derive(Clone, Debug)]
pub struct LengthBuckets {
    lengths: Vec<usize>,
    pool_batches: usize,
}

impl LengthBuckets {
    /// One length for each sample.
    pub fn new(lengths: impl IntoIterator<Item = usize>) -> Self {
        Self { lengths: lengths.into_iter().collect(), pool_batches: 50 }
    }

    /// The batches in a pool; 50 by default. More give less padding, and less variety.
    pub fn pool_batches(self, pool_batches: usize) -> Self {
        Self { pool_batches, ..self }
    }
}

impl Sampler for LengthBuckets {
    fn order(&self, dataset_len: usize, batch_size: usize, seed: Seed) -> Result<Vec<usize>> {
        let lengths = &self.lengths;
        ensure!(
            lengths.len() == dataset_len,
            "there are {} lengths for {dataset_len} samples",
            lengths.len()
        );
        ensure!(
            self.pool_batches > 0 && batch_size > 0,
            "pool_batches and batch_size must be at least 1"
        );
        let mut order = Shuffle.order(dataset_len, batch_size, seed)?;
        // The short batch stays last, and is taken before sorting so that it isn't of the longest.
        let (whole, short) = order.split_at_mut(dataset_len - dataset_len % batch_size);
        for pool in whole.chunks_mut(self.pool_batches.saturating_mul(batch_size)) {
            pool.sort_by_cached_key(|&index| lengths[index]);
        }
        let mut batches: Vec<_> = whole.chunks(batch_size).collect();
        seed.derive("batches", 0).rng().shuffle(&mut batches);
        batches.push(short);
        Ok(batches.concat())
    }
}
