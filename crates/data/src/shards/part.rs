//! Turns one part's records into batches.

use std::collections::VecDeque;
use std::sync::Arc;

use nilas_core::internal::{Bookmark, guarded};
use nilas_core::{Error, Result, Rng, Seed};

use super::format::Shards;
use super::windows::{Origin, Windows};
use crate::Collate;
use crate::pool::Pool;

pub(super) type Decode<R, S> = Arc<dyn Fn(R, &mut Rng) -> Result<S> + Send + Sync>;

/// How records become samples.
pub(super) enum Sampling<R, S> {
    OneEach(Decode<R, S>),
    Packed { tokenize: Decode<R, Vec<u32>>, length: usize, sample: fn(&[u32]) -> S },
}

/// What the parts of an epoch have in common.
pub(super) struct Recipe<F: Shards, S> {
    pub shards: Arc<F>,
    pub sampling: Arc<Sampling<F::Record, S>>,
    pub batch_size: usize,
    pub drop_last: bool,
    pub seed: Seed,
    pub pool: Arc<Pool>,
}

impl<F: Shards, S> Recipe<F, S> {
    /// Work for a worker: to decode `records`.
    fn decoding<T: 'static>(
        &self,
        records: Vec<(Origin, F::Record)>,
        decode: &Decode<F::Record, T>,
    ) -> impl FnOnce() -> Result<Vec<T>> + Send + use<F, S, T> {
        let (shards, decode, seed) = (Arc::clone(&self.shards), Arc::clone(decode), self.seed);
        move || {
            let decoded = records.into_iter().map(|(origin, record)| {
                let mut rng = origin.seed(seed, "record").rng();
                guarded(|| decode(record, &mut rng)).map_err(|error| {
                    error.context(shards.describe(&shards.files().0[origin.shard].0, origin.offset))
                })
            });
            decoded.collect()
        }
    }
}

/// A batch that a worker has yet to make.
pub(super) struct Order<S: Collate> {
    pub samples: usize,
    pub make: Box<dyn FnOnce() -> Result<S::Host> + Send>,
}

pub(super) struct Part<F: Shards> {
    key: u64,
    windows: Windows<F>,
    /// The batches so far.
    pub batches: u64,
    window_start: Origin,
    /// The window's records that have been used up.
    records_used: usize,
    /// The tokens of the next one that have.
    tokens_used: usize,
    /// The records to pass over in the next window, after a seek.
    records_to_skip: usize,
    records: VecDeque<(Origin, F::Record)>,
    /// In place of `records`, when tokens are packed.
    documents: VecDeque<Vec<u32>>,
}

impl<F: Shards> Part<F> {
    pub fn new(key: u64, windows: Windows<F>) -> Self {
        Self {
            key,
            windows,
            batches: 0,
            window_start: Origin::default(),
            records_used: 0,
            tokens_used: 0,
            records_to_skip: 0,
            records: VecDeque::new(),
            documents: VecDeque::new(),
        }
    }

    pub fn bookmark(&self) -> Bookmark {
        let Origin { shard, offset } = self.window_start;
        let place = vec![shard as u64, offset, self.records_used as u64, self.tokens_used as u64];
        Bookmark { key: self.key, batches: self.batches, place }
    }

    /// Before any reading: goes to its own of the `bookmarks`, unless that is past batch `wanted`.
    pub fn seek(&mut self, bookmarks: &[Bookmark], wanted: u64) {
        if let Some(own) = bookmarks.iter().find(|mark| mark.key == self.key)
            && own.batches <= wanted
            && let [shard, offset, records, tokens] = own.place[..]
            && self.windows.seek(Origin { shard: shard as usize, offset })
        {
            self.batches = own.batches;
            self.records_to_skip = records as usize;
            self.tokens_used = tokens as usize;
        }
    }

    pub fn next_batch<S: Collate>(&mut self, recipe: &Recipe<F, S>) -> Result<Option<Order<S>>> {
        let order = match &*recipe.sampling {
            Sampling::OneEach(decode) => {
                let records = self.take_records(recipe.batch_size)?;
                let samples = records.len();
                let decoding = recipe.decoding(records, decode);
                Order { samples, make: Box::new(move || S::collate(decoding()?)) }
            }
            &Sampling::Packed { ref tokenize, length, sample } => {
                let wanted = recipe.batch_size.saturating_mul(length);
                let tokens = self.take_tokens(wanted, recipe, tokenize)?;
                let samples = tokens.len() / length;
                let make = move || S::collate(tokens.chunks_exact(length).map(sample).collect());
                Order { samples, make: Box::new(make) }
            }
        };
        let least = if recipe.drop_last { recipe.batch_size } else { 1 };
        self.batches += 1;
        Ok((order.samples >= least).then_some(order))
    }

    /// Reads on until it has records, and tells whether the part has any more.
    fn has_records(&mut self) -> Result<bool> {
        while self.records.is_empty() {
            let Some(window) = self.windows.next_window()? else { return Ok(false) };
            self.window_start = window.start;
            self.records_used = std::mem::take(&mut self.records_to_skip);
            self.records.extend(window.records.into_iter().skip(self.records_used));
        }
        Ok(true)
    }

    fn take_records(&mut self, count: usize) -> Result<Vec<(Origin, F::Record)>> {
        let mut records = Vec::new();
        while records.len() < count && self.has_records()? {
            records.extend(self.records.pop_front());
            self.records_used += 1;
        }
        Ok(records)
    }

    fn take_tokens<S: Collate>(
        &mut self,
        count: usize,
        recipe: &Recipe<F, S>,
        tokenize: &Decode<F::Record, Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while tokens.len() < count {
            let Some(document) = self.documents.front() else {
                if !self.has_records()? {
                    break;
                }
                self.tokenize_records(recipe, tokenize)?;
                continue;
            };
            let rest = document.get(self.tokens_used..).unwrap_or_default();
            let taken = rest.len().min(count - tokens.len());
            tokens.extend_from_slice(&rest[..taken]);
            self.tokens_used += taken;
            if taken == rest.len() {
                self.documents.pop_front();
                self.records_used += 1;
                self.tokens_used = 0;
            }
        }
        Ok(tokens)
    }

    /// Tokenizes the window's next records, a few on each worker.
    fn tokenize_records<S: Collate>(
        &mut self,
        recipe: &Recipe<F, S>,
        tokenize: &Decode<F::Record, Vec<u32>>,
    ) -> Result<()> {
        const RECORDS_FOR_A_WORKER: usize = 32;
        let mut replies = Vec::new();
        while replies.len() < recipe.pool.size() && !self.records.is_empty() {
            let few = self.records.drain(..RECORDS_FOR_A_WORKER.min(self.records.len())).collect();
            replies.push(recipe.pool.submit(recipe.decoding(few, tokenize)));
        }
        for reply in replies {
            self.documents.extend(reply.recv().map_err(Error::failed)??);
        }
        Ok(())
    }
}
