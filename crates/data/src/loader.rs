use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use burn::tensor::Device;
use nilas_core::{BatchSource, Batches, Error, Result, Share, ensure};

use crate::ahead::Ahead;
use crate::epoch::Epoch;
use crate::pool::Pool;
use crate::{Collate, Dataset, HostBatch, Sampler, Shuffle, Uploader};

const MAX_WORKERS: usize = 1024;

/// Batches a [`Dataset`]. Names and defaults are those of PyTorch's `DataLoader`.
pub struct DataLoader<D> {
    pub(crate) dataset: Arc<D>,
    batch_size: usize,
    sampler: Option<Box<dyn Sampler>>,
    drop_last: bool,
    pub(crate) num_workers: usize,
    pub(crate) prefetch_factor: usize,
    pub(crate) pin_memory: bool,
    pub(crate) timeout: Duration,
    pub(crate) max_skipped: usize,
    skipped: BTreeSet<usize>,
    pub(crate) pool: Option<Pool>,
}

impl<D: Dataset> DataLoader<D> {
    /// One sample to a batch, in order, loaded when it is asked for.
    pub fn new(dataset: D) -> Self {
        Self {
            dataset: Arc::new(dataset),
            batch_size: 1,
            sampler: None,
            drop_last: false,
            num_workers: 0,
            prefetch_factor: 2,
            pin_memory: false,
            timeout: Duration::from_secs(600),
            max_skipped: 0,
            skipped: BTreeSet::new(),
            pool: None,
        }
    }

    /// The samples in one rank's micro-batch.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// Whether each epoch has a new order.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { sampler: shuffle.then(|| Box::new(Shuffle) as _), ..self }
    }

    /// Chooses and orders each epoch's samples, in place of `shuffle`.
    pub fn sampler(self, sampler: impl Sampler) -> Self {
        Self { sampler: Some(Box::new(sampler)), ..self }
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
    pub fn skip_failed_samples(self, max_skipped: usize) -> Self {
        Self { max_skipped, ..self }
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
        self.skipped.iter().copied()
    }

    /// The dataset.
    pub fn dataset(&self) -> &D {
        &self.dataset
    }

    pub(crate) fn skip(&mut self, index: usize, error: Error) -> Result<()> {
        match self.max_skipped {
            _ if self.skipped.contains(&index) => Ok(()),
            0 => Err(error),
            most if self.skipped.len() >= most => {
                Err(error.context(format!("after {most} skipped samples")))
            }
            _ => {
                tracing::warn!("skipping {error}");
                self.skipped.insert(index);
                Ok(())
            }
        }
    }
}

impl<D: Dataset> BatchSource for DataLoader<D> {
    type Batch = <<D::Sample as Collate>::Host as HostBatch>::Batch;

    fn batch_count(&self) -> Option<usize> {
        let (len, size) = (self.dataset.len(), self.batch_size.max(1));
        let samples = self.sampler.as_ref().map_or(len, |sampler| sampler.epoch_len(len));
        Some(if self.drop_last { samples / size } else { samples.div_ceil(size) })
    }

    fn identity(&self) -> String {
        let (samples, batches) = (self.dataset.len(), self.batch_count().unwrap_or(0));
        format!(
            "{samples} samples in {batches} batches of {} {}",
            self.batch_size,
            self.dataset.identity()
        )
        .trim_end()
        .to_owned()
    }

    fn batch_count_in_order(&self) -> Option<usize> {
        Some(self.dataset.len().div_ceil(self.batch_size.max(1)))
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>> {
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
        let (len, size) = (self.dataset.len(), self.batch_size);
        let order = match self.sampler.as_ref().filter(|_| !share.in_order) {
            None => None,
            Some(sampler) => {
                let (order, promised) =
                    (sampler.order(len, size, share.seed)?, sampler.epoch_len(len));
                ensure!(
                    order.len() == promised,
                    "the sampler gave {} of its {promised} samples",
                    order.len()
                );
                let last = order.iter().max();
                ensure!(
                    last < Some(&len),
                    "the sampler chose sample {} of {len}",
                    last.unwrap_or(&0)
                );
                Some(order)
            }
        };
        let count = if share.in_order { self.batch_count_in_order() } else { self.batch_count() };
        let batches = share.numbers(count.unwrap_or(0)).map(move |number| {
            let end =
                (number * size).saturating_add(size).min(order.as_ref().map_or(len, Vec::len));
            (
                number,
                order.as_ref().map_or_else(
                    || (number * size..end).collect(),
                    |all| all[number * size..end].to_vec(),
                ),
            )
        });
        let uploader = Uploader::new(share, self.pin_memory);
        Ok(Box::new(Ahead::new(Epoch::new(self, share.seed, batches), uploader)))
    }
}
