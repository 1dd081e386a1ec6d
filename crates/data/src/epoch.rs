//! One pass over a rank's share: ordered, bounded prefetch, and upload one batch ahead.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};

use nilas_core::{Batch, Error, Result, Seed, Share};

use crate::fetch::{Fetch, Fetched};
use crate::{Collate, DataLoader, Dataset, Sampler, Staged, Uploader};

type Host<D> = <<D as Dataset>::Sample as Collate>::Host;
type OnDevice<D> = <<D as Dataset>::Sample as Collate>::Batch;
type Ordered<D> = (Arc<Fetch>, Receiver<Fetched<Host<D>>>);

pub(crate) struct Epoch<'a, D: Dataset> {
    loader: &'a mut DataLoader<D>,
    sampler: Sampler,
    seed: Seed,
    numbers: Box<dyn Iterator<Item = usize>>,
    uploader: Uploader,
    /// With the workers, the oldest first.
    ordered: VecDeque<Ordered<D>>,
    uploading: Option<Result<Staged<Batch<OnDevice<D>>>>>,
    failed: bool,
}

impl<'a, D: Dataset> Epoch<'a, D> {
    pub fn new(loader: &'a mut DataLoader<D>, sampler: Sampler, share: &Share) -> Self {
        let mut epoch = Self {
            uploader: Uploader { device: share.device.clone(), pinned: loader.pin_memory },
            numbers: Box::new(share.numbers(sampler.batch_count())),
            seed: share.seed,
            loader,
            sampler,
            ordered: VecDeque::new(),
            uploading: None,
            failed: false,
        };
        epoch.prefetch();
        epoch
    }

    fn next_fetch(&mut self) -> Option<Fetch> {
        self.numbers.next().map(|number| Fetch::new(number, self.sampler.batch(number), self.seed))
    }

    fn prefetch(&mut self) {
        while self.ordered.len()
            < self.loader.num_workers.saturating_mul(self.loader.prefetch_factor)
            && let Some(fetch) = self.next_fetch().map(Arc::new)
            && let Some(pool) = &self.loader.pool
        {
            let (order, dataset, tolerance) =
                (Arc::clone(&fetch), Arc::clone(&self.loader.dataset), self.loader.max_skipped);
            self.ordered.push_back((fetch, pool.submit(move || order.run(&*dataset, tolerance))));
        }
    }

    /// The next host batch. `None` at the epoch's end, or if it isn't ready and we aren't to `wait`.
    fn receive(&mut self, wait: bool) -> Option<Result<Fetched<Host<D>>>> {
        if self.loader.pool.is_none() {
            return Some(Ok(self
                .next_fetch()?
                .run(&*self.loader.dataset, self.loader.max_skipped)));
        }
        let (fetch, result) = self.ordered.front()?;
        let fetched = if wait {
            let timeout = self.loader.timeout;
            result.recv_timeout(timeout).map_err(|cause| {
                Error::failed(match cause {
                    RecvTimeoutError::Timeout => {
                        format!("sample {} hasn't loaded after {timeout:?}", fetch.current_sample())
                    }
                    RecvTimeoutError::Disconnected => {
                        format!("a loader worker died at sample {}", fetch.current_sample())
                    }
                })
            })
        } else {
            Ok(result.try_recv().ok()?)
        };
        self.ordered.pop_front()?.0.cancel();
        self.prefetch();
        Some(fetched)
    }

    fn stage(&mut self, wait: bool) -> Option<Result<Staged<Batch<OnDevice<D>>>>> {
        Some(self.receive(wait)?.and_then(|Fetched { host, samples, failures }| {
            let mut batch = Batch::empty();
            (batch.samples, batch.skipped) = (samples, failures.len());
            for (index, error) in failures {
                self.loader.skip(index, error)?;
            }
            let Some(host) = host else { return Ok(Staged::ready(batch)) };
            Ok(D::Sample::upload(host?, &self.uploader)?.map(|data| {
                batch.data = Some(data);
                batch
            }))
        }))
    }
}

impl<D: Dataset> Iterator for Epoch<'_, D> {
    type Item = Result<Batch<OnDevice<D>>>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed {
            return None;
        }
        let batch = self.uploading.take().or_else(|| self.stage(true))?.and_then(Staged::finish);
        self.failed = batch.is_err();
        if self.uploader.pinned && !self.failed {
            self.uploading = self.stage(false);
        }
        Some(batch)
    }
}

impl<D: Dataset> Drop for Epoch<'_, D> {
    fn drop(&mut self) {
        self.ordered.iter().for_each(|(fetch, _)| fetch.cancel());
    }
}
