use std::fmt;
use std::sync::Arc;

use burn::tensor::Device;
use ndarray::Array1;
use nilas_core::internal::warn;
use nilas_core::{BatchSource, Batches, Result, Rng, Share, ensure};
use serde_json::{Value, json};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::feed::ShardFeed;
use super::format::Shards;
use super::part::{Part, Recipe, Sampling};
use super::windows::{Windows, spans};
use crate::ahead::{Ahead, Feed};
use crate::pool::Pool;
use crate::{Collate, HostBatch, Uploader};

/// The most parts, and the most workers.
const LIMIT: usize = 1024;
/// The records that are read at once when they aren't shuffled.
const PLAIN_WINDOW: usize = 64;

/// Batches from files that are too large to index: [`TextLines`](crate::TextLines), or the tars and
/// Parquet files of `nilas-datasets`.
///
/// Each epoch lays the shards end to end and cuts them into [`parts`](Self::parts), which give
/// batches in turn. A rank reads only its own parts, and its workers decode. The batches are the
/// same for any number of ranks and workers, and a resume seeks to its place.
///
/// ```no_run
/// use nilas_data::{ShardLoader, TextLines};
///
/// let lines = TextLines::open(["corpus"])?;
/// let tokenize = |line: String| Ok(line.bytes().map(u32::from).collect());
/// let loader = ShardLoader::packed(lines, 129, tokenize).batch_size(16).shuffle(10_000);
/// # Ok::<(), nilas_data::Error>(())
/// ```
pub struct ShardLoader<F: Shards, S> {
    shards: Arc<F>,
    sampling: Arc<Sampling<F::Record, S>>,
    batch_size: usize,
    shuffle: usize,
    parts: usize,
    drop_last: bool,
    num_workers: usize,
    pin_memory: bool,
    pool: Option<Arc<Pool>>,
    has_warned: bool,
}

impl<F: Shards> ShardLoader<F, Array1<i64>> {
    /// Joins the records' tokens end to end, and cuts them into samples of `length`. `tokenize`
    /// adds any separator. What is left at a part's end, less than one sample, isn't used.
    pub fn packed(
        shards: F,
        length: usize,
        tokenize: impl Fn(F::Record) -> Result<Vec<u32>> + Send + Sync + 'static,
    ) -> Self {
        let tokenize = Arc::new(move |record, _: &mut Rng| tokenize(record));
        let sample = |tokens: &[u32]| tokens.iter().copied().map(i64::from).collect();
        Self::with(shards, Sampling::Packed { tokenize, length, sample })
    }
}

impl<F: Shards, S: Collate> ShardLoader<F, S> {
    /// A sample for each record. Its random numbers depend on the seed, the epoch and the record.
    pub fn new(
        shards: F,
        decode: impl Fn(F::Record, &mut Rng) -> Result<S> + Send + Sync + 'static,
    ) -> Self {
        Self::with(shards, Sampling::OneEach(Arc::new(decode)))
    }

    fn with(shards: F, sampling: Sampling<F::Record, S>) -> Self {
        Self {
            shards: Arc::new(shards),
            sampling: Arc::new(sampling),
            batch_size: 1,
            shuffle: 0,
            parts: 8,
            drop_last: false,
            num_workers: 1,
            pin_memory: true,
            pool: None,
            has_warned: false,
        }
    }

    /// The samples in a micro-batch: 1 by default.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Shuffles the shards for each epoch, and the records within windows. The parts' windows hold
    /// this many `records` together. 0, the default, shuffles nothing.
    pub fn shuffle(self, records: usize) -> Self {
        Self { shuffle: records, ..self }
    }

    /// The parts that the data is cut into: 8 by default. Choose a multiple of each number of ranks
    /// that the run may have. With any other, ranks read some of the same parts, and say so.
    pub fn parts(self, parts: usize) -> Self {
        Self { parts, ..self }
    }

    /// Whether each part's last batch is left out if it is short.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// The threads that decode: 1 by default, and at least. Another one reads.
    pub fn num_workers(self, num_workers: usize) -> Self {
        Self { num_workers: num_workers.max(1), pool: None, ..self }
    }

    /// Whether batches go to a GPU through pinned memory, one ahead of the step, as by default.
    pub fn pin_memory(self, pin_memory: bool) -> Self {
        Self { pin_memory, ..self }
    }

    /// An epoch's batches, for a loop of your own.
    pub fn iter(
        &mut self,
        epoch: u64,
        device: &Device,
    ) -> Result<impl Iterator<Item = Result<<S::Host as HostBatch>::Batch>> + use<'_, F, S>> {
        crate::whole_epoch(self, epoch, device)
    }

    fn packed_length(&self) -> Option<usize> {
        match *self.sampling {
            Sampling::Packed { length, .. } => Some(length),
            Sampling::OneEach(_) => None,
        }
    }

    fn check(&self) -> Result<()> {
        let Self { parts, num_workers, .. } = *self;
        ensure!(self.batch_size > 0, "batch_size must be at least 1");
        ensure!(self.packed_length() != Some(0), "a packed sample's length must be at least 1");
        ensure!((1..=LIMIT).contains(&parts), "parts must be from 1 to {LIMIT}, not {parts}");
        ensure!(num_workers <= LIMIT, "num_workers may be {LIMIT} at most, not {num_workers}");
        Ok(())
    }

    fn feed(&mut self, share: &Share) -> Result<ShardFeed<S::Host>> {
        self.check()?;
        let pool = match self.pool.clone() {
            Some(pool) => pool,
            None => Arc::clone(self.pool.insert(Arc::new(Pool::new(self.num_workers)?))),
        };
        let parts = if share.in_order { 1 } else { self.parts };
        let seed = (self.shuffle > 0 && !share.in_order).then_some(share.seed);
        let window = if seed.is_some() { self.shuffle.div_ceil(parts) } else { PLAIN_WINDOW };
        let mut order: Vec<_> = (0..self.shards.files().0.len()).collect();
        if let Some(seed) = seed {
            seed.derive("shards", 0).rng().shuffle(&mut order);
        }
        let epoch = share.seed.rng().below(usize::MAX);
        let facts = json!([epoch, share.in_order, self.identity(), self.settings()]);
        let shards = Arc::clone(&self.shards);
        let open = move |index: usize| {
            let key = xxh3_64(format!("{index} of {facts}").as_bytes());
            let spans = spans(shards.files(), &order, index, parts);
            Part::new(key, Windows::new(Arc::clone(&shards), spans, window, seed))
        };
        let recipe = Recipe {
            shards: Arc::clone(&self.shards),
            sampling: Arc::clone(&self.sampling),
            batch_size: self.batch_size,
            drop_last: self.drop_last && !share.in_order,
            seed: share.seed,
            pool,
        };
        ShardFeed::start(recipe, share.clone(), (parts, open), 2 * self.num_workers)
    }
}

impl<F: Shards, S: Collate> BatchSource for ShardLoader<F, S> {
    type Batch = <S::Host as HostBatch>::Batch;

    fn batch_count(&self) -> Option<usize> {
        None
    }

    fn identity(&self) -> String {
        self.shards.files().identity()
    }

    fn settings(&self) -> Value {
        json!({
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "parts": self.parts,
            "drop_last": self.drop_last,
            "packed": self.packed_length(),
        })
    }

    fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>> {
        let mut first = share.clone();
        first.end = first.first.saturating_add(1);
        let batch = self.feed(&first)?.receive(true).transpose()?;
        Ok(batch.and_then(|batch| batch.data).map(|host| {
            let mut hash = Xxh3::new();
            host.hash_values(&mut hash);
            hash.digest()
        }))
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>> {
        let (parts, ranks) = (self.parts, share.stride.max(1));
        let is_first_rank = share.first.is_multiple_of(ranks);
        if !parts.is_multiple_of(ranks) && is_first_rank && !self.has_warned {
            self.has_warned = true;
            warn(format!(
                "{ranks} ranks can't divide a stream's {parts} parts, so each reads records that \
                 others use. The batches are right, but may come more slowly"
            ));
        }
        Ok(Box::new(Ahead::new(self.feed(share)?, Uploader::new(share, self.pin_memory))))
    }
}

impl<F: Shards, S> fmt::Debug for ShardLoader<F, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardLoader").field("files", self.shards.files()).finish_non_exhaustive()
    }
}
