//! Reads records by their numbers, and checks that they are the ones that were counted.

use std::ops::Range;
use std::sync::Arc;

use nilas_core::Result;

use super::format::{Records, Shards, next_record};
use super::index::{Index, IndexedFile};

pub(super) struct RecordReader<F: Shards> {
    shards: Arc<F>,
    index: Arc<Index>,
    /// Open readers that a later call may continue, with the most recently used one last.
    cursors: Vec<Cursor<F::Record>>,
    most_cursors: usize,
    /// How many unwanted records a cursor may read to reach a wanted one, in place of a seek.
    most_passed: u64,
    /// How many runs have ended in the closing of their cursor.
    closed_runs: u64,
    /// After one in this many of those, the next record is checked as well.
    check_interval: u64,
}

struct Cursor<R> {
    /// The number of the record that it gives next.
    next: u64,
    /// The number of the record at the next seek point, or at the file's end.
    end: u64,
    records: Records<R>,
}

impl<F: Shards> RecordReader<F> {
    pub fn new(shards: Arc<F>, index: Arc<Index>, most_cursors: usize, most_passed: u64) -> Self {
        let cursors = Vec::new();
        Self {
            shards,
            index,
            cursors,
            most_cursors,
            most_passed,
            closed_runs: 0,
            check_interval: 8,
        }
    }

    pub fn checking_every_run(self) -> Self {
        Self { check_interval: 1, ..self }
    }

    /// The records that have these distinct numbers, in the same order. An inner error is a bad
    /// record's.
    pub fn read(&mut self, numbers: &[u64]) -> Result<Vec<Result<F::Record>>> {
        let mut sorted: Vec<_> = numbers.iter().copied().zip(0..).collect();
        sorted.sort_unstable();
        let mut records: Vec<_> = numbers.iter().map(|_| None).collect();
        let index = Arc::clone(&self.index);
        let mut rest: &[(u64, usize)] = &sorted;
        while let Some(&(first, _)) = rest.first() {
            let file = index.file_of(first);
            let in_file;
            (in_file, rest) = rest.split_at(rest.partition_point(|at| at.0 < file.records.end));
            let runs = in_file.chunk_by(|a, b| a.0 + 1 == b.0);
            let runs: Vec<_> = runs.map(|run| run[0].0..run[0].0 + run.len() as u64).collect();
            let found = self.read_runs(file, &runs);
            // A change of the file explains any other failure, and may have caused none.
            file.check_unchanged()?;
            for (&(_, place), record) in in_file.iter().zip(found?) {
                records[place] = Some(record);
            }
        }
        Ok(records.into_iter().flatten().collect())
    }

    /// Reads ascending runs of consecutive records from one file.
    fn read_runs(
        &mut self,
        file: &IndexedFile,
        runs: &[Range<u64>],
    ) -> Result<Vec<Result<F::Record>>> {
        let mut offsets = Vec::new();
        let mut ranges = Vec::new();
        for run in runs {
            let first = offsets.len();
            let mut from_run = file.counts.offsets.iter_from(run.start - file.records.start);
            offsets.extend(from_run.by_ref().take((run.end - run.start) as usize));
            ranges.push(offsets[first]..from_run.next().unwrap_or(file.file.size));
        }
        if let Some(mut records) = self.shards.open_ranges(&file.file.path, &ranges)? {
            return offsets.iter().map(|&offset| self.take(file, &mut records, offset)).collect();
        }

        let mut found = Vec::new();
        for (run, range) in runs.iter().zip(ranges) {
            let mut cursor = self.cursor_at(file, run.start, range.start)?;
            for &offset in &offsets[found.len()..][..(run.end - run.start) as usize] {
                found.push(self.take(file, &mut cursor.records, offset)?);
            }
            cursor.next = run.end;
            if self.most_cursors == 0 {
                self.close(file, cursor, range.end)?;
            } else if cursor.next < end_of_block(file, run.end - 1) {
                cursor.end = end_of_block(file, run.end - 1);
                self.cursors.drain(..(self.cursors.len() + 1).saturating_sub(self.most_cursors));
                self.cursors.push(cursor);
            }
        }
        Ok(found)
    }

    /// The next record, which must start at `offset`.
    fn take(
        &self,
        file: &IndexedFile,
        records: &mut Records<F::Record>,
        offset: u64,
    ) -> Result<Result<F::Record>> {
        match next_record(records, file.file.size)? {
            Some((found, record)) if found == offset => Ok(record),
            _ => Err(self.index.miscounted(file)),
        }
    }

    /// A cursor whose next record is `record`, which starts at `offset`.
    fn cursor_at(
        &mut self,
        file: &IndexedFile,
        record: u64,
        offset: u64,
    ) -> Result<Cursor<F::Record>> {
        let cursors = self.cursors.iter().enumerate();
        let before = cursors.filter(|(_, cursor)| (cursor.next..cursor.end).contains(&record));
        let mut cursor = match before.max_by_key(|(_, cursor)| cursor.next) {
            Some((place, cursor)) if record - cursor.next <= self.most_passed => {
                self.cursors.remove(place)
            }
            _ => Cursor {
                // A format may give several records one offset.
                next: file.records.start + file.counts.offsets.count_below(offset),
                end: file.records.end,
                records: self.shards.open(&file.file.path, offset)?,
            },
        };
        let passed = file.counts.offsets.iter_from(cursor.next - file.records.start);
        for offset in passed.take((record - cursor.next) as usize) {
            drop(self.take(file, &mut cursor.records, offset)?);
        }
        Ok(cursor)
    }

    /// Records that cached counts lack would lie between the runs, and so go unnoticed. So now and
    /// then, this checks that the record after a run starts at `next_offset`.
    fn close(
        &mut self,
        file: &IndexedFile,
        mut cursor: Cursor<F::Record>,
        next_offset: u64,
    ) -> Result<()> {
        self.closed_runs += 1;
        if self.closed_runs.is_multiple_of(self.check_interval) {
            let next = next_record(&mut cursor.records, file.file.size)?;
            if next.map_or(file.file.size, |(offset, _)| offset) != next_offset {
                return Err(self.index.miscounted(file));
            }
        }
        Ok(())
    }
}

/// The number of the first record after `record` that is at a seek point, or the file's end.
fn end_of_block(file: &IndexedFile, record: u64) -> u64 {
    let points = file.counts.summary.seek_points.as_deref().unwrap_or_default();
    let next = points.partition_point(|point| file.records.start + point <= record);
    points.get(next).map_or(file.records.end, |point| file.records.start + point)
}
