//! The files of a run's folder on this machine.

use std::collections::BTreeMap;
use std::fs::{File, Metadata, TryLockError};
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nilas_core::files::check_writable;
use nilas_core::{Error, Result};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

pub(crate) const RUN_FILE: &str = "run.json";
/// Holds files while they are uploaded or downloaded.
pub(crate) const SCRATCH: &str = ".mirror-scratch";

/// Whether a file or folder of this name is copied. Hidden ones belong to one machine, as locks,
/// unfinished writes and the mirror's own files do, and some hold secrets, as `.env` does.
pub(crate) fn is_mirrored(name: &str) -> bool {
    !name.starts_with('.')
}

pub(crate) fn has_checkpoint_extension(name: &str) -> bool {
    name.ends_with(".ckpt")
}

/// What changes when a file does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub len: u64,
    /// The time of the last change, in seconds and nanoseconds.
    modified: (i64, i64),
    inode: u64,
}

impl Version {
    pub fn of(file: &Metadata) -> Self {
        Self { len: file.len(), modified: (file.mtime(), file.mtime_nsec()), inode: file.ino() }
    }
}

/// Files by their paths within the folder.
pub(crate) type Files = BTreeMap<String, Version>;

/// Lists the files that are copied. It opens none of them.
pub(crate) fn scan(folder: &Path) -> Result<Files> {
    let mut files = Files::new();
    let entries = WalkDir::new(folder).min_depth(1).follow_links(true).into_iter();
    for entry in entries.filter_entry(|entry| is_mirrored(&entry.file_name().to_string_lossy())) {
        let found = entry.map(|entry| entry.into_path()).map_err(std::io::Error::from);
        let (metadata, path) = match found.and_then(|path| Ok((path.metadata()?, path))) {
            Ok(found) => found,
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            Err(cause) => return Err(Error::reading(folder, cause)),
        };
        if metadata.is_file() {
            let name = path.strip_prefix(folder).ok().and_then(Path::to_str);
            let name =
                name.ok_or_else(|| Error::reading(&path, "its name isn't UTF-8, as S3 needs"))?;
            files.insert(name.to_owned(), Version::of(&metadata));
        }
    }
    Ok(files)
}

/// Makes `to` a file that keeps the contents of `from`, even if that is then replaced or deleted.
pub(crate) fn link_or_copy(from: &Path, to: &Path) -> std::io::Result<()> {
    // A hard link to a relative symbolic link would point elsewhere.
    let from = from.canonicalize()?;
    std::fs::hard_link(&from, to).or_else(|_| std::fs::copy(&from, to).map(drop))
}

/// Whether the file at `whole` starts with all of the file at `start`, as a log does that has grown.
pub(crate) fn starts_with(whole: &Path, start: &Path) -> Result<bool> {
    let compare = || -> std::io::Result<bool> {
        let (mut whole, start) = (File::open(whole)?, File::open(start)?);
        if whole.metadata()?.len() < start.metadata()?.len() {
            return Ok(false);
        }
        let mut start = BufReader::with_capacity(1 << 20, start);
        let mut found = Vec::new();
        loop {
            let expected = start.fill_buf()?;
            found.resize(expected.len(), 0);
            whole.read_exact(&mut found)?;
            if expected.is_empty() || expected != found {
                return Ok(expected.is_empty());
            }
            start.consume(found.len());
        }
    };
    compare().map_err(|cause| Error::reading(whole, cause))
}

/// The right to download into a folder.
pub(crate) struct Locks {
    _download: File,
    folder: File,
}

impl Locks {
    /// Waits for any other download into `folder`. `None` if a fit is running there.
    pub fn take(folder: &Path) -> Result<Option<Self>> {
        /// A process that was just killed takes a moment to let go.
        const GRACE: Duration = Duration::from_secs(3);
        check_writable(folder)?;
        let open = |name: &str| {
            let path = folder.join(name);
            let file = File::options().create(true).append(true).open(&path);
            file.map_err(|cause| Error::writing(&path, cause))
        };
        let locks =
            Self { _download: open(".mirror-download.lock")?, folder: open(".mirror.lock")? };
        // A file system that has no locks gives other errors, and is used without them.
        let _ = locks._download.lock();
        let start = Instant::now();
        while let Err(TryLockError::WouldBlock) = locks.folder.try_lock() {
            if start.elapsed() > GRACE {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(Some(locks))
    }

    /// Returns the lock that a fit holds while it runs.
    pub fn end_download(self) -> File {
        self.folder
    }
}
