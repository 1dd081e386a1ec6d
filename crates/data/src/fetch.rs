//! The making of one host batch, on whichever thread.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use nilas_core::internal::{guarded, warn};
use nilas_core::{Batch, Error, Result, Seed};

use crate::{Collate, Dataset};

/// An order for one micro-batch, which the loader can watch and call off.
pub(crate) struct Fetch {
    number: usize,
    indices: Vec<usize>,
    /// Of the epoch.
    seed: Seed,
    /// The place in `indices` that is being read.
    reading: AtomicUsize,
    cancelled: AtomicBool,
}

pub(crate) struct Fetched<H> {
    /// `None` if no sample is left.
    pub host: Option<Result<H>>,
    pub samples: usize,
    /// The samples that failed, by index.
    pub failures: Vec<(usize, Error)>,
}

/// The samples that a loader has left out.
#[derive(Default)]
pub(crate) struct Skipped {
    /// How many different ones it may leave out.
    pub limit: usize,
    pub indices: BTreeSet<usize>,
}

impl Skipped {
    /// Makes a batch of what a worker has fetched, unless too many samples have failed.
    pub fn accept<H>(&mut self, fetched: Fetched<H>) -> Result<Batch<H>> {
        let mut batch = Batch::empty();
        batch.samples = fetched.samples;
        batch.skipped = fetched.failures.len();
        for (index, error) in fetched.failures {
            self.skip(index, error)?;
        }
        batch.data = fetched.host.transpose()?;
        Ok(batch)
    }

    pub fn skip(&mut self, index: usize, error: Error) -> Result<()> {
        match self.limit {
            _ if self.indices.contains(&index) => Ok(()),
            0 => Err(error),
            limit if self.indices.len() >= limit => {
                Err(error.context(format!("after {limit} skipped samples")))
            }
            _ => {
                warn(format!("skipping {error}"));
                self.indices.insert(index);
                Ok(())
            }
        }
    }
}

impl Fetch {
    pub fn new(number: usize, indices: Vec<usize>, seed: Seed) -> Self {
        Self {
            number,
            indices,
            seed,
            reading: AtomicUsize::new(0),
            cancelled: AtomicBool::new(false),
        }
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Relaxed);
    }

    pub fn current_sample(&self) -> usize {
        self.indices[self.reading.load(Relaxed)]
    }

    /// Stops early once more than `tolerance` samples have failed.
    pub fn run<D: Dataset + ?Sized>(
        &self,
        dataset: &D,
        tolerance: usize,
    ) -> Fetched<<D::Sample as Collate>::Host> {
        let mut samples = Vec::with_capacity(self.indices.len());
        let mut failures = Vec::new();
        let seed = self.seed.derive("batch", self.number as u64);
        for (place, &index) in self.indices.iter().enumerate() {
            if self.cancelled.load(Relaxed) || failures.len() > tolerance {
                return Fetched { host: None, samples: 0, failures };
            }
            self.reading.store(place, Relaxed);
            match guarded(|| dataset.get(index, &mut seed.derive("sample", place as u64).rng())) {
                Ok(sample) => samples.push(sample),
                Err(error) => failures.push((index, error.context(format!("sample {index}")))),
            }
        }
        let count = samples.len();
        let collate = || {
            guarded(|| Collate::collate(samples)).map_err(|error| error.context(self.describe()))
        };
        Fetched { host: (count > 0).then(collate), samples: count, failures }
    }

    fn describe(&self) -> String {
        const SHOWN: usize = 8;
        let more = if self.indices.len() > SHOWN { " and more" } else { "" };
        format!("the batch of samples {:?}{more}", &self.indices[..self.indices.len().min(SHOWN)])
    }
}
