use std::fmt;
use std::sync::Arc;

use burn::tensor::{Device, FloatDType};
use serde_json::{Value, json};

use super::batch_hash::hash_batch;
use super::bookmark::Bookmark;
use crate::{Result, Seed};

/// An epoch as a numbered sequence of micro-batches.
///
/// What a micro-batch holds may depend on [`Share::seed`] and its number, and on nothing else.
/// Then the number of ranks changes only who computes it.
pub trait BatchSource {
    /// What a step receives.
    type Batch;

    /// The micro-batches in an epoch, over all ranks. `None` if only reading them tells.
    fn batch_count(&self) -> Option<usize>;

    /// What tells this data from other data, so that a run isn't resumed on the wrong one. It may
    /// depend on neither ranks nor workers.
    fn identity(&self) -> String {
        self.batch_count().map_or("a stream".to_owned(), |count| format!("{count} batches"))
    }

    /// Its settings that choose or order samples, as a JSON object. Like [`identity`](Self::identity),
    /// they tell one run from another.
    fn settings(&self) -> Value {
        Value::Null
    }

    /// A hash of the data itself, which stays the same when its files are copied or moved. A run
    /// isn't resumed on data for which it differs. `None` if the source can't tell.
    fn contents(&mut self) -> Result<Option<u64>>
    where
        Self::Batch: 'static,
    {
        Ok(None)
    }

    /// A hash of the first micro-batch of `share`, which tells data apart that has the same size
    /// and settings. It must take nothing away from a later call of [`batches`](Self::batches).
    fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>>
    where
        Self::Batch: 'static,
    {
        let _ = share;
        Ok(None)
    }

    /// The micro-batches of a [`Share`] that is `in_order`.
    fn batch_count_in_order(&self) -> Option<usize> {
        self.batch_count()
    }

    /// The micro-batches of the whole epoch that `share` is a part of. The loops ask this, so that a
    /// source which must read its files to know can report its progress, and fail.
    #[doc(hidden)]
    fn count_batches(&self, share: &Share) -> Result<Option<usize>> {
        Ok(if share.in_order { self.batch_count_in_order() } else { self.batch_count() })
    }

    /// The micro-batches whose numbers are in `share`, in order.
    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>>;

    /// Hears that a training epoch starts, and tells whether its data has been replaced. Validation
    /// sources hear it only when the training source's has.
    fn renew(&mut self, epoch: u64) -> Result<bool> {
        let _ = epoch;
        Ok(false)
    }
}

macro_rules! forward_source {
    ($($pointer:ty),*) => {$(
        impl<S: BatchSource + ?Sized> BatchSource for $pointer {
            type Batch = S::Batch;

            fn batch_count(&self) -> Option<usize> {
                S::batch_count(self)
            }

            fn identity(&self) -> String {
                S::identity(self)
            }

            fn settings(&self) -> Value {
                S::settings(self)
            }

            fn contents(&mut self) -> Result<Option<u64>>
            where
                S::Batch: 'static,
            {
                S::contents(self)
            }

            fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>>
            where
                S::Batch: 'static,
            {
                S::first_batch_hash(self, share)
            }

            fn batch_count_in_order(&self) -> Option<usize> {
                S::batch_count_in_order(self)
            }

            fn count_batches(&self, share: &Share) -> Result<Option<usize>> {
                S::count_batches(self, share)
            }

            fn batches(&mut self, share: &Share) -> Result<Batches<'_, S::Batch>> {
                S::batches(self, share)
            }

            fn renew(&mut self, epoch: u64) -> Result<bool> {
                S::renew(self, epoch)
            }
        }
    )*};
}
forward_source!(&mut S, Box<S>);

/// Any number of sources to evaluate on: `()`, `&mut source`, an `Option`, an array or a `Vec`.
///
/// With several, the names of the steps' metrics get `/dataloader_idx_N`.
pub trait Sources<B> {
    /// Each of them.
    fn list(&mut self) -> Vec<&mut dyn BatchSource<Batch = B>>;
}

impl<B> Sources<B> for () {
    fn list(&mut self) -> Vec<&mut dyn BatchSource<Batch = B>> {
        Vec::new()
    }
}

impl<S: BatchSource + ?Sized> Sources<S::Batch> for &mut S {
    fn list(&mut self) -> Vec<&mut dyn BatchSource<Batch = S::Batch>> {
        vec![self]
    }
}

macro_rules! several_sources {
    ($(($($constant:tt)*) $container:ty),*) => {$(
        impl<S: BatchSource, $($constant)*> Sources<S::Batch> for $container {
            fn list(&mut self) -> Vec<&mut dyn BatchSource<Batch = S::Batch>> {
                self.iter_mut().map(|source| source as _).collect()
            }
        }
    )*};
}
several_sources!(() Option<S>, () Vec<S>, (const N: usize) [S; N]);

/// One rank's micro-batches for one epoch.
pub type Batches<'a, B> = Box<dyn Iterator<Item = Result<Batch<B>>> + 'a>;

/// A micro-batch, with what the loop must know to weigh it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch<B> {
    /// `None` when no sample is left. The number is still spent.
    pub data: Option<B>,
    /// How many samples `data` holds.
    pub samples: usize,
    /// How many samples failed and were left out.
    pub skipped: usize,
    /// What it counts for in an evaluation's means, if its samples differ in length.
    #[doc(hidden)]
    pub evaluation_weight: Option<usize>,
    #[doc(hidden)]
    pub bookmark: Option<Bookmark>,
}

impl<B> Batch<B> {
    /// A micro-batch of `samples` samples.
    pub fn new(data: B, samples: usize) -> Self {
        Self { data: Some(data), samples, ..Self::empty() }
    }

    /// A micro-batch with nothing in it.
    pub fn empty() -> Self {
        Self { data: None, samples: 0, skipped: 0, evaluation_weight: None, bookmark: None }
    }
}

/// The part of an epoch that falls to one rank: every `stride`-th number from `first`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Share {
    /// Differs for each epoch, and is the same on every rank.
    pub seed: Seed,
    /// The first micro-batch's number.
    pub first: usize,
    /// The number of ranks.
    pub stride: usize,
    /// Numbers from this one on aren't wanted.
    pub end: usize,
    /// Where the batches go.
    pub device: Device,
    /// The type that their floats should have there.
    pub float_dtype: FloatDType,
    /// Whether every sample is wanted, in the dataset's own order.
    pub in_order: bool,
    /// Whether the batches are for validation, a test or prediction.
    #[doc(hidden)]
    pub is_evaluation: bool,
    /// The micro-batches of the epoch, over all ranks, that were done before the run resumed.
    #[doc(hidden)]
    pub resumed_at: usize,
    #[doc(hidden)]
    pub bookmarks: Vec<Bookmark>,
    pub(crate) heartbeat: Heartbeat,
    pub(crate) began_in_format_1: bool,
}

/// Whether `share` is of a run that was stored in format 1, when every shuffle used a table.
pub fn needs_format_1_order(share: &Share) -> bool {
    share.began_in_format_1
}

/// Tells the watchdog that a rank is getting on.
#[derive(Clone, Default)]
pub(crate) struct Heartbeat(pub Option<Arc<dyn Fn() + Send + Sync>>);

impl fmt::Debug for Heartbeat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Heartbeat")
    }
}

// A heartbeat only counts, so a panic can't leave it half changed.
impl std::panic::UnwindSafe for Heartbeat {}
impl std::panic::RefUnwindSafe for Heartbeat {}

impl Share {
    /// All of an epoch.
    pub fn new(seed: Seed, epoch: u64, device: &Device) -> Self {
        Self {
            seed: seed.derive("epoch", epoch),
            first: 0,
            stride: 1,
            end: usize::MAX,
            device: device.clone(),
            float_dtype: FloatDType::F32,
            in_order: false,
            is_evaluation: false,
            resumed_at: 0,
            bookmarks: Vec::new(),
            heartbeat: Heartbeat::default(),
            began_in_format_1: false,
        }
    }

    /// The part that falls to `rank` of `ranks`.
    pub fn of_rank(self, rank: usize, ranks: usize) -> Self {
        Self { first: rank, stride: ranks, ..self }
    }

    /// For a source that reads a long way to its next batch, as a stream does after a resume: tells
    /// the watchdog that it is getting on.
    pub fn report_progress(&self) {
        if let Some(beat) = &self.heartbeat.0 {
            beat();
        }
    }

    /// This share's numbers in an epoch of `count` micro-batches.
    pub fn numbers(&self, count: usize) -> impl ExactSizeIterator<Item = usize> + Send + use<> {
        (self.first..self.end.min(count)).step_by(self.stride.max(1))
    }
}

/// Data of which each rank has its own part, which it reads whole: Lightning's
/// `use_distributed_sampler=False`. The parts needn't be equally long.
///
/// Such a run depends on the number of ranks, and its length isn't known beforehand.
#[derive(Clone, Debug)]
pub struct PerRank<S>(pub S);

/// A rank's `share` of the whole, as a share of its own data.
fn of_own_data(share: &Share) -> Share {
    let ranks = share.stride.max(1);
    Share {
        seed: share.seed.derive("rank", (share.first % ranks) as u64),
        first: share.first / ranks,
        stride: 1,
        end: share.end.div_ceil(ranks),
        resumed_at: share.first / ranks,
        ..share.clone()
    }
}

impl<S: BatchSource> BatchSource for PerRank<S> {
    type Batch = S::Batch;

    fn batch_count(&self) -> Option<usize> {
        None
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, S::Batch>> {
        self.0.batches(&of_own_data(share))
    }

    fn count_batches(&self, share: &Share) -> Result<Option<usize>> {
        self.0.count_batches(&of_own_data(share)).map(|_| None)
    }

    /// These are the contents of this rank's part.
    fn contents(&mut self) -> Result<Option<u64>>
    where
        S::Batch: 'static,
    {
        self.0.contents()
    }

    /// Only the hash is compared, since the ranks' parts may differ in all else.
    fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>>
    where
        S::Batch: 'static,
    {
        let own = self.0.first_batch_hash(&of_own_data(share))?;
        let mut facts = json!([own, share.stride, self.0.identity(), self.0.settings()]);
        // The hash mustn't depend on whether some crate has turned on `preserve_order`.
        facts.sort_all_objects();
        Ok(Some(xxhash_rust::xxh3::xxh3_64(facts.to_string().as_bytes())))
    }

    fn renew(&mut self, epoch: u64) -> Result<bool> {
        self.0.renew(epoch)
    }
}

/// The same micro-batches in the same order every epoch, as they were given.
#[derive(Clone, Debug)]
pub struct FixedBatches<B>(Vec<Batch<B>>);

impl<B> FixedBatches<B> {
    /// Each micro-batch comes with its number of samples.
    pub fn new(batches: impl IntoIterator<Item = (B, usize)>) -> Self {
        Self(batches.into_iter().map(|(data, samples)| Batch::new(data, samples)).collect())
    }
}

impl<B: Clone> BatchSource for FixedBatches<B> {
    type Batch = B;

    fn batch_count(&self) -> Option<usize> {
        Some(self.0.len())
    }

    fn settings(&self) -> Value {
        json!({ "samples": self.0.iter().map(|batch| batch.samples).fold(0, usize::saturating_add) })
    }

    fn contents(&mut self) -> Result<Option<u64>>
    where
        B: 'static,
    {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for data in self.0.iter().filter_map(|batch| batch.data.as_ref()) {
            let Some(of_batch) = hash_batch(data) else { return Ok(None) };
            hash.update(&of_batch.to_le_bytes());
        }
        Ok(Some(hash.digest()))
    }

    fn first_batch_hash(&mut self, _: &Share) -> Result<Option<u64>>
    where
        B: 'static,
    {
        Ok(self.0.first().and_then(|batch| hash_batch(batch.data.as_ref()?)))
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, B>> {
        Ok(Box::new(share.numbers(self.0.len()).map(|number| Ok(self.0[number].clone()))))
    }
}
