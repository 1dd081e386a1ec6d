use std::fmt;
use std::sync::{Arc, OnceLock};

use burn::tensor::Device;
use ndarray::Array1;
use nilas_core::internal::warn;
use nilas_core::{BatchSource, Batches, Error, Result, Rng, Share, ensure};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::count::Counter;
use super::feed::ShardFeed;
use super::format::Shards;
use super::index::Index;
use super::migration::Remainder;
use super::order::{Order, Shuffling};
use super::part::{Epoch, Sampling};
use super::plan::{Batching, Plan};
use crate::ahead::{Ahead, Feed};
use crate::fetch::Skipped;
use crate::pool::Pool;
use crate::{Collate, HostBatch, Uploader};

/// The most parts, and the most workers.
const LIMIT: usize = 1024;

/// Batches from files that are too large to hold in memory: [`TextLines`](crate::TextLines), or the
/// tars and Parquet files of `nilas-datasets`.
///
/// The files are counted once, and the counts are cached. So an epoch's length is known, a rank reads
/// only the records of its own batches, and a resume seeks to its place. The batches are the same
/// for any number of ranks and workers.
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
    skipped: Skipped,
    index: OnceLock<Arc<Index>>,
    pool: Option<Arc<Pool>>,
    has_warned: bool,
}

impl<F: Shards> ShardLoader<F, Array1<i64>> {
    /// Joins the records' tokens end to end, and cuts them into samples of `length`. `tokenize` adds
    /// any separator, and must give a record the same tokens each time.
    ///
    /// Training leaves out the tokens after an epoch's last whole sample. Validation, test and
    /// prediction get them as one shorter sample, unless [`drop_last`](Self::drop_last) is set.
    pub fn packed(
        shards: F,
        length: usize,
        tokenize: impl Fn(F::Record) -> Result<Vec<u32>> + Send + Sync + 'static,
    ) -> Self {
        let tokenizer_name = std::any::type_name_of_val(&tokenize);
        let tokenize = Arc::new(tokenize);
        let sample = |tokens: &[u32]| tokens.iter().copied().map(i64::from).collect();
        Self::with(shards, Sampling::Packed { tokenize, tokenizer_name, length, sample })
    }
}

impl<F: Shards, S: Collate> ShardLoader<F, S> {
    /// A sample for each record. Its random numbers depend on the seed, the epoch and the record.
    pub fn new(
        shards: F,
        decode: impl Fn(F::Record, &mut Rng) -> Result<S> + Send + Sync + 'static,
    ) -> Self {
        Self::with(shards, Sampling::OneEach(Box::new(decode)))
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
            skipped: Skipped::default(),
            index: OnceLock::new(),
            pool: None,
            has_warned: false,
        }
    }

    /// The samples in a micro-batch: 1 by default.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Gives each epoch a new order, holding about this many `records` in memory. They are read in
    /// short runs from all over the files, so sorted data is mixed too. A larger buffer makes the
    /// runs longer, which suits a slow disk. 0, the default, shuffles nothing.
    pub fn shuffle(self, records: usize) -> Self {
        Self { shuffle: records, ..self }
    }

    /// The parts that the shuffle buffer is divided into, and that give batches in turn: 8 by
    /// default. Ranks read the least if this is a multiple of their number.
    pub fn parts(self, parts: usize) -> Self {
        Self { parts, ..self }
    }

    /// Whether an epoch's last batch is left out if it is short.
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

    /// Leaves out up to this many different records that aren't UTF-8, or on which `decode` or
    /// `tokenize` fails, with a warning for each. Each rank counts its own. By default the first is
    /// an error. A file that is damaged as a whole always is.
    pub fn skip_failed_samples(mut self, max_skipped: usize) -> Self {
        self.skipped.limit = max_skipped;
        self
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

    /// Checks the settings, and counts the files unless that has been done.
    fn index(&self, report_progress: &(dyn Fn() + Sync)) -> Result<Arc<Index>> {
        let Self { parts, num_workers, .. } = *self;
        ensure!(self.batch_size > 0, "batch_size must be at least 1");
        ensure!(self.packed_length() != Some(0), "a packed sample's length must be at least 1");
        ensure!((1..=LIMIT).contains(&parts), "parts must be from 1 to {LIMIT}, not {parts}");
        ensure!(num_workers <= LIMIT, "num_workers may be {LIMIT} at most, not {num_workers}");
        if let Some(index) = self.index.get() {
            return Ok(Arc::clone(index));
        }
        let tokenizer = match &*self.sampling {
            Sampling::Packed { tokenize, tokenizer_name, .. } => Some((tokenize, *tokenizer_name)),
            Sampling::OneEach(_) => None,
        };
        let index = Counter { shards: &self.shards, tokenizer, report_progress }.index()?;
        Ok(Arc::clone(self.index.get_or_init(|| index)))
    }

    fn batching(&self, in_order: bool, is_evaluation: bool) -> Batching {
        Batching {
            length: self.packed_length().map(|length| length as u64),
            batch_size: self.batch_size as u64,
            drop_last: self.drop_last && !in_order,
            keeps_tail: is_evaluation && !self.drop_last,
        }
    }

    fn count(&self, batching: Batching, report_progress: &(dyn Fn() + Sync)) -> Result<usize> {
        let index = self.index(report_progress)?;
        let units = if batching.length.is_some() { index.tokens } else { index.records };
        let batches = batching.batches(units);
        // With no batch to report it, a failure would pass for a lack of data.
        match index.first_failure() {
            Some(failure) if batches == 0 => Err(Error::invalid(failure)),
            _ => Ok(batches as usize),
        }
    }

    fn feed(&mut self, share: &Share) -> Result<ShardFeed<'_, S::Host>> {
        self.count_batches(share)?;
        let index = self.index(&|| ())?;
        let (buffer, parts) = if share.in_order { (0, 1) } else { (self.shuffle, self.parts) };
        let how =
            Shuffling { buffer, parts, batch_size: self.batch_size, length: self.packed_length() };
        let Remainder { records, used_tokens, first_number, bookmark } =
            if share.bookmarks.is_empty() {
                Remainder::all(&index)
            } else {
                Remainder::after_bookmarks(&index, how, share, &self.identity(), &self.settings())
            };
        let order = Order::new(&index, records, how, share.seed);
        let batching = self.batching(share.in_order, share.is_evaluation);
        let plan = Plan::new(index, order, batching, used_tokens, share);
        if share.first.is_multiple_of(share.stride.max(1)) && !self.has_warned {
            self.has_warned = true;
            self.warn_of_what_lies_ahead(&plan, share.stride.max(1));
        }

        let pool = match self.pool.clone() {
            Some(pool) => pool,
            None => Arc::clone(self.pool.insert(Arc::new(Pool::new(self.num_workers)?))),
        };
        let (shards, sampling) = (Arc::clone(&self.shards), Arc::clone(&self.sampling));
        let epoch = Epoch { shards, sampling, plan, share: share.clone(), first_number };
        ShardFeed::start(epoch, pool, &mut self.skipped, bookmark)
    }

    fn warn_of_what_lies_ahead(&self, plan: &Plan, ranks: usize) {
        let (index, parts) = (&plan.index, plan.order.parts);
        let shares_records = index.seeks_slowly() || plan.batching.length.is_some();
        if parts > 1 && !parts.is_multiple_of(ranks) && shares_records {
            warn(format!(
                "{ranks} ranks can't divide a stream's {parts} parts, so each reads some records \
                 that others use. The batches are right, but may come more slowly"
            ));
        }
        if let Some(failure) = index.first_failure()
            && index.bad_records.len() > self.skipped.limit
        {
            warn(format!(
                "the stream has bad records, {} in all, and reaching them will end the run. Correct \
                 them, or allow them with skip_failed_samples. The first: {failure}",
                index.bad_records.len()
            ));
        }
    }
}

impl<F: Shards, S: Collate> BatchSource for ShardLoader<F, S> {
    type Batch = <S::Host as HostBatch>::Batch;

    /// The first call counts the files. It is `None` if that fails, and `batches` then says why.
    fn batch_count(&self) -> Option<usize> {
        self.count(self.batching(false, false), &|| ()).ok()
    }

    fn batch_count_in_order(&self) -> Option<usize> {
        self.count(self.batching(true, false), &|| ()).ok()
    }

    fn count_batches(&self, share: &Share) -> Result<Option<usize>> {
        let batching = self.batching(share.in_order, share.is_evaluation);
        self.count(batching, &|| share.report_progress()).map(Some)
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

    fn contents(&mut self) -> Result<Option<u64>> {
        Ok(Some(self.index(&|| ())?.contents()))
    }

    fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>> {
        let mut first = share.clone();
        first.end = first.first.saturating_add(1);
        let batch = self.feed(&first)?.receive(true).transpose()?;
        Ok(batch.filter(|batch| batch.skipped == 0).and_then(|batch| batch.data).map(|host| {
            let mut hash = Xxh3::new();
            host.hash_values(&mut hash);
            hash.digest()
        }))
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>> {
        let uploader = Uploader::new(share, self.pin_memory);
        Ok(Box::new(Ahead::new(self.feed(share)?, uploader)))
    }
}

impl<F: Shards, S> fmt::Debug for ShardLoader<F, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardLoader").field("files", self.shards.files()).finish_non_exhaustive()
    }
}
