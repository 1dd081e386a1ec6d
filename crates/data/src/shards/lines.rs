use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use nilas_core::{Error, Result};

use super::format::{Records, ShardFiles, Shards};

const MAX_LINE_BYTES: u64 = 64 << 20;

/// UTF-8 files with a record on each line, such as JSON Lines. Blank lines are passed over, and a
/// line may have 64 MiB.
#[derive(Clone, Debug)]
pub struct TextLines(ShardFiles);

impl TextLines {
    /// The files at `paths`. A folder stands for its `.txt` and `.jsonl` files.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        ShardFiles::find(paths, &["txt", "jsonl"]).map(Self)
    }
}

impl Shards for TextLines {
    type Record = String;

    fn files(&self) -> &ShardFiles {
        &self.0
    }

    fn align(&self, file: &Path, offset: u64) -> Result<u64> {
        let Some(before) = offset.checked_sub(1) else { return Ok(0) };
        let mut lines = Lines::open(file, before)?;
        lines.bytes()?;
        Ok(lines.offset)
    }

    fn open(&self, file: &Path, offset: u64) -> Result<Records<String>> {
        let mut lines = Lines::open(file, offset)?;
        Ok(Box::new(std::iter::from_fn(move || lines.text().transpose())))
    }
}

struct Lines {
    path: PathBuf,
    reader: BufReader<File>,
    offset: u64,
}

impl Lines {
    fn open(path: &Path, offset: u64) -> Result<Self> {
        let mut file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
        file.seek(SeekFrom::Start(offset)).map_err(|cause| Error::reading(path, cause))?;
        Ok(Self { path: path.to_owned(), reader: BufReader::with_capacity(1 << 16, file), offset })
    }

    /// Up to the next line's start. Empty at the file's end.
    fn bytes(&mut self) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        let read = (&mut self.reader).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line);
        if read.map_err(|cause| Error::reading(&self.path, cause))? as u64 > MAX_LINE_BYTES {
            let problem = format!("the line at byte {} is above the limit of 64 MiB", self.offset);
            return Err(Error::reading(&self.path, problem));
        }
        self.offset += line.len() as u64;
        Ok(line)
    }

    fn text(&mut self) -> Result<Option<(u64, String)>> {
        loop {
            let offset = self.offset;
            let bytes = self.bytes()?;
            if bytes.is_empty() {
                return Ok(None);
            }
            let refuse = |problem: &str| {
                Error::reading(&self.path, format!("the line at byte {offset} {problem}"))
            };
            // UTF-16 of plain letters is valid UTF-8, with a zero byte for each.
            let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
            let text = text.ok_or_else(|| refuse("isn't UTF-8 text"))?;
            let text = text.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']);
            if !text.trim().is_empty() {
                return Ok(Some((offset, text.to_owned())));
            }
        }
    }
}
