//! Text files with a record on each line.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nilas_core::{Error, Result};
use serde::de::IgnoredAny;

use super::compressed::{Copies, is_compressed, starts_alike};
use super::files::{ShardFiles, has_extension};
use super::format::{BadRecord, Records, Shards};

const EXTENSIONS: [&str; 4] = ["txt", "jsonl", "ndjson", "json"];
const MAX_LINE_BYTES: usize = 64 << 20;

/// UTF-8 files with a record on each line, such as JSON Lines. A line ends with LF, CRLF or CR, and
/// may have 64 MiB. Blank lines are passed over.
///
/// A file may be compressed, as `.gz` or `.zst`. It is then read through a copy in Nilas's cache
/// folder, which is compressed in pieces that can be read separately.
#[derive(Clone, Debug)]
pub struct TextLines {
    files: ShardFiles,
    copies: Arc<Copies>,
}

impl TextLines {
    /// The files at `paths`. A folder stands for the `.txt`, `.jsonl` and `.ndjson` files in it and
    /// its subfolders, compressed or not, and for the `.json` files that have a value on each line.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut files = ShardFiles::find_by(paths, &EXTENSIONS, is_text_shard)?;
        for file in files.0.iter_mut().filter(|file| is_compressed(&file.path)) {
            // Offsets count bytes of text, whose number isn't known before the file is read.
            file.size = u64::MAX;
        }
        Ok(Self { files, copies: Arc::default() })
    }

    fn read_ranges(&self, file: &Path, ranges: &[Range<u64>]) -> io::Result<Lines> {
        let read_at: ReadAt = if is_compressed(file) {
            let mut copy = self.copies.open(file)?;
            Box::new(move |buffer, offset| copy.read_at(buffer, offset))
        } else {
            let file = File::open(file)?;
            Box::new(move |buffer, offset| file.read_at(buffer, offset))
        };
        Ok(Lines::new(file, read_at, ranges))
    }
}

fn is_text_shard(path: &Path) -> bool {
    if is_compressed(path) {
        let unpacked = path.with_extension("");
        // Spark and Hadoop give their compressed text no other extension: `part-00000.gz`.
        let is_text = has_extension(&unpacked, &EXTENSIONS) || unpacked.extension().is_none();
        // An archive that was kept beside its unpacked file would give every record twice.
        is_text && !(has_extension(&unpacked, &EXTENSIONS) && starts_alike(path, &unpacked))
    } else if has_extension(path, &["json"]) {
        !is_one_json_document(path)
    } else {
        has_extension(path, &EXTENSIONS)
    }
}

/// Whether a file is like a data set's `dataset_info.json`, and not JSON Lines. One that can't be
/// read isn't, so that it is reported when its turn comes.
fn is_one_json_document(path: &Path) -> bool {
    let Ok(file) = File::open(path) else { return false };
    let mut lines = Lines::from_start(path, Box::new(file));
    let Some(Ok((_, first))) = lines.next() else { return false };
    let is_unfinished = serde_json::from_str::<IgnoredAny>(&first).is_err_and(|why| why.is_eof());
    is_unfinished || lines.next().is_none()
}

impl Shards for TextLines {
    type Record = String;

    fn files(&self) -> &ShardFiles {
        &self.files
    }

    fn open(&self, file: &Path, offset: u64) -> Result<Records<String>> {
        let lines = if offset == 0 && is_compressed(file) {
            self.copies.read_from_start(file).map(|text| Lines::from_start(file, text))
        } else {
            self.read_ranges(file, std::slice::from_ref(&(offset..u64::MAX)))
        };
        Ok(Box::new(lines.map_err(|cause| Error::reading(file, cause))?))
    }

    fn open_ranges(&self, file: &Path, ranges: &[Range<u64>]) -> Result<Option<Records<String>>> {
        let lines = self.read_ranges(file, ranges).map_err(|cause| Error::reading(file, cause))?;
        Ok(Some(Box::new(lines)))
    }
}

/// Fills the start of a buffer with the text at an offset, and returns how many bytes that took.
type ReadAt = Box<dyn FnMut(&mut [u8], u64) -> io::Result<usize>>;

/// The lines within some ranges of a file's bytes. Nothing outside the ranges is read.
struct Lines {
    path: PathBuf,
    read_at: ReadAt,
    /// The ranges after the current one, with the next one last.
    ranges: Vec<Range<u64>>,
    /// The part of the current range that comes after the buffer.
    unread: Range<u64>,
    buffer: Vec<u8>,
    /// Where the next line starts in the buffer.
    start: usize,
}

impl Lines {
    fn new(path: &Path, read_at: ReadAt, ranges: &[Range<u64>]) -> Self {
        let ranges = ranges.iter().rev().cloned().collect();
        Self { path: path.to_owned(), read_at, ranges, unread: 0..0, buffer: Vec::new(), start: 0 }
    }

    fn from_start(path: &Path, mut text: Box<dyn Read>) -> Self {
        let read_on: ReadAt = Box::new(move |buffer, _| text.read(buffer));
        Self { unread: 0..u64::MAX, ..Self::new(path, read_on, &[]) }
    }

    /// Adds more of the current range to the buffer, and tells whether there was any.
    fn fill(&mut self) -> io::Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let kept = self.buffer.len();
        let wanted = self.unread.end.saturating_sub(self.unread.start).min(32 << 10) as usize;
        if wanted == 0 {
            return Ok(false);
        }
        self.buffer.resize(kept + wanted, 0);
        let len = (self.read_at)(&mut self.buffer[kept..], self.unread.start)?;
        self.buffer.truncate(kept + len);
        self.unread.start += len as u64;
        Ok(len > 0)
    }

    /// The offset and the bytes of the next line. CRLF counts as two line ends.
    fn next_bytes(&mut self) -> io::Result<Option<(u64, &[u8])>> {
        let mut len = 0;
        loop {
            let rest = self.buffer.len() - self.start;
            let offset = self.unread.start - rest as u64;
            len += len_to_line_end(&self.buffer[self.start + len..]);
            if len > MAX_LINE_BYTES {
                let problem = format!("the line at byte {offset} is above the limit of 64 MiB");
                return Err(io::Error::other(problem));
            }
            if len == rest && self.fill()? {
                continue;
            }
            if rest > 0 {
                let start = self.start;
                self.start += rest.min(len + 1);
                return Ok(Some((offset, &self.buffer[start..start + len])));
            }
            let Some(range) = self.ranges.pop() else { return Ok(None) };
            self.unread = range;
        }
    }
}

/// The number of bytes before the first CR or LF, or else all of them.
fn len_to_line_end(bytes: &[u8]) -> usize {
    let is_end = |byte: &u8| matches!(byte, b'\n' | b'\r');
    // A fold with no early exit compiles to vector instructions.
    let has_none = |chunk: &&[u8; 32]| !chunk.iter().fold(false, |has, byte| has | is_end(byte));
    let clear = 32 * bytes.as_chunks::<32>().0.iter().take_while(has_none).count();
    bytes[clear..].iter().position(is_end).map_or(bytes.len(), |len| clear + len)
}

impl Iterator for Lines {
    type Item = Result<(u64, String)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (offset, bytes) = match self.next_bytes() {
                Ok(line) => line?,
                Err(cause) => return Some(Err(Error::reading(&self.path, cause))),
            };
            // UTF-16 of plain letters is valid UTF-8, with a zero byte for each.
            let has_zero = bytes.contains(&0);
            if let Some(text) = str::from_utf8(bytes).ok().filter(|_| !has_zero) {
                let text = text.trim_start_matches('\u{feff}');
                if text.trim().is_empty() {
                    continue;
                }
                return Some(Ok((offset, text.to_owned())));
            }
            let is_utf_16 = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff");
            return Some(Err(if offset == 0 && (has_zero || is_utf_16) {
                Error::reading(&self.path, "it isn't UTF-8 text, but UTF-16 or binary data")
            } else {
                let problem = if has_zero { "has a NUL byte" } else { "isn't UTF-8 text" };
                Error::reading(&self.path, format!("the line at byte {offset} {problem}"))
                    .with_source(BadRecord { offset })
            }));
        }
    }
}
