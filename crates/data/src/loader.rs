use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use nilas_core::{BatchSource, Batches, Error, Result, Share, ensure};

use crate::epoch::Epoch;
use crate::pool::Pool;
use crate::{Collate, Dataset, Sampler};

const MAX_WORKERS: usize = 1024;

/// Batches a [`Dataset`]. Names and defaults are those of PyTorch's `DataLoader`.
pub struct DataLoader<D> {
    pub(crate) dataset: Arc<D>,
    batch_size: usize,
    shuffle: bool,
    pub(crate) num_workers: usize,
    pub(crate) prefetch_factor: usize,
    pub(crate) pin_memory: bool,
    pub(crate) timeout: Duration,
    pub(crate) max_skipped: usize,
    skipped: BTreeSet<usize>,
    pub(crate) pool: Option<Pool>,
}

impl<D: Dataset> DataLoader<D> {
    /// One sample to a batch, in order, loaded on the thread that iterates.
    pub fn new(dataset: D) -> Self {
        Self {
            dataset: Arc::new(dataset),
            batch_size: 1,
            shuffle: false,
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
        Self { shuffle, ..self }
    }

    /// The worker threads, up to 1,024. They start with the first epoch and end with the loader.
    pub fn num_workers(self, num_workers: usize) -> Self {
        Self { num_workers, ..self }
    }

    /// How many batches each worker may have under way or waiting; 2 by default.
    pub fn prefetch_factor(self, prefetch_factor: usize) -> Self {
        Self { prefetch_factor, ..self }
    }

    /// Whether floats go to a GPU through page-locked buffers, beside the previous step's work.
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
    type Batch = <D::Sample as Collate>::Batch;

    fn batch_count(&self) -> Option<usize> {
        Some(Sampler::sequential(self.dataset.len(), self.batch_size).batch_count())
    }

    fn batches(&mut self, share: &Share) -> Result<Batches<'_, Self::Batch>> {
        ensure!(self.batch_size > 0, "batch_size must be at least 1");
        ensure!(self.prefetch_factor > 0, "prefetch_factor must be at least 1");
        ensure!(
            self.num_workers <= MAX_WORKERS,
            "num_workers can be at most {MAX_WORKERS}, not {}",
            self.num_workers
        );
        if self.pool.as_ref().map_or(0, Pool::size) != self.num_workers {
            self.pool = (self.num_workers > 0).then(|| Pool::new(self.num_workers)).transpose()?;
        }
        let sampler = match self.shuffle {
            true => Sampler::shuffled(self.dataset.len(), self.batch_size, share.seed),
            false => Sampler::sequential(self.dataset.len(), self.batch_size),
        };
        Ok(Box::new(Epoch::new(self, sampler, share)))
    }
}
