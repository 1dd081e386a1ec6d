use std::sync::Arc;

use nilas_core::{Error, Result, Rng, Seed};
use xxhash_rust::xxh3::Xxh3;

use crate::{Collate, HostBatch};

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

    /// What tells it from another dataset of its length, such as a version or a hash. A run isn't
    /// resumed on data for which this differs.
    fn identity(&self) -> String {
        String::new()
    }

    /// A hash of all its values, if that can be had. Rank 0 asks once as a fit starts, and the run
    /// isn't resumed on data for which it differs. Without it, only the first batch is compared.
    fn checksum(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// For a built-in dataset that is too large for a checksum: a hash of a part of it, which takes
    /// the checksum's place in telling runs apart.
    #[doc(hidden)]
    fn fingerprint(&self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// One sample. Draw augmentations from `rng`: it is new for each sample and epoch, and the same
    /// whichever worker or rank asks.
    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Sample>;
}

/// What a [`DataLoader`](crate::DataLoader) can load: any [`Dataset`], or a `Vec` of samples, which
/// may be in an `Arc`. There is no need to implement it.
///
/// A `Vec` isn't a `Dataset` itself, because that trait's `get` would hide the slice's.
pub trait AsDataset: Send + Sync + 'static {
    /// The type of its samples.
    type Sample: Collate;
    /// The type that gives them.
    type Dataset: Dataset<Sample = Self::Sample> + ?Sized;

    /// Its samples.
    fn as_dataset(&self) -> &Self::Dataset;
}

impl<D: Dataset> AsDataset for D {
    type Sample = D::Sample;
    type Dataset = D;

    fn as_dataset(&self) -> &D {
        self
    }
}

impl<S: Collate + Clone + Sync> AsDataset for Vec<S> {
    type Sample = S;
    type Dataset = [S];

    fn as_dataset(&self) -> &[S] {
        self
    }
}

impl<S: Collate + Clone + Sync> AsDataset for Arc<Vec<S>> {
    type Sample = S;
    type Dataset = [S];

    fn as_dataset(&self) -> &[S] {
        self
    }
}

impl<S: Collate + Clone + Sync> Dataset for [S] {
    type Sample = S;

    fn len(&self) -> usize {
        <[S]>::len(self)
    }

    fn checksum(&self) -> Result<Option<u64>> {
        let mut hash = Xxh3::new();
        for sample in self {
            S::collate(vec![sample.clone()])?.hash_values(&mut hash);
        }
        Ok(Some(hash.digest()))
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<S> {
        let sample = <[S]>::get(self, index).cloned();
        sample.ok_or_else(|| Error::invalid(format!("there are only {} samples", self.len())))
    }
}

/// A dataset made of a function from an index to a sample.
///
/// ```
/// use nilas_data::{Dataset, from_fn};
///
/// assert_eq!(from_fn(10, |index, rng| Ok((index as i64, rng.normal()))).len(), 10);
/// ```
pub fn from_fn<S: Collate>(
    len: usize,
    get: impl Fn(usize, &mut Rng) -> Result<S> + Send + Sync + 'static,
) -> impl Dataset<Sample = S> {
    FromFn(len, get)
}

struct FromFn<F>(usize, F);

impl<S: Collate, F: Fn(usize, &mut Rng) -> Result<S> + Send + Sync + 'static> Dataset
    for FromFn<F>
{
    type Sample = S;

    fn len(&self) -> usize {
        self.0
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<S> {
        self.1(index, rng)
    }
}

/// One of Burn's datasets, with a function from its items to samples.
///
/// ```
/// use burn_dataset::InMemDataset;
/// use nilas_data::{DataLoader, from_burn};
///
/// let words = InMemDataset::new(vec!["sea", "ice"]);
/// let loader = DataLoader::new(from_burn(words, |word: &str, _| Ok(word.len() as i64)));
/// ```
pub fn from_burn<I, E: std::error::Error + Send + Sync + 'static, S: Collate>(
    dataset: impl burn_dataset::Dataset<I, E> + 'static,
    convert: impl Fn(I, &mut Rng) -> Result<S> + Send + Sync + 'static,
) -> impl Dataset<Sample = S> {
    Stored(from_fn(dataset.len(), move |index, rng| {
        convert(dataset.get(index).map_err(Error::failed)?, rng)
    }))
}

/// A dataset whose samples come from stored items, so that reading a few more does no harm.
struct Stored<D>(D);

impl<D: Dataset> Dataset for Stored<D> {
    type Sample = D::Sample;

    fn len(&self) -> usize {
        self.0.len()
    }

    /// A hash of evenly spaced samples, unless they draw random numbers from elsewhere than `rng`.
    fn fingerprint(&self) -> Result<Option<u64>> {
        const SAMPLES: usize = 256;
        let hash_samples = || {
            let mut hash = Xxh3::new();
            for index in (0..self.len()).step_by(self.len().div_ceil(SAMPLES).max(1)) {
                let sample = self.get(index, &mut Seed(0).rng())?;
                D::Sample::collate(vec![sample])?.hash_values(&mut hash);
            }
            Result::Ok(hash.digest())
        };
        let hash = hash_samples()?;
        Ok(if hash == hash_samples()? { Some(hash) } else { None })
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<D::Sample> {
        self.0.get(index, rng)
    }
}

/// Loaders can share a dataset.
impl<D: Dataset> Dataset for Arc<D> {
    type Sample = D::Sample;

    fn len(&self) -> usize {
        D::len(self)
    }

    fn identity(&self) -> String {
        D::identity(self)
    }

    fn checksum(&self) -> Result<Option<u64>> {
        D::checksum(self)
    }

    fn fingerprint(&self) -> Result<Option<u64>> {
        D::fingerprint(self)
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<D::Sample> {
        D::get(self, index, rng)
    }
}
