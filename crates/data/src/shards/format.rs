//! What a file format must do to be streamed.

use std::error::Error as _;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use nilas_core::{Error, Result};

use super::files::ShardFiles;

/// A shard's records, each with its offset.
pub type Records<R> = Box<dyn Iterator<Item = Result<(u64, R)>>>;

pub(super) type Tokenize<R> = Arc<dyn Fn(R) -> Result<Vec<u32>> + Send + Sync>;

/// Files of records that can be read from the middle, for a [`ShardLoader`](crate::ShardLoader).
///
/// Offsets and sizes are in a unit of the format's choosing, such as bytes or rows. A file must
/// give the same records each time that it is read, in the order of their offsets.
pub trait Shards: Send + Sync + 'static {
    /// What is read, before it is decoded on a worker.
    type Record: Send + 'static;

    /// Each shard's file and size.
    fn files(&self) -> &ShardFiles;

    /// The offset of the first record of `file` that starts at or after `offset`. The loader asks
    /// only about offset 0, so only a format with a header needs this.
    fn align(&self, file: &Path, offset: u64) -> Result<u64> {
        let _ = file;
        Ok(offset)
    }

    /// The records of `file`, from the one that starts at `offset`.
    fn open(&self, file: &Path, offset: u64) -> Result<Records<Self::Record>>;

    /// The offsets at which [`open`](Self::open) is fast, if it is slow elsewhere: the starts of
    /// Parquet's row groups, or just 0 for a file that is always read from its start.
    ///
    /// By default a shuffling loader opens a file again for every few records. With seek points,
    /// each of its parts keeps up to 16 readers open, and takes records from them in turn.
    fn seek_points(&self, file: &Path) -> Result<Option<Vec<u64>>> {
        let _ = file;
        Ok(None)
    }

    /// The records that start within these ascending ranges of offsets, if the format has a faster
    /// way to read them than to `open` each range. A range runs from one record to another, or to
    /// the file's size.
    #[doc(hidden)]
    fn open_ranges(
        &self,
        file: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Option<Records<Self::Record>>> {
        let _ = (file, ranges);
        Ok(None)
    }

    /// Names a record in an error.
    fn describe(&self, file: &Path, offset: u64) -> String {
        format!("{}, byte {offset}", file.display())
    }
}

/// The source of an error that spoils only one record, so that the file can be read further.
#[derive(Debug)]
pub(super) struct BadRecord {
    pub offset: u64,
}

impl fmt::Display for BadRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the record at offset {} is bad", self.offset)
    }
}

impl std::error::Error for BadRecord {}

/// The next record that starts below `size`, with its offset. The inner error is a bad record's.
pub(super) fn next_record<R>(
    records: &mut Records<R>,
    size: u64,
) -> Result<Option<(u64, Result<R>)>> {
    let (offset, record) = match records.next() {
        None => return Ok(None),
        Some(Ok((offset, record))) => (offset, Ok(record)),
        Some(Err(error)) => match error.source().and_then(|source| source.downcast_ref()) {
            Some(&BadRecord { offset }) => (offset, Err(Error::invalid(error))),
            None => return Err(error),
        },
    };
    Ok(if offset < size { Some((offset, record)) } else { None })
}
