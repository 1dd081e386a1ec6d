use std::any::{Any, TypeId};
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;
use nilas_core::internal::{guarded, needs_format_1_order};
use nilas_core::{BatchSource, Batches, Result, Share, ensure};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use crate::ahead::{Ahead, Feed};
use crate::epoch::Epoch;
use crate::fetch::Skipped;
use crate::permutation::Permutation;
use crate::pool::Pool;
use crate::{AsDataset, Collate, Dataset, HostBatch, Sampler, Shuffle, Uploader};

const MAX_WORKERS: usize = 1024;
/// A larger dataset is shuffled without a table, which would take over 128 MiB on each rank.
const MAX_TABLE: usize = 1 << 24;

/// Which sample is at each place of an epoch.
enum Order {
    AsStored,
    Table(Vec<usize>),
    Computed(Permutation),
}

impl Order {
    fn at(&self, place: usize) -> usize {
        match self {
            Self::AsStored => place,
            Self::Table(indices) => indices[place],
            Self::Computed(permutation) => permutation.at(place),
        }
    }
}

/// Batches a [`Dataset`] or a `Vec` of samples. Names and defaults are those of PyTorch's `DataLoader`.
pub struct DataLoader<D> {
    pub(crate) dataset: Arc<D>,
    batch_size: usize,
    shuffle: bool,
    sampler: Option<Box<dyn Sampler>>,
    /// Whether that is [`Shuffle`].
    is_plain_shuffle: bool,
    drop_last: bool,
    pub(crate) num_workers: usize,
    pub(crate) prefetch_factor: usize,
    pub(crate) pin_memory: bool,
    pub(crate) timeout: Duration,
    pub(crate) skipped: Skipped,
    /// The dataset's checksum, which may be slow, as `first_batch_hash` last found it.
    checksum: Option<u64>,
    pub(crate) pool: Option<Pool>,
}

impl<D: AsDataset> DataLoader<D> {
    /// One sample to a batch, in order, loaded when it is asked for.
    pub fn new(dataset: D) -> Self {
        Self {
            dataset: Arc::new(dataset),
            batch_size: 1,
            shuffle: false,
            sampler: None,
            is_plain_shuffle: false,
            drop_last: false,
            num_workers: 0,
            prefetch_factor: 2,
            pin_memory: false,
            timeout: Duration::from_secs(600),
            skipped: Skipped::default(),
            checksum: None,
            pool: None,
        }
    }

    /// The samples in one rank's micro-batch.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Whether each epoch has a new order. A [`sampler`](Self::sampler) decides that by itself.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Chooses and orders each epoch's samples, in place of `shuffle`.
    pub fn sampler(self, sampler: impl Sampler) -> Self {
        let is_plain_shuffle = sampler.type_id() == TypeId::of::<Shuffle>();
        Self { sampler: Some(Box::new(sampler)), is_plain_shuffle, ..self }
    }

    /// Whether a short last batch is left out.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// The worker threads, up to 1,024. They start with the first epoch and end with the loader.
    /// With none, nothing is prefetched; one thread still loads, so that a stall can be reported.
    pub fn num_workers(self, num_workers: usize) -> Self {
        Self { num_workers, ..self }
    }

    /// How many batches each worker may have under way or waiting; 2 by default.
    pub fn prefetch_factor(self, prefetch_factor: usize) -> Self {
        Self { prefetch_factor, ..self }
    }

    /// Whether batches go to a GPU through page-locked buffers, beside the previous step's work.
    pub fn pin_memory(self, pin_memory: bool) -> Self {
        Self { pin_memory, ..self }
    }

    /// How long to wait for a worker's batch before failing; ten minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Leaves out up to this many different samples that fail or panic, with a warning for each.
    /// Each rank counts its own. By default the first is an error.
    pub fn skip_failed_samples(mut self, max_skipped: usize) -> Self {
        self.skipped.limit = max_skipped;
        self
    }

    /// An epoch's batches on `device`, for a hand-written loop. They depend on `epoch` and on
    /// [`seed_everything`](crate::seed_everything). For one rank's part of them, give
    /// [`batches`](BatchSource::batches) a [`Share`].
    pub fn iter(
        &mut self,
        epoch: u64,
        device: &Device,
    ) -> Result<impl Iterator<Item = Result<<Self as BatchSource>::Batch>> + use<'_, D>> {
        crate::whole_epoch(self, epoch, device)
    }

    /// The indices of the samples that this rank has left out so far.
    pub fn skipped_samples(&self) -> impl ExactSizeIterator<Item = usize> {
        self.skipped.indices.iter().copied()
    }

    /// The dataset.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    fn samples(&self) -> &D::Dataset {
        D::as_dataset(&self.dataset)
    }

    fn order(&self, share: &Share) -> Result<Order> {
        let len = self.samples().len();
        let sampler: &dyn Sampler = match &self.sampler {
            _ if share.in_order => return Ok(Order::AsStored),
            Some(sampler) if !self.is_plain_shuffle => sampler.as_ref(),
            None if !self.shuffle => return Ok(Order::AsStored),
            _ if len <= MAX_TABLE || needs_format_1_order(share) => &Shuffle,
            _ => return Ok(Order::Computed(Permutation::new(len, share.seed))),
        };
        let order = sampler.order(len, self.batch_size, share.seed)?;
        let promised = sampler.epoch_len(len);
        ensure!(
            order.len() == promised,
            "the sampler gave {} of its {promised} samples",
            order.len()
        );
        let last = order.iter().max();
        ensure!(last < Some(&len), "the sampler chose sample {} of {len}", last.unwrap_or(&0));
        Ok(Order::Table(order))
    }

    /// Checks the settings, and starts the workers unless they run.
    fn start_workers(&mut self) -> Result<()> {
        ensure!(self.batch_size > 0, "batch_size must be at least 1");
        ensure!(self.prefetch_factor > 0, "prefetch_factor must be at least 1");
        ensure!(
            self.num_workers <= MAX_WORKERS,
            "num_workers can be at most {MAX_WORKERS}, not {}",
            self.num_workers
        );
        let threads = self.num_workers.max(1);
        if self.pool.as_ref().map(Pool::size) != Some(threads) {
            self.pool = Some(Pool::new(threads)?);
        }
        Ok(())
    }

    /// Each of the share's micro-batches: its number, and the indices of its samples.
    fn indices(
        &self,
        share: &Share,
        order: Order,
    ) -> impl Iterator<Item = (usize, Vec<usize>)> + use<D> {
        let count = if share.in_order { self.batch_count_in_order() } else { self.batch_count() };
        let len =
            if let Order::Table(indices) = &order { indices.len() } else { self.samples().len() };
        let size = self.batch_size;
        share.numbers(count.unwrap_or(0)).map(move |number| {
            let places = number * size..(number * size).saturating_add(size).min(len);
            (number, places.map(|place| order.at(place)).collect())
        })
    }
}

impl<D: AsDataset> BatchSource for DataLoader<D> {
    type Batch = <<D::Sample as Collate>::Host as HostBatch>::Batch;

    fn batch_count(&self) -> Option<usize> {
        let len = self.samples().len();
        let size = self.batch_size.max(1);
        let samples = self.sampler.as_ref().map_or(len, |sampler| sampler.epoch_len(len));
        Some(if self.drop_last { samples / size } else { samples.div_ceil(size) })
    }

    fn identity(&self) -> String {
        let samples = self.samples().len();
        let batches = self.batch_count().unwrap_or(0);
        format!(
            "{samples} samples in {batches} batches of {} {}",
            self.batch_size,
            self.samples().identity()
        )
        .trim_end()
        .to_owned()
    }

    fn batch_count_in_order(&self) -> Option<usize> {
        Some(self.samples().len().div_ceil(self.batch_size.max(1)))
    }

    fn settings(&self) -> Value {
        let order = match &self.sampler {
            Some(_) if !self.is_plain_shuffle => "a sampler's",
            None if !self.shuffle => "as stored",
            _ => "shuffled",
        };
        json!({ "order": order, "drop_last": self.drop_last })
    }

    fn contents(&mut self) -> Result<Option<u64>> {
        if self.checksum.is_some() {
            return Ok(self.checksum);
        }
        let dataset = self.samples();
        let hash = || match dataset.checksum()? {
            Some(checksum) => Ok(Some(checksum)),
            None => dataset.fingerprint(),
        };
        // A sample that can't be read is reported, or skipped, when its turn comes.
        Ok(guarded(hash).unwrap_or(None))
    }

    /// It also covers the order of all samples, and the dataset's checksum.
    fn first_batch_hash(&mut self, share: &Share) -> Result<Option<u64>> {
        self.start_workers()?;
        // A sample that can't be read is reported, or skipped, when its turn comes.
        let Ok(checksum) = guarded(|| self.samples().checksum()) else { return Ok(None) };
        let mut hash = Xxh3::new();
        checksum.hash(&mut hash);
        self.checksum = checksum;
        let order = self.order(share)?;
        if let Order::Table(indices) = &order {
            indices.hash(&mut hash);
        }
        let first = self.indices(share, order).take(1);
        let batch = Epoch::new(self, share.seed, first).receive(true).transpose()?;
        if batch.as_ref().is_some_and(|batch| batch.skipped > 0) {
            return Ok(None);
        }
        if let Some(host) = batch.and_then(|batch| batch.data) {
            host.hash_values(&mut hash);
        }
        Ok(Some(hash.finish()))
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>> {
        self.start_workers()?;
        let batches = self.indices(share, self.order(share)?);
        let uploader = Uploader::new(share, self.pin_memory);
        Ok(Box::new(Ahead::new(Epoch::new(self, share.seed, batches), uploader)))
    }
}
