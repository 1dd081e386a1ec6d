//! One pass over a rank's share of a dataset: ordered, bounded prefetch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};

use nilas_core::{Batch, Error, Result, Seed};

use crate::ahead::Feed;
use crate::fetch::{Fetch, Fetched};
use crate::{AsDataset, Collate, DataLoader};

type Host<D> = <<D as AsDataset>::Sample as Collate>::Host;
type Ordered<D> = (Arc<Fetch>, Receiver<Fetched<Host<D>>>);

pub(crate) struct Epoch<'a, D: AsDataset> {
    loader: &'a mut DataLoader<D>,
    seed: Seed,
    /// Each micro-batch's number and samples.
    batches: Box<dyn Iterator<Item = (usize, Vec<usize>)>>,
    /// With the workers, the oldest first.
    ordered: VecDeque<Ordered<D>>,
}

impl<'a, D: AsDataset> Epoch<'a, D> {
    pub fn new(
        loader: &'a mut DataLoader<D>,
        seed: Seed,
        batches: impl Iterator<Item = (usize, Vec<usize>)> + 'static,
    ) -> Self {
        let mut epoch = Self { loader, seed, batches: Box::new(batches), ordered: VecDeque::new() };
        epoch.order(0);
        epoch
    }

    /// Fills the prefetch budget, or has `least` batches under way if that is more.
    fn order(&mut self, least: usize) {
        let budget = self.loader.num_workers.saturating_mul(self.loader.prefetch_factor);
        while self.ordered.len() < budget.max(least)
            && let Some((number, indices)) = self.batches.next()
            && let Some(pool) = &self.loader.pool
        {
            let fetch = Arc::new(Fetch::new(number, indices, self.seed));
            let order = Arc::clone(&fetch);
            let dataset = Arc::clone(&self.loader.dataset);
            let tolerance = self.loader.skipped.limit;
            self.ordered.push_back((
                fetch,
                pool.submit(move || order.run(D::as_dataset(&dataset), tolerance)),
            ));
        }
    }
}

impl<D: AsDataset> Feed for Epoch<'_, D> {
    type Host = Host<D>;

    fn receive(&mut self, wait: bool) -> Option<Result<Batch<Host<D>>>> {
        self.order(wait.into());
        let (fetch, result) = self.ordered.front()?;
        let fetched = if wait {
            let timeout = self.loader.timeout;
            result.recv_timeout(timeout).map_err(|cause| {
                let sample = fetch.current_sample();
                Error::failed(match cause {
                    RecvTimeoutError::Timeout => {
                        format!("sample {sample} hasn't loaded after {timeout:?}")
                    }
                    RecvTimeoutError::Disconnected => {
                        format!("a loader worker died at sample {sample}")
                    }
                })
            })
        } else {
            Ok(result.try_recv().ok()?)
        };
        self.ordered.pop_front()?.0.cancel();
        if fetched.is_err() {
            // A later epoch gets new workers in place of the one that is stuck.
            self.loader.pool.take().into_iter().for_each(crate::pool::Pool::abandon);
        }
        self.order(0);
        Some(fetched.and_then(|fetched| self.loader.skipped.accept(fetched)))
    }
}

impl<D: AsDataset> Drop for Epoch<'_, D> {
    fn drop(&mut self) {
        self.ordered.iter().for_each(|(fetch, _)| fetch.cancel());
    }
}
