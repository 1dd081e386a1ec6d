//! Reads a Parquet file from any row, without decoding the pages before it.

use std::fmt;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use nilas_core::internal::guarded;
use nilas_core::{Error, Result};
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::column::reader::{ColumnReader, get_column_reader};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length, RowGroupReader, SerializedPageReader};
use parquet::record::Row;
use parquet::record::reader::{ReaderIter, RowIter, TreeBuilder};
use parquet::schema::types::Type;

/// The rows that are decoded ahead. They may be pictures, and many readers are open at once.
const ROWS_AHEAD: usize = 64;

/// A file whose footer has been parsed. It is opened anew for each page, so any number of readers
/// hold no file descriptor.
pub(crate) struct ParquetFile {
    path: PathBuf,
    len: u64,
    modified: SystemTime,
    footer: ParquetMetaData,
    /// The number of each row group's first row, and last the number of rows.
    group_starts: Vec<u64>,
}

/// Runs `read`. The Parquet reader panics on some damaged files.
fn reading<T>(path: &Path, read: impl FnOnce() -> ParquetResult<T>) -> Result<T> {
    guarded(|| read().map_err(Error::invalid)).map_err(|cause| Error::reading(path, cause))
}

impl ParquetFile {
    pub fn open(path: &Path) -> Result<Self> {
        reading(path, || {
            let file = File::open(path)?;
            let (len, modified) = (file.len(), file.metadata()?.modified()?);
            let footer = ParquetMetaDataReader::new().parse_and_finish(&file)?;
            let mut rows = 0_u64;
            let mut group_starts = vec![0];
            for group in footer.row_groups() {
                rows = rows.saturating_add(group.num_rows().try_into()?);
                group_starts.push(rows);
            }
            Ok(Self { path: path.to_owned(), len, modified, footer, group_starts })
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_unchanged(&self) -> bool {
        let now = self.path.metadata().and_then(|file| Ok((file.len(), file.modified()?)));
        now.is_ok_and(|now| now == (self.len, self.modified))
    }

    pub fn rows(&self) -> u64 {
        self.group_starts[self.group_starts.len() - 1]
    }

    pub fn group_starts(&self) -> &[u64] {
        &self.group_starts
    }

    /// The rows from number `first` on.
    pub fn rows_from(self: Arc<Self>, first: u64) -> impl Iterator<Item = Result<Row>> {
        // The reader of the current row group, and the row at which that ends.
        let mut group: Option<(ReaderIter, u64)> = None;
        (first..self.rows()).map(move |row| {
            reading(&self.path, || {
                let (rows, _) = match &mut group {
                    Some(current) if row < current.1 => current,
                    ended => ended.insert(self.read_group_from(row)?),
                };
                rows.next().unwrap_or_else(|| Err(too_few_rows()))
            })
        })
    }

    fn read_group_from(self: &Arc<Self>, row: u64) -> ParquetResult<(ReaderIter, u64)> {
        let number = self.group_starts.partition_point(|&start| start <= row) - 1;
        let metadata = self.footer.row_group(number);
        let skipped_rows = (row - self.group_starts[number]) as usize;
        let group = RowGroupFrom { file: self, metadata, skipped_rows };
        let tree = TreeBuilder::new().with_batch_size(ROWS_AHEAD);
        Ok((tree.as_iter(metadata.schema_descr_ptr(), &group)?, self.group_starts[number + 1]))
    }
}

fn too_few_rows() -> ParquetError {
    ParquetError::EOF("a row group has fewer rows than the footer says".into())
}

impl fmt::Debug for ParquetFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ParquetFile").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Length for ParquetFile {
    fn len(&self) -> u64 {
        self.len
    }
}

impl ChunkReader for ParquetFile {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> ParquetResult<BufReader<File>> {
        // This reads a page's header, which is mostly much smaller than the default buffer.
        let file = File::open(&self.path)?.get_read(start)?.into_inner();
        Ok(BufReader::with_capacity(512, file))
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<bytes::Bytes> {
        File::open(&self.path)?.get_bytes(start, length)
    }
}

/// A row group whose columns start after some of its rows.
struct RowGroupFrom<'a> {
    file: &'a Arc<ParquetFile>,
    metadata: &'a RowGroupMetaData,
    skipped_rows: usize,
}

impl RowGroupReader for RowGroupFrom<'_> {
    fn metadata(&self) -> &RowGroupMetaData {
        self.metadata
    }

    fn num_columns(&self) -> usize {
        self.metadata.num_columns()
    }

    fn get_column_page_reader(&self, column: usize) -> ParquetResult<Box<dyn PageReader>> {
        let (file, rows) = (Arc::clone(self.file), self.metadata.num_rows().try_into()?);
        Ok(Box::new(SerializedPageReader::new(file, self.metadata.column(column), rows, None)?))
    }

    fn get_column_reader(&self, column: usize) -> ParquetResult<ColumnReader> {
        let descriptor = self.metadata.schema_descr().column(column);
        let mut reader = get_column_reader(descriptor, self.get_column_page_reader(column)?);
        let rows = self.skipped_rows;
        let skipped = match &mut reader {
            ColumnReader::BoolColumnReader(reader) => reader.skip_records(rows),
            ColumnReader::Int32ColumnReader(reader) => reader.skip_records(rows),
            ColumnReader::Int64ColumnReader(reader) => reader.skip_records(rows),
            ColumnReader::Int96ColumnReader(reader) => reader.skip_records(rows),
            ColumnReader::FloatColumnReader(reader) => reader.skip_records(rows),
            ColumnReader::DoubleColumnReader(reader) => reader.skip_records(rows),
            ColumnReader::ByteArrayColumnReader(reader) => reader.skip_records(rows),
            ColumnReader::FixedLenByteArrayColumnReader(reader) => reader.skip_records(rows),
        }?;
        if skipped == rows { Ok(reader) } else { Err(too_few_rows()) }
    }

    fn get_column_bloom_filter(&self, _: usize) -> Option<&Sbbf> {
        None
    }

    fn get_row_iter(&self, projection: Option<Type>) -> ParquetResult<RowIter<'_>> {
        RowIter::from_row_group(projection, self)
    }
}
