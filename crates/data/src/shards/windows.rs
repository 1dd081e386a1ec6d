//! Cuts an epoch's shards into parts, and reads a part in shuffled windows.

use std::ops::Range;
use std::sync::Arc;

use nilas_core::{Result, Seed};

use super::format::{Records, ShardFiles, Shards};

/// Where a record starts.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Origin {
    pub shard: usize,
    pub offset: u64,
}

impl Origin {
    pub fn seed(self, epoch: Seed, purpose: &str) -> Seed {
        epoch.derive("shard", self.shard as u64).derive(purpose, self.offset)
    }
}

/// The records of a shard that start within a range of offsets.
#[derive(Clone, Debug)]
pub(super) struct Span {
    shard: usize,
    offsets: Range<u64>,
}

/// Part `index` of `count` equal ones, when the shards are laid end to end in `order`.
pub(super) fn spans(files: &ShardFiles, order: &[usize], index: usize, count: usize) -> Vec<Span> {
    let total: u128 = files.0.iter().map(|(_, size)| u128::from(*size)).sum();
    let [first, end] = [index, index + 1].map(|index| total * index as u128 / count as u128);
    let mut before = 0;
    let mut spans = Vec::new();
    for &shard in order {
        let size = u128::from(files.0[shard].1);
        let within = |at: u128| at.saturating_sub(before).min(size) as u64;
        let offsets = within(first)..within(end);
        if !offsets.is_empty() {
            spans.push(Span { shard, offsets });
        }
        before += size;
    }
    spans
}

/// Records in the order that they are used, and where the first to be read starts.
pub(super) struct Window<R> {
    pub start: Origin,
    pub records: Vec<(Origin, R)>,
}

pub(super) struct Windows<F: Shards> {
    shards: Arc<F>,
    /// Those that are left, the next one last.
    spans: Vec<Span>,
    /// The offset of a record in the next span, to go on from.
    known_start: Option<u64>,
    open: Option<(Span, Records<F::Record>)>,
    size: usize,
    /// The epoch's, if windows are shuffled.
    seed: Option<Seed>,
}

impl<F: Shards> Windows<F> {
    pub fn new(shards: Arc<F>, mut spans: Vec<Span>, size: usize, seed: Option<Seed>) -> Self {
        spans.reverse();
        Self { shards, spans, known_start: None, open: None, size, seed }
    }

    /// Has the next window start at `start`, and tells whether the part has such a place.
    pub fn seek(&mut self, start: Origin) -> bool {
        let holds = |span: &Span| span.shard == start.shard && span.offsets.contains(&start.offset);
        let Some(index) = self.spans.iter().position(holds) else { return false };
        self.spans.truncate(index + 1);
        self.known_start = Some(start.offset);
        true
    }

    pub fn next_window(&mut self) -> Result<Option<Window<F::Record>>> {
        let mut records = Vec::new();
        while records.len() < self.size
            && let Some(record) = self.next_record()?
        {
            records.push(record);
        }
        let Some(&(start, _)) = records.first() else { return Ok(None) };
        if let Some(seed) = self.seed {
            start.seed(seed, "window").rng().shuffle(&mut records);
        }
        Ok(Some(Window { start, records }))
    }

    fn next_record(&mut self) -> Result<Option<(Origin, F::Record)>> {
        loop {
            if let Some((span, records)) = &mut self.open
                && let Some((offset, record)) = records.next().transpose()?
                && offset < span.offsets.end
            {
                return Ok(Some((Origin { shard: span.shard, offset }, record)));
            }
            self.open = None;
            let Some(span) = self.spans.pop() else { return Ok(None) };
            let file = &self.shards.files().0[span.shard].0;
            let start = match self.known_start.take() {
                Some(start) => start,
                None => self.shards.align(file, span.offsets.start)?,
            };
            if start < span.offsets.end {
                let records = self.shards.open(file, start)?;
                self.open = Some((span, records));
            }
        }
    }
}
