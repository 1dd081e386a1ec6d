//! Reads gzip and Zstandard files from the middle.
//!
//! Neither format allows that, so the first pass over a file leaves a copy in the cache that is
//! compressed in small, independent frames. The frames are followed by a table of their offsets,
//! then that table's own offset, and last a hash of the original's stamp.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use flate2::read::MultiGzDecoder;
use tempfile::{NamedTempFile, TempDir};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::CParameter;

use super::cache::{self, Stamp};
use super::files::has_extension;

/// The bytes of text in each frame but the last.
const FRAME: usize = 16 << 10;

pub(super) fn is_compressed(path: &Path) -> bool {
    has_extension(path, &["gz", "zst", "zstd"])
}

/// A file's text, from its start.
fn decompress(path: &Path) -> io::Result<Box<dyn Read>> {
    let file = File::open(path)?;
    if has_extension(path, &["gz"]) {
        return Ok(Box::new(MultiGzDecoder::new(file)));
    }
    let mut decoder = zstd::Decoder::new(file)?;
    // Large dumps are often made with `zstd --long=31`.
    decoder.window_log_max(31)?;
    Ok(Box::new(decoder))
}

/// Whether a compressed file and a plain one have the same first mebibyte of text.
pub(super) fn starts_alike(compressed: &Path, plain: &Path) -> bool {
    fn start(text: impl Read) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        text.take(1 << 20).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
    let Ok(plain) = File::open(plain).and_then(start) else { return false };
    decompress(compressed).and_then(start).is_ok_and(|unpacked| unpacked == plain)
}

/// The seekable copies of a stream's compressed files.
#[derive(Debug, Default)]
pub(super) struct Copies {
    cache: OnceLock<Option<PathBuf>>,
    /// This stands in for a cache that can't be written.
    temporary: OnceLock<TempDir>,
}

impl Copies {
    /// The text of `original` from its start. Reading it to its end makes the copy, if there is none.
    pub fn read_from_start(&self, original: &Path) -> io::Result<Box<dyn Read>> {
        let (path, stamp) = self.locate(original)?;
        let text = decompress(original)?;
        if SeekableCopy::open(&path, stamp).is_ok() {
            return Ok(text);
        }
        let writer = CopyWriter::new(path, stamp).map_err(no_room)?;
        Ok(Box::new(Copying { text, writer: Some(writer) }))
    }

    pub fn open(&self, original: &Path) -> io::Result<SeekableCopy> {
        let (path, stamp) = self.locate(original)?;
        SeekableCopy::open(&path, stamp).or_else(|_| {
            io::copy(&mut self.read_from_start(original)?, &mut io::sink())?;
            SeekableCopy::open(&path, stamp)
        })
    }

    /// The path of a file's copy, and the hash that a valid copy ends with.
    fn locate(&self, original: &Path) -> io::Result<(PathBuf, u64)> {
        let stamp = xxh3_64(&serde_json::to_vec(&Stamp::of(original)?)?);
        let key = xxh3_128(std::path::absolute(original)?.as_os_str().as_encoded_bytes());
        let writable = || cache::folder().filter(|folder| tempfile::tempfile_in(folder).is_ok());
        let folder = match (self.cache.get_or_init(writable), self.temporary.get()) {
            (Some(folder), _) => folder.as_path(),
            (None, Some(folder)) => folder.path(),
            (None, None) => {
                let folder = TempDir::new().map_err(no_room)?;
                self.temporary.get_or_init(|| folder).path()
            }
        };
        Ok((folder.join(format!("{key:032x}.frames")), stamp))
    }
}

fn no_room(cause: io::Error) -> io::Error {
    io::Error::other(format!(
        "a compressed file is read through a copy in the cache, which can't be written ({cause}); \
         set NILAS_CACHE to a folder with room for it"
    ))
}

/// Passes text on, and writes it to a copy as well.
struct Copying {
    text: Box<dyn Read>,
    writer: Option<CopyWriter>,
}

impl Read for Copying {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.text.read(buffer)?;
        if let Some(writer) = self.writer.take_if(|_| len == 0 && !buffer.is_empty()) {
            writer.finish().map_err(no_room)?;
        } else if let Some(writer) = &mut self.writer {
            writer.write(&buffer[..len]).map_err(no_room)?;
        }
        Ok(len)
    }
}

struct CopyWriter {
    path: PathBuf,
    stamp: u64,
    file: BufWriter<NamedTempFile>,
    compressor: Compressor<'static>,
    /// The text of the next frame.
    text: Vec<u8>,
    /// The offset of each frame that has been written.
    table: Vec<u64>,
    written: u64,
}

impl CopyWriter {
    fn new(path: PathBuf, stamp: u64) -> io::Result<Self> {
        let file = BufWriter::new(NamedTempFile::new_in(path.parent().unwrap_or(&path))?);
        let mut compressor = Compressor::new(1)?;
        compressor.set_parameter(CParameter::ChecksumFlag(true))?;
        Ok(Self { path, stamp, file, compressor, text: Vec::new(), table: Vec::new(), written: 0 })
    }

    fn write(&mut self, mut text: &[u8]) -> io::Result<()> {
        while !text.is_empty() {
            let (fitting, rest) = text.split_at(text.len().min(FRAME - self.text.len()));
            self.text.extend_from_slice(fitting);
            if self.text.len() == FRAME {
                self.end_frame()?;
            }
            text = rest;
        }
        Ok(())
    }

    fn end_frame(&mut self) -> io::Result<()> {
        let frame = self.compressor.compress(&self.text)?;
        self.table.push(self.written);
        self.written += frame.len() as u64;
        self.text.clear();
        self.file.write_all(&frame)
    }

    fn finish(mut self) -> io::Result<()> {
        self.end_frame()?;
        for number in self.table.iter().chain([&self.written, &self.stamp]) {
            self.file.write_all(&number.to_le_bytes())?;
        }
        self.file.into_inner()?.persist(self.path)?;
        Ok(())
    }
}

pub(super) struct SeekableCopy {
    path: PathBuf,
    file: File,
    table_offset: u64,
    frames: u64,
    decompressor: Decompressor<'static>,
    /// The number and the text of the frame that was read last.
    latest: Option<(u64, Vec<u8>)>,
}

impl SeekableCopy {
    fn open(path: &Path, stamp: u64) -> io::Result<Self> {
        let file = File::open(path)?;
        let table_end = file.metadata()?.len().saturating_sub(16);
        let [table_offset, found] = read_pair(&file, table_end)?;
        if found != stamp || table_offset > table_end {
            return Err(io::Error::other("it changed while it was read"));
        }
        let frames = (table_end - table_offset) / 8;
        let decompressor = Decompressor::new()?;
        Ok(Self { path: path.to_owned(), file, table_offset, frames, decompressor, latest: None })
    }

    /// Reads some of the text at `offset`, and returns how much. That is 0 only at the text's end.
    pub fn read_at(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let number = offset / FRAME as u64;
        if number >= self.frames {
            return Ok(0);
        }
        let text = match self.latest.take() {
            Some((latest, text)) if latest == number => text,
            _ => self.read_frame(number).map_err(|cause| {
                io::Error::other(format!(
                    "its copy {} is damaged ({cause}); delete that, and it will be made again",
                    self.path.display()
                ))
            })?,
        };
        let len = text.get((offset % FRAME as u64) as usize..).unwrap_or_default().read(buffer);
        self.latest = Some((number, text));
        len
    }

    fn read_frame(&mut self, number: u64) -> io::Result<Vec<u8>> {
        let [start, end] = read_pair(&self.file, self.table_offset + 8 * number)?;
        let mut frame = vec![0; end.saturating_sub(start).min(2 * FRAME as u64) as usize];
        self.file.read_exact_at(&mut frame, start)?;
        self.decompressor.decompress(&frame, FRAME)
    }
}

fn read_pair(file: &File, offset: u64) -> io::Result<[u64; 2]> {
    let mut bytes = [[0; 8]; 2];
    file.read_exact_at(bytes.as_flattened_mut(), offset)?;
    Ok(bytes.map(u64::from_le_bytes))
}
