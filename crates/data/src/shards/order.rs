//! The order of an epoch's records.
//!
//! The records are cut into short *runs* of neighbours, which are cheap to read together. A *window*
//! is a number of runs from all over the stream, and its records are shuffled among themselves. The
//! epoch is one window after another. Any window can be computed without those before it.

use std::ops::Range;

use nilas_core::Seed;

use super::index::Index;
use crate::permutation::Permutation;

/// The settings of a loader that the order depends on.
#[derive(Clone, Copy)]
pub(super) struct Shuffling {
    /// The records that may be held at once, or 0 for the files' own order.
    pub buffer: usize,
    pub parts: usize,
    pub batch_size: usize,
    /// The tokens in a sample, if the stream is packed.
    pub length: Option<usize>,
}

/// Which runs make a window.
enum Deal {
    /// Each window is the next run.
    InOrder,
    /// The runs are drawn at random.
    Random(Permutation),
    /// The records are cut into as many equal tracks as a window has runs, and each window takes the
    /// next run of every track. So a format that seeks slowly can keep a reader open on each.
    Tracks,
}

pub(super) struct Order {
    /// The epoch's records, as ranges of their numbers, each with the count of records before it.
    ranges: Vec<(u64, Range<u64>)>,
    len: u64,
    /// Where among those the first run starts. The last ones wrap around to the start.
    rotation: u64,
    run_len: u64,
    runs_in_window: u64,
    deal: Deal,
    /// The epoch's seed, if it is shuffled.
    pub seed: Option<Seed>,
    /// The parts that read the epoch side by side.
    pub parts: usize,
    /// How many readers each part keeps open, and how many records one may pass over.
    pub cursors: (usize, u64),
}

impl Order {
    /// An order of the `records` of `index`, which are given as ascending ranges within files.
    pub fn new(index: &Index, mut records: Vec<Range<u64>>, how: Shuffling, seed: Seed) -> Self {
        /// Reading this many rows takes about as long as a seek into a compressed page.
        const MOST_PASSED: u64 = 4096;
        let len: u64 = records.iter().map(|range| range.end - range.start).sum();
        let (buffer, batch_size) = (how.buffer as u64, how.batch_size as u64);
        let seeks_slowly = index.seeks_slowly();
        let mut order = Self {
            ranges: Vec::new(),
            len,
            rotation: 0,
            run_len: len.max(1),
            runs_in_window: 1,
            deal: Deal::InOrder,
            seed: if buffer > 0 { Some(seed) } else { None },
            parts: 1,
            cursors: (1, if seeks_slowly { MOST_PASSED } else { 0 }),
        };
        if buffer == 0 {
            order.run_len = ((256 << 10) / index.mean_record_bytes()).clamp(64, 1024);
            // Ranks that picked their batches out of one sequence would read much of the others',
            // if they can't seek or if records often reach from one batch into the next.
            let batch_tokens = batch_size.saturating_mul(how.length.unwrap_or(1) as u64);
            let has_long_records = index.tokens / index.records.max(1) > batch_tokens / 4;
            order.parts = if seeks_slowly || has_long_records { how.parts } else { 1 };
        } else if buffer < len {
            let window = (buffer / how.parts as u64).max(batch_size).min(len);
            order.parts = how.parts;
            // This moves the ends of the runs, so that a record has other companions in each epoch.
            order.rotation = seed.derive("rotation", 0).rng().below(len as usize) as u64;
            if seeks_slowly {
                seed.derive("blocks", 0).rng().shuffle(&mut records);
                order.runs_in_window = tracks(index, &records, how.parts).min(window);
                order.run_len = window / order.runs_in_window;
                order.deal = Deal::Tracks;
                // A track mustn't take over the reader of the one before it.
                let most_passed = MOST_PASSED.min(len / order.runs_in_window / 2);
                let most_cursors = 2 * order.runs_in_window as usize;
                order.cursors = (most_cursors, most_passed.max(2 * order.run_len));
            } else {
                // A window has at least as many runs as a batch has samples, so that few samples
                // of a batch are neighbours in a file.
                order.run_len = (window / batch_size.max(64)).clamp(1, window.isqrt());
                order.runs_in_window = window / order.run_len;
                order.deal = Deal::Random(Permutation::new((len / order.run_len) as usize, seed));
                order.cursors = (0, 0);
            }
        }
        let mut before = 0;
        for range in records.into_iter().filter(|range| !range.is_empty()) {
            order.ranges.push((before, range.clone()));
            before += range.end - range.start;
        }
        order
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The last window also takes the records that are left over, which alone would mix badly.
    pub fn windows(&self) -> u64 {
        (self.len / self.window_len()).max(1)
    }

    fn window_len(&self) -> u64 {
        self.run_len * self.runs_in_window
    }

    /// How many records the windows before this one have.
    pub fn window_start(&self, window: u64) -> u64 {
        if window < self.windows() { window * self.window_len() } else { self.len }
    }

    /// The window that has the epoch's record at `place`.
    pub fn window_at(&self, place: u64) -> u64 {
        (place / self.window_len()).min(self.windows() - 1)
    }

    /// A window's records before they are shuffled, as ranges of their numbers.
    pub fn ranges_of(&self, window: u64) -> Vec<Range<u64>> {
        let [first, end] =
            [window, window + 1].map(|window| self.window_start(window).div_ceil(self.run_len));
        let mut ranges = Vec::new();
        for slot in first..end {
            let mut place = self.run_at(slot) * self.run_len;
            let run_end = (place + self.run_len).min(self.len);
            while place < run_end {
                let rotated = (place + self.rotation) % self.len;
                let at = self.ranges.partition_point(|(before, _)| *before <= rotated) - 1;
                let (before, range) = &self.ranges[at];
                let start = range.start + (rotated - before);
                let taken = (range.end - start).min(run_end - place);
                ranges.push(start..start + taken);
                place += taken;
            }
        }
        ranges
    }

    /// Puts a window's records in the order in which they are used.
    pub fn shuffle<T>(&self, window: u64, records: &mut [T]) {
        if let Some(seed) = self.seed {
            seed.derive("window", window).rng().shuffle(records);
        }
    }

    /// The run that is dealt after `slot` others. A short last run stays last.
    fn run_at(&self, slot: u64) -> u64 {
        let whole_runs = self.len / self.run_len;
        match self.deal {
            Deal::Random(permutation) if slot < whole_runs => permutation.at(slot as usize) as u64,
            Deal::Tracks if slot < whole_runs => {
                let tracks = self.runs_in_window;
                start_of_share(whole_runs, tracks, slot % tracks) + slot / tracks
            }
            _ => slot,
        }
    }
}

/// Where share `index` starts, if `total` items are cut into `shares` and the first ones get any extra.
pub(super) fn start_of_share(total: u64, shares: u64, index: u64) -> u64 {
    index * (total / shares) + index.min(total % shares)
}

/// How many tracks each part reads. More mix better, but each holds a decoded page in memory, and
/// Parquet's writers put up to 1,024 values in a page however large they are.
fn tracks(index: &Index, blocks: &[Range<u64>], parts: usize) -> u64 {
    const BYTES_FOR_A_PART: u64 = 128 << 20;
    let longest = blocks.iter().map(|block| block.end - block.start).max().unwrap_or(1);
    let page_bytes = longest.clamp(1, 1024) * index.mean_record_bytes();
    (128 / parts as u64).clamp(4, 16).min((BYTES_FOR_A_PART / page_bytes).max(2))
}
