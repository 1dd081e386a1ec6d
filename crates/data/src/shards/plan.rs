//! Which samples each batch of an epoch has.
//!
//! The records of an [`Order`] make one sequence of *units*: tokens if the stream is packed, and
//! otherwise the records themselves. That sequence is cut into samples, and those into batches. Each
//! part takes an equal stretch of the batches, and batch `n` is the next one of part `n % parts`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use nilas_core::Share;

use super::index::Index;
use super::order::{Order, start_of_share};

/// How units are cut into samples and batches.
#[derive(Clone, Copy)]
pub(super) struct Batching {
    /// The tokens in a sample, if the stream is packed.
    pub length: Option<u64>,
    pub batch_size: u64,
    pub drop_last: bool,
    /// Whether the tokens after the last whole sample make a shorter one, in a batch of its own.
    pub keeps_tail: bool,
}

impl Batching {
    pub fn units_in_sample(self) -> u64 {
        self.length.unwrap_or(1)
    }

    /// The whole samples that are used.
    fn samples(self, units: u64) -> u64 {
        let samples = units / self.units_in_sample();
        if self.drop_last { samples - samples % self.batch_size } else { samples }
    }

    /// A single token is no sample, since it has nothing to predict.
    fn has_tail(self, units: u64) -> bool {
        self.keeps_tail && units % self.units_in_sample() > 1
    }

    pub fn batches(self, units: u64) -> u64 {
        self.samples(units).div_ceil(self.batch_size) + u64::from(self.has_tail(units))
    }
}

pub(super) struct Plan {
    pub index: Arc<Index>,
    pub order: Order,
    pub batching: Batching,
    /// The tokens at the start of some records that were used before this plan began.
    used_tokens: BTreeMap<u64, u64>,
    /// If the stream is packed, the tokens before each window, and last all of them.
    window_starts: Vec<u64>,
    units: u64,
    samples: u64,
    /// The batches that are dealt to the parts. The last one or two may be short, and stay last.
    dealt: u64,
    /// A packed stream's bad records, each after the batch that reports it, in order.
    bad_records: Vec<(u64, u64)>,
}

impl Plan {
    pub fn new(
        index: Arc<Index>,
        order: Order,
        batching: Batching,
        used_tokens: BTreeMap<u64, u64>,
        share: &Share,
    ) -> Self {
        let mut plan = Self {
            units: order.len(),
            index,
            order,
            batching,
            used_tokens,
            window_starts: Vec::new(),
            samples: 0,
            dealt: 0,
            bad_records: Vec::new(),
        };
        let bad_records = match batching.length {
            Some(_) => plan.add_up_tokens(share),
            None => Vec::new(),
        };
        plan.samples = batching.samples(plan.units);
        plan.dealt = plan.samples.div_ceil(batching.batch_size).saturating_sub(1);
        let last_batch = plan.batches().saturating_sub(1);
        for (token, record) in bad_records {
            let batch = plan.batch_of(token / batching.units_in_sample()).unwrap_or(last_batch);
            plan.bad_records.push((batch, record));
        }
        plan.bad_records.sort_unstable();
        plan
    }

    /// Finds where each window starts. Returns the bad records, each after the earliest token that
    /// would move if it were corrected: a run that stops there loses nothing by the correction.
    fn add_up_tokens(&mut self, share: &Share) -> Vec<(u64, u64)> {
        let mut bad_records = Vec::new();
        let mut tokens = 0;
        for window in 0..self.order.windows() {
            let window_start = tokens;
            self.window_starts.push(window_start);
            for range in self.order.ranges_of(window) {
                for &bad in self.index.bad_records_in(range.clone()) {
                    let token = match self.order.seed {
                        Some(_) => window_start,
                        None => tokens + self.index.tokens_in(range.start..bad),
                    };
                    bad_records.push((token, bad));
                }
                let used = self.used_tokens.range(range.clone()).map(|(_, used)| used);
                tokens += self.index.tokens_in(range) - used.sum::<u64>();
            }
            share.report_progress();
        }
        self.window_starts.push(tokens);
        self.units = tokens;
        bad_records
    }

    pub fn batches(&self) -> u64 {
        self.batching.batches(self.units)
    }

    /// The positions of a batch's samples in the epoch's sequence.
    pub fn samples_of(&self, batch: u64) -> Range<u64> {
        let parts = self.order.parts as u64;
        let place = match batch < self.dealt {
            true => start_of_share(self.dealt, parts, batch % parts) + batch / parts,
            false => batch,
        };
        let start = place.saturating_mul(self.batching.batch_size);
        if start >= self.samples {
            return self.samples..self.samples + 1;
        }
        start..start.saturating_add(self.batching.batch_size).min(self.samples)
    }

    /// How many tokens a batch has, if the stream is packed.
    pub fn tokens_of(&self, batch: u64) -> Option<usize> {
        let (samples, length) = (self.samples_of(batch), self.batching.length?);
        let end = samples.end.saturating_mul(length).min(self.units);
        Some((end - samples.start * length) as usize)
    }

    /// The batch that has the sample at `position`, unless that is dropped.
    pub fn batch_of(&self, position: u64) -> Option<u64> {
        if position >= self.samples {
            let is_tail = position == self.samples && self.batching.has_tail(self.units);
            return if is_tail { Some(self.batches() - 1) } else { None };
        }
        let place = position / self.batching.batch_size;
        if place >= self.dealt {
            return Some(place);
        }
        let parts = self.order.parts as u64;
        let (each, longer_parts) = (self.dealt / parts, self.dealt % parts);
        let part = match place < longer_parts * (each + 1) {
            true => place / (each + 1),
            false => (place - longer_parts) / each,
        };
        Some((place - start_of_share(self.dealt, parts, part)) * parts + part)
    }

    /// The windows that a batch takes units from.
    pub fn windows_of(&self, batch: u64) -> Range<u64> {
        let samples = self.samples_of(batch);
        let [start, end] = [samples.start, samples.end]
            .map(|position| position.saturating_mul(self.batching.units_in_sample()));
        self.window_at(start)..self.window_at(end.min(self.units) - 1) + 1
    }

    fn window_at(&self, unit: u64) -> u64 {
        match self.batching.length {
            Some(_) => self.window_starts.partition_point(|&start| start <= unit) as u64 - 1,
            None => self.order.window_at(unit),
        }
    }

    /// Where a window's units are in the epoch's sequence.
    pub fn units_of(&self, window: u64) -> Range<u64> {
        let [start, end] = [window, window + 1].map(|window| match self.batching.length {
            Some(_) => self.window_starts[window as usize],
            None => self.order.window_start(window),
        });
        start..end
    }

    /// The numbers of a window's records, in the order in which they are used.
    pub fn records_of(&self, window: u64) -> Vec<u64> {
        let mut records: Vec<_> = self.order.ranges_of(window).into_iter().flatten().collect();
        self.order.shuffle(window, &mut records);
        records
    }

    /// The same for a packed stream, each with the range of its tokens that is used.
    pub fn documents_of(&self, window: u64) -> Vec<(u64, Range<u64>)> {
        let mut documents = Vec::new();
        for range in self.order.ranges_of(window) {
            for (record, tokens) in range.clone().zip(self.index.token_counts_from(range.start)) {
                let used = self.used_tokens.get(&record).copied().unwrap_or(0);
                documents.push((record, used..tokens));
            }
        }
        self.order.shuffle(window, &mut documents);
        documents
    }

    /// The bad records of a packed stream that this batch reports.
    pub fn bad_records_of(&self, batch: u64) -> Vec<u64> {
        let first = self.bad_records.partition_point(|&(of, _)| of < batch);
        let own = self.bad_records[first..].iter().take_while(|&&(of, _)| of == batch);
        own.map(|&(_, record)| record).collect()
    }

    /// Maps the number of a block of tokens that overlaps this window to its position as a sample.
    ///
    /// The blocks that lie wholly within a window are shuffled, so that a long record doesn't fill
    /// a batch. They are sorted by random keys: unlike a shuffle, that keeps its order if a
    /// correction of the data adds a block.
    pub fn block_positions(&self, window: u64) -> impl Fn(u64) -> u64 + use<> {
        let (units, length) = (self.units_of(window), self.batching.units_in_sample());
        let first = units.start.div_ceil(length);
        let mut positions = Vec::new();
        if let Some(seed) = self.order.seed {
            let mut rng = seed.derive("blocks of a window", window).rng();
            let keyed = (first..units.end / length).map(|block| (rng.below(usize::MAX), block));
            let mut keyed: Vec<_> = keyed.collect();
            keyed.sort_unstable();
            positions.resize(keyed.len(), 0);
            for (position, (_, block)) in (first..).zip(keyed) {
                positions[(block - first) as usize] = position;
            }
        }
        move |block| {
            let shuffled = block.checked_sub(first).and_then(|at| positions.get(at as usize));
            shuffled.copied().unwrap_or(block)
        }
    }
}
