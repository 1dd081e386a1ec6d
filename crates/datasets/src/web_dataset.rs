use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::ops::Range;
use std::path::{Path, PathBuf};

use nilas_core::{Error, Result};
use nilas_data::{Records, ShardFiles, Shards};

const BLOCK: u64 = 512;
const MAX_FILE_BYTES: u64 = 1 << 30;
/// For a file's headers, with a long name or extended attributes.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// WebDataset's shards: plain tars, in which neighbouring files whose names agree up to the first
/// dot make a sample. A file may have 1 GiB.
#[derive(Clone, Debug)]
pub struct WebDataset(ShardFiles);

/// The files of one sample of a [`WebDataset`].
#[derive(Clone, Debug)]
pub struct TarSample {
    key: String,
    files: BTreeMap<String, Vec<u8>>,
}

impl TarSample {
    /// The files' name, up to the first dot.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// What follows that dot in each name, in lower case.
    pub fn extensions(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// The file with this extension.
    pub fn bytes(&self, extension: &str) -> Result<&[u8]> {
        self.files.get(&extension.to_lowercase()).map(Vec::as_slice).ok_or_else(|| {
            Error::invalid(format!(
                "the sample {} has no {extension}, only {:?}; a sample's files must be neighbours in the tar",
                self.key,
                Vec::from_iter(self.extensions())
            ))
        })
    }

    /// The file with this extension, as UTF-8.
    pub fn text(&self, extension: &str) -> Result<&str> {
        let text = str::from_utf8(self.bytes(extension)?);
        let text =
            text.map_err(|_| Error::invalid(format!("{}.{extension} isn't UTF-8", self.key)))?;
        Ok(text.trim_start_matches('\u{feff}'))
    }

    /// The number that the file with this extension spells, as a `cls` does.
    pub fn integer(&self, extension: &str) -> Result<i64> {
        let number = self.text(extension)?.trim().parse();
        number
            .map_err(|_| Error::invalid(format!("{}.{extension} holds no whole number", self.key)))
    }
}

impl WebDataset {
    /// The tars at `paths`. A folder stands for the `.tar` files in it and its subfolders.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let checked = |path: &Path| {
            let len = path.metadata().map_err(|cause| Error::reading(path, cause))?.len();
            let extension = path.extension().unwrap_or_default();
            if ["gz", "tgz", "xz", "zst", "bz2"].iter().any(|known| extension == *known) {
                Err(Error::reading(
                    path,
                    "a stream can't seek in a compressed tar; unpack it to a .tar",
                ))
            } else if len == 0 || !len.is_multiple_of(BLOCK) {
                Err(Error::reading(path, "it is no tar, or was cut short"))
            } else {
                Ok(len)
            }
        };
        ShardFiles::find(paths, &["tar"])?.measured_by(checked).map(Self)
    }
}

impl Shards for WebDataset {
    type Record = TarSample;

    fn files(&self) -> &ShardFiles {
        &self.0
    }

    fn open(&self, file: &Path, offset: u64) -> Result<Records<TarSample>> {
        Ok(samples(file, offset..u64::MAX))
    }

    fn open_ranges(
        &self,
        file: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Option<Records<TarSample>>> {
        let (file, ranges) = (file.to_owned(), ranges.to_vec());
        Ok(Some(Box::new(ranges.into_iter().flat_map(move |range| samples(&file, range)))))
    }
}

/// The samples within a range of a tar's bytes, which starts where a sample does.
fn samples(path: &Path, range: Range<u64>) -> Records<TarSample> {
    match Tar::open(path, range) {
        Ok(mut tar) => Box::new(std::iter::from_fn(move || tar.sample().transpose())),
        Err(cause) => Box::new(std::iter::once(Err(Error::reading(path, cause)))),
    }
}

struct Member {
    offset: u64,
    key: String,
    extension: String,
    bytes: Vec<u8>,
}

struct Tar {
    path: PathBuf,
    reader: BufReader<Take<File>>,
    len: u64,
    /// The offset of the next header, where the reader is. `None` after the last.
    offset: Option<u64>,
    /// Nothing is read from this offset on.
    end: u64,
    /// The first file of the next sample.
    ahead: Option<Member>,
}

impl Tar {
    fn open(path: &Path, range: Range<u64>) -> io::Result<Self> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(range.start))?;
        Ok(Self {
            path: path.to_owned(),
            len: file.metadata()?.len(),
            reader: BufReader::new(file.take(range.end - range.start)),
            offset: Some(range.start),
            end: range.end,
            ahead: None,
        })
    }

    fn sample(&mut self) -> Result<Option<(u64, TarSample)>> {
        let first = match self.ahead.take() {
            Some(first) => Some(first),
            None => self.member()?,
        };
        let Some(Member { offset, key, extension, bytes }) = first else { return Ok(None) };
        let mut files = BTreeMap::from([(extension, bytes)]);
        while let Some(member) = self.member()? {
            if member.key != key {
                self.ahead = Some(member);
                break;
            }
            if files.insert(member.extension.clone(), member.bytes).is_some() {
                let problem = format!("it has {key}.{} twice", member.extension);
                return Err(Error::reading(&self.path, problem));
            }
        }
        Ok(Some((offset, TarSample { key, files })))
    }

    /// The next file that belongs to a sample.
    fn member(&mut self) -> Result<Option<Member>> {
        while let Some(offset) = self.offset.filter(|&offset| offset < self.end) {
            let entry = self.entry(offset).map_err(|cause| {
                Error::reading(&self.path, format!("the entry at byte {offset}: {cause}"))
            })?;
            let Some((name, bytes)) = entry else { continue };
            let base = name.rfind('/').map_or(0, |slash| slash + 1);
            // A name that starts with a dot is a hidden file, such as macOS adds.
            if let Some(dot) = name[base..].find('.').filter(|&dot| dot > 0) {
                let (key, extension) = (&name[..base + dot], &name[base + dot + 1..]);
                let (key, extension) = (key.to_owned(), extension.to_lowercase());
                return Ok(Some(Member { offset, key, extension, bytes }));
            }
        }
        Ok(None)
    }

    /// Goes past the entry at `offset`, and gives its name and contents if it is a file.
    fn entry(&mut self, offset: u64) -> io::Result<Option<(String, Vec<u8>)>> {
        let cut_short = || io::Error::other("the tar was cut short");
        if offset >= self.len {
            return Err(cut_short());
        }
        // An archive borrows its reader, so each entry gets its own.
        let mut archive = tar::Archive::new((&mut self.reader).take(MAX_HEADER_BYTES));
        let Some(entry) = archive.entries()?.next().transpose()? else {
            self.offset = None;
            return self.check_end().map(|()| None);
        };
        let (kind, size) = (entry.header().entry_type(), entry.size());
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        let start = offset + entry.raw_file_position();
        drop(entry);
        if !kind.is_file() && !kind.is_dir() && !kind.is_pax_global_extensions() {
            return Err(io::Error::other(format!("{name} is a link or another special file")));
        } else if size > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("{name} is above the limit of 1 GiB")));
        } else if start + size > self.len {
            return Err(cut_short());
        }
        let padded = size.next_multiple_of(BLOCK);
        let mut bytes = vec![0; padded as usize];
        self.reader.read_exact(&mut bytes)?;
        bytes.truncate(size as usize);
        self.offset = Some(start + padded);
        Ok(kind.is_file().then_some((name, bytes)))
    }

    /// Zeros end a tar. Data after them would be lost: a part of it was wiped, or tars were joined.
    fn check_end(&mut self) -> io::Result<()> {
        for byte in (&mut self.reader).bytes() {
            if byte? != 0 {
                return Err(io::Error::other("the tar ends here, and yet more data follows"));
            }
        }
        Ok(())
    }
}
