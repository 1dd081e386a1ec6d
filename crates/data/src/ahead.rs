//! Uploads one batch ahead of the step.

use nilas_core::{Batch, Result};

use crate::{HostBatch, Staged, Uploader};

/// A rank's host batches for one epoch.
pub(crate) trait Feed {
    type Host: HostBatch;

    /// The next one. `None` at the epoch's end, or if it isn't ready and we aren't to `wait`.
    fn receive(&mut self, wait: bool) -> Option<Result<Batch<Self::Host>>>;
}

type OnDevice<F> = Batch<<<F as Feed>::Host as HostBatch>::Batch>;

pub(crate) struct Ahead<F: Feed> {
    feed: F,
    uploader: Uploader,
    uploading: Option<Result<Staged<OnDevice<F>>>>,
    failed: bool,
}

impl<F: Feed> Ahead<F> {
    pub fn new(feed: F, uploader: Uploader) -> Self {
        Self { feed, uploader, uploading: None, failed: false }
    }

    fn stage(&mut self, wait: bool) -> Option<Result<Staged<OnDevice<F>>>> {
        Some(self.feed.receive(wait)?.and_then(|host| {
            let mut batch = Batch::empty();
            batch.samples = host.samples;
            batch.skipped = host.skipped;
            batch.evaluation_weight = host.evaluation_weight;
            batch.bookmark = host.bookmark;
            let Some(data) = host.data else { return Ok(Staged::ready(batch)) };
            Ok(data.upload(&self.uploader)?.map(|data| {
                batch.data = Some(data);
                batch
            }))
        }))
    }
}

impl<F: Feed> Iterator for Ahead<F> {
    type Item = Result<OnDevice<F>>;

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
