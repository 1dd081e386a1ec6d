//! Where each record of a stream is, and how many tokens it has.
//!
//! Records are numbered from 0 over all the files, in the order of the files.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use nilas_core::files::hash_file;
use nilas_core::{Error, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::ascending::Ascending;
use super::cache::Stamp;
use super::files::ShardFile;

/// What a pass over one file found.
pub(super) struct Counts {
    pub summary: Summary,
    pub offsets: Ascending,
    /// For each record, the file's tokens up to its end. It is empty unless the stream is packed.
    pub token_ends: Ascending,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub stamp: Stamp,
    /// The stamp of the executable that counted, if no other may use these counts.
    pub program: Option<Stamp>,
    /// A hash of the file's bytes.
    pub hash: u64,
    /// The records that can't be read or tokenized, by their numbers within the file.
    pub bad_records: Vec<u64>,
    pub first_failure: Option<String>,
    /// The numbers of the records at the format's seek points, if it has any.
    pub seek_points: Option<Vec<u64>>,
}

impl Counts {
    /// A line of JSON, followed by the bytes of the two lists.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (offsets, token_ends) = (self.offsets.bytes(), self.token_ends.bytes());
        let header = serde_json::to_vec(&(&self.summary, offsets.len()))?;
        Ok([&header[..], b"\n", offsets, token_ends].concat())
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let line_end = bytes.iter().position(|&byte| byte == b'\n')?;
        let (summary, len): (Summary, usize) = serde_json::from_slice(&bytes[..line_end]).ok()?;
        let (offsets, token_ends) = bytes[line_end + 1..].split_at_checked(len)?;
        let [offsets, token_ends] = [offsets, token_ends].map(Ascending::from_bytes);
        Some(Self { summary, offsets, token_ends })
    }
}

pub(super) struct IndexedFile {
    pub file: ShardFile,
    pub counts: Counts,
    /// The numbers of its records.
    pub records: Range<u64>,
    /// The tokens of the files before it.
    tokens_before: u64,
    /// The latest stamp with which it is known to have the contents that were counted.
    stamp: Mutex<Stamp>,
}

impl IndexedFile {
    /// Fails if its contents are no longer those that were counted. A mere `touch` does no harm.
    pub fn check_unchanged(&self) -> Result<()> {
        let path = &self.file.path;
        let failed = |cause| Error::reading(path, cause);
        let now = Stamp::of(path).map_err(failed)?;
        let mut known = self.stamp.lock().unwrap_or_else(PoisonError::into_inner);
        let is_same = now == *known
            || (now.bytes == known.bytes
                && hash_file(path, || ()).map_err(failed)? == self.counts.summary.hash);
        if !is_same {
            return Err(changed(&self.file));
        }
        *known = now;
        Ok(())
    }
}

pub(super) fn changed(file: &ShardFile) -> Error {
    Error::reading(&file.path, "it has changed since the stream was opened")
}

pub(super) struct Index {
    pub files: Vec<IndexedFile>,
    pub records: u64,
    pub tokens: u64,
    /// The numbers of the records that can't be read or tokenized, in order.
    pub bad_records: Vec<u64>,
    /// The files of the cache that hold its counts.
    cache_entries: Vec<PathBuf>,
}

impl Index {
    pub fn new(files: &[ShardFile], counts: Vec<Counts>, cache_entries: Vec<PathBuf>) -> Self {
        let mut index = Self {
            files: Vec::new(),
            records: 0,
            tokens: 0,
            bad_records: Vec::new(),
            cache_entries,
        };
        for (file, counts) in files.iter().cloned().zip(counts) {
            let records = index.records..index.records + counts.offsets.len();
            let tokens_before = index.tokens;
            index.records = records.end;
            index.tokens += counts.token_ends.last();
            let bad_records = counts.summary.bad_records.iter().map(|bad| records.start + bad);
            index.bad_records.extend(bad_records);
            let stamp = Mutex::new(counts.summary.stamp);
            index.files.push(IndexedFile { file, counts, records, tokens_before, stamp });
        }
        index
    }

    /// The file that has this record.
    pub fn file_of(&self, record: u64) -> &IndexedFile {
        &self.files[self.files.partition_point(|file| file.records.start <= record) - 1]
    }

    /// The tokens in a range of records.
    pub fn tokens_in(&self, records: Range<u64>) -> u64 {
        self.tokens_before(records.end) - self.tokens_before(records.start)
    }

    /// The tokens of each record, from this one to the end of its file.
    pub fn token_counts_from(&self, record: u64) -> impl Iterator<Item = u64> {
        let file = self.file_of(record);
        let mut start = self.tokens_before(record) - file.tokens_before;
        let ends = file.counts.token_ends.iter_from(record - file.records.start);
        ends.map(move |end| end - std::mem::replace(&mut start, end))
    }

    fn tokens_before(&self, record: u64) -> u64 {
        let file = self.file_of(record);
        let previous = (record - file.records.start).checked_sub(1);
        file.tokens_before + previous.and_then(|at| file.counts.token_ends.get(at)).unwrap_or(0)
    }

    pub fn bad_records_in(&self, records: Range<u64>) -> &[u64] {
        let [first, end] = [records.start, records.end]
            .map(|bound| self.bad_records.partition_point(|&bad| bad < bound));
        &self.bad_records[first..end]
    }

    /// Why the first bad record is bad.
    pub fn first_failure(&self) -> Option<&str> {
        self.files.iter().find_map(|file| file.counts.summary.first_failure.as_deref())
    }

    /// The records on which another setting of a format or a tokenizer is most likely to show. A
    /// filter leaves a wide gap after a record, or records without tokens. A limit on length changes
    /// the shortest or the longest ones, and a correction changes the bad ones.
    pub fn unusual_records(&self) -> impl Iterator<Item = u64> {
        let gaps = self.files.iter().flat_map(|file| {
            let offsets = &file.counts.offsets;
            // A compressed file's size isn't known.
            let end = Some(file.file.size).filter(|&size| size < u64::MAX);
            let gaps = offsets.iter_from(0).zip(offsets.iter_from(1).chain(end));
            gaps.map(|(start, next)| next - start).zip(file.records.clone())
        });
        let lengths =
            self.files.iter().filter(|file| !file.records.is_empty()).flat_map(|file| {
                self.token_counts_from(file.records.start).zip(file.records.clone())
            });
        let (mut longest, mut shortest, mut empty) = (None, None, None);
        for record @ (tokens, _) in lengths {
            longest = longest.max(Some(record));
            let least = if tokens == 0 { &mut empty } else { &mut shortest };
            *least = Some(least.map_or(record, |least| record.min(least)));
        }
        let extremes = [gaps.max(), longest, shortest, empty].into_iter().flatten();
        let bad = self.bad_records.first().into_iter().chain(self.bad_records.last());
        extremes.map(|(_, record)| record).chain(bad.copied())
    }

    /// The file that has the most before its first record, where a filter may have left records out.
    pub fn file_with_latest_start(&self) -> Option<&IndexedFile> {
        self.files.iter().max_by_key(|file| file.counts.offsets.get(0).unwrap_or(file.file.size))
    }

    /// Whether the format is slow to start reading at an arbitrary record.
    pub fn seeks_slowly(&self) -> bool {
        self.files.iter().any(|file| file.counts.summary.seek_points.is_some())
    }

    /// The ranges of records between seek points. None of them is empty.
    pub fn blocks(&self) -> Vec<Range<u64>> {
        let mut blocks = Vec::new();
        for file in &self.files {
            let points = file.counts.summary.seek_points.iter().flatten();
            let mut start = file.records.start;
            for end in points.map(|point| file.records.start + point).chain([file.records.end]) {
                if end > start {
                    blocks.push(start..end);
                    start = end;
                }
            }
        }
        blocks
    }

    pub fn mean_record_bytes(&self) -> u64 {
        let bytes: u64 = self.files.iter().map(|file| file.file.bytes).sum();
        (bytes / self.records.max(1)).max(1)
    }

    /// A hash of every byte of every file, and of how many records and tokens were made of them.
    pub fn contents(&self) -> u64 {
        let mut hash = Xxh3::new();
        let of_files = self.files.iter().map(|file| file.counts.summary.hash);
        for number in of_files.chain([self.records, self.tokens]) {
            hash.update(&number.to_le_bytes());
        }
        hash.digest()
    }

    /// Has the files counted again at the next start.
    pub fn discard_cached_counts(&self) {
        for entry in &self.cache_entries {
            let _ = std::fs::remove_file(entry);
        }
    }

    /// The error for a file that is unchanged, and yet doesn't give what was counted.
    pub fn miscounted(&self, file: &IndexedFile) -> Error {
        self.discard_cached_counts();
        Error::reading(
            &file.file.path,
            "its records or their tokens differ from those that were counted. If the format or \
             `tokenize` has changed, start the program again, and it will count them anew. Both \
             must give the same result each time",
        )
    }
}
