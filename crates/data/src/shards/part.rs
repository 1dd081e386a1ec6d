//! Reads one part's windows, and turns their records into batches.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use nilas_core::internal::guarded;
use nilas_core::{Error, Result, Rng, Share};

use super::format::{Shards, Tokenize};
use super::plan::Plan;
use super::reader::RecordReader;
use crate::Collate;
use crate::fetch::Fetched;

pub(super) type Decode<R, S> = Box<dyn Fn(R, &mut Rng) -> Result<S> + Send + Sync>;

/// How records become samples.
pub(super) enum Sampling<R, S> {
    OneEach(Decode<R, S>),
    Packed {
        tokenize: Tokenize<R>,
        /// The name of that function's type.
        tokenizer_name: &'static str,
        length: usize,
        sample: fn(&[u32]) -> S,
    },
}

/// What the parts and the workers of a rank's epoch have in common.
pub(super) struct Epoch<F: Shards, S> {
    pub shards: Arc<F>,
    pub sampling: Arc<Sampling<F::Record, S>>,
    pub plan: Plan,
    pub share: Share,
    /// The number that the share gives to the plan's batch 0.
    pub first_number: usize,
}

impl<F: Shards, S> Epoch<F, S> {
    /// This rank's batches of the plan.
    pub fn own_batches(&self) -> impl Iterator<Item = u64> {
        let numbers = self.share.numbers(self.first_number + self.plan.batches() as usize);
        numbers.map(|number| (number - self.first_number) as u64)
    }

    fn is_own(&self, batch: u64) -> bool {
        let Share { first, end, stride, .. } = self.share;
        let number = self.first_number + batch as usize;
        (first..end).contains(&number) && (number - first).is_multiple_of(stride.max(1))
    }

    /// Runs the user's `work` on a record, and names the record if that fails.
    fn decode<T>(
        &self,
        number: u64,
        record: Result<F::Record>,
        work: impl FnOnce(F::Record) -> Result<T>,
    ) -> Result<T> {
        let record = record?;
        guarded(|| work(record)).map_err(|error| {
            let file = self.plan.index.file_of(number);
            let offset = file.counts.offsets.get(number - file.records.start).unwrap_or(0);
            error.context(self.shards.describe(&file.file.path, offset))
        })
    }
}

/// The making of a batch, which is left to a worker.
pub(super) type Job<S> = Box<dyn FnOnce() -> Result<Fetched<<S as Collate>::Host>> + Send>;

/// A record's tokens. The first worker that needs them makes them, so that the work is spread over
/// the window's batches.
type Document = LazyLock<Result<Vec<u32>>, Box<dyn FnOnce() -> Result<Vec<u32>> + Send>>;

/// Records with their numbers. An error is a bad record's.
type NumberedRecords<R> = Vec<(u64, Result<R>)>;

/// Some tokens of a packed sample.
struct Piece {
    position: u64,
    document: Arc<Document>,
    tokens: Range<usize>,
}

pub(super) struct Part<F: Shards, S> {
    epoch: Arc<Epoch<F, S>>,
    number: u64,
    reader: RecordReader<F>,
    next_window: u64,
    /// What has been read for this rank's coming batches: numbered records, or packed pieces.
    records: HashMap<u64, NumberedRecords<F::Record>>,
    pieces: HashMap<u64, Vec<Piece>>,
}

impl<F: Shards, S: Collate> Part<F, S> {
    pub fn new(epoch: Arc<Epoch<F, S>>, number: u64) -> Self {
        let (shards, index) = (Arc::clone(&epoch.shards), Arc::clone(&epoch.plan.index));
        let (most_cursors, most_passed) = epoch.plan.order.cursors;
        let reader = RecordReader::new(shards, index, most_cursors, most_passed);
        let (records, pieces) = Default::default();
        Self { epoch, number, reader, next_window: 0, records, pieces }
    }

    /// Reads what `batch` needs. The part's batches must be asked for in order.
    pub fn job(&mut self, batch: u64) -> Result<Job<S>> {
        let epoch = Arc::clone(&self.epoch);
        let windows = epoch.plan.windows_of(batch);
        for window in windows.start.max(self.next_window)..windows.end {
            match &*epoch.sampling {
                Sampling::OneEach(_) => self.read_records(window)?,
                Sampling::Packed { tokenize, .. } => self.read_pieces(window, tokenize)?,
            }
            self.next_window = window + 1;
            epoch.share.report_progress();
        }
        let mut records = self.records.remove(&batch).unwrap_or_default();
        let pieces = self.pieces.remove(&batch).unwrap_or_default();
        let bad_records = epoch.plan.bad_records_of(batch);
        records.extend(bad_records.iter().copied().zip(self.reader.read(&bad_records)?));
        Ok(Box::new(move || make_batch(&epoch, records, pieces)))
    }

    /// The batch of the sample at `position`, if it falls to this part on this rank.
    fn own_batch_of(&self, position: u64) -> Option<u64> {
        let Epoch { plan, .. } = &*self.epoch;
        let batch = plan.batch_of(position)?;
        let is_own = batch % plan.order.parts as u64 == self.number && self.epoch.is_own(batch);
        if is_own { Some(batch) } else { None }
    }

    fn read_records(&mut self, window: u64) -> Result<()> {
        let plan = &self.epoch.plan;
        let (mut batches, mut numbers) = (Vec::new(), Vec::new());
        let mut records = &plan.records_of(window)[..];
        let mut position = plan.units_of(window).start;
        while !records.is_empty() {
            let batch_size = plan.batching.batch_size;
            let len = (batch_size - position % batch_size).min(records.len() as u64);
            if let Some(batch) = self.own_batch_of(position) {
                batches.push((batch, len as usize));
                numbers.extend(&records[..len as usize]);
            }
            records = &records[len as usize..];
            position += len;
        }
        let mut records = numbers.iter().copied().zip(self.reader.read(&numbers)?);
        for (batch, len) in batches {
            self.records.entry(batch).or_default().extend(records.by_ref().take(len));
        }
        Ok(())
    }

    fn read_pieces(&mut self, window: u64, tokenize: &Tokenize<F::Record>) -> Result<()> {
        let plan = &self.epoch.plan;
        let length = plan.batching.units_in_sample();
        let position_of = plan.block_positions(window);
        let (mut numbers, mut counts) = (Vec::new(), Vec::new());
        let mut wanted = Vec::new();
        let mut unit = plan.units_of(window).start;
        for (number, mut tokens) in plan.documents_of(window) {
            if tokens.is_empty() && !plan.index.bad_records_in(number..number + 1).is_empty() {
                continue;
            }
            // A record with no tokens makes an empty piece, so that its count is checked as well.
            loop {
                let len = (length - unit % length).min(tokens.end - tokens.start);
                let position = position_of(unit / length);
                if let Some(batch) = self.own_batch_of(position) {
                    if numbers.last() != Some(&number) {
                        numbers.push(number);
                        counts.push(tokens.end);
                    }
                    let piece = tokens.start as usize..(tokens.start + len) as usize;
                    wanted.push((batch, position, numbers.len() - 1, piece));
                }
                unit += len;
                tokens.start += len;
                if tokens.is_empty() {
                    break;
                }
            }
        }
        let mut documents = Vec::new();
        for (place, record) in self.reader.read(&numbers)?.into_iter().enumerate() {
            documents.push(self.document(numbers[place], record, counts[place], tokenize));
        }
        for (batch, position, document, tokens) in wanted {
            let document = Arc::clone(&documents[document]);
            self.pieces.entry(batch).or_default().push(Piece { position, document, tokens });
        }
        Ok(())
    }

    fn document(
        &self,
        number: u64,
        record: Result<F::Record>,
        counted_tokens: u64,
        tokenize: &Tokenize<F::Record>,
    ) -> Arc<Document> {
        let (epoch, tokenize) = (Arc::clone(&self.epoch), Arc::clone(tokenize));
        Arc::new(Document::new(Box::new(move || {
            let index = &epoch.plan.index;
            let tokens = epoch.decode(number, record, |record| tokenize(record));
            let tokens = tokens.inspect_err(|_| index.discard_cached_counts())?;
            if tokens.len() as u64 != counted_tokens {
                return Err(index.miscounted(index.file_of(number)));
            }
            Ok(tokens)
        })))
    }
}

/// In a packed stream, the `records` are those that were bad when they were counted.
fn make_batch<F: Shards, S: Collate>(
    epoch: &Epoch<F, S>,
    records: NumberedRecords<F::Record>,
    mut pieces: Vec<Piece>,
) -> Result<Fetched<S::Host>> {
    let mut samples = Vec::new();
    let mut failures = Vec::new();
    match &*epoch.sampling {
        Sampling::OneEach(decode) => {
            let seed = epoch.share.seed;
            for (number, record) in records {
                let mut rng = seed.derive("record", number).rng();
                match epoch.decode(number, record, |record| decode(record, &mut rng)) {
                    Ok(sample) => samples.push(sample),
                    Err(error) => failures.push((number as usize, error)),
                }
            }
        }
        Sampling::Packed { tokenize, length, sample, .. } => {
            let index = &epoch.plan.index;
            for (number, record) in records {
                match epoch.decode(number, record, |record| tokenize(record)) {
                    Ok(_) => return Err(index.miscounted(index.file_of(number))),
                    Err(error) => failures.push((number as usize, error)),
                }
            }
            pieces.sort_by_key(|piece| piece.position);
            let mut tokens =
                Vec::with_capacity(pieces.iter().map(|piece| piece.tokens.len()).sum());
            for piece in pieces {
                let document = LazyLock::force(&piece.document).as_ref().map_err(Error::clone)?;
                tokens.extend_from_slice(&document[piece.tokens]);
            }
            samples.extend(tokens.chunks(*length).map(sample));
        }
    }
    let count = samples.len();
    let host = if count > 0 { Some(S::collate(samples)) } else { None };
    Ok(Fetched { host, samples: count, failures })
}
