//! Keeps what has been learned of a stream's files from one start of a program to the next.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// The cache's folder, if it can be made. Its name has the version of the formats in it.
pub(super) fn folder() -> Option<PathBuf> {
    let root = match std::env::var_os("NILAS_CACHE").filter(|root| !root.is_empty()) {
        Some(root) => PathBuf::from(root),
        None => dirs::cache_dir()?.join("nilas"),
    };
    let folder = std::path::absolute(root.join("streams-1")).ok()?;
    std::fs::create_dir_all(&folder).ok()?;
    Some(folder)
}

/// A file's length and times, which change whenever its contents do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub bytes: u64,
    modified: (i64, i64),
    /// Unlike `modified`, no program can set this one back.
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(path: &Path) -> io::Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self {
            bytes: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }

    /// Waits until the file system's clock has moved on, if the file was written just now. A write
    /// within the same tick would leave the stamp as it is.
    pub fn wait_for_next_tick(self) {
        let (seconds, nanoseconds) = self.changed;
        let tick = Duration::from_millis(if nanoseconds == 0 { 1020 } else { 20 });
        let changed = Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        if let Some(age) = now.checked_sub(changed) {
            std::thread::sleep(tick.saturating_sub(age));
        }
    }
}

/// A file of the cache, which this process has locked. The cache only saves time, so an entry that
/// can't be opened, locked or written acts as an empty one.
pub(super) struct Entry(Option<File>);

impl Entry {
    /// Returns `None` while another process holds the entry.
    pub fn try_lock(path: Option<&Path>) -> Option<Self> {
        let open = |path: &Path| {
            let mut options = File::options();
            options.read(true).write(true).create(true).truncate(false);
            options.open(path).or_else(|_| File::open(path)).ok()
        };
        let file = path.and_then(open);
        match file.as_ref().map(File::try_lock) {
            Some(Err(TryLockError::WouldBlock)) => None,
            _ => Some(Self(file)),
        }
    }

    /// What was written to it, if that is whole.
    pub fn read(&mut self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0.as_mut()?.read_to_end(&mut bytes).ok()?;
        let checksum = bytes.split_off(bytes.len().checked_sub(8)?);
        if checksum != xxh3_64(&bytes).to_le_bytes() {
            return None;
        }
        Some(bytes)
    }

    pub fn write(self, bytes: &[u8]) {
        let write = |mut file: File| {
            file.set_len(0)?;
            file.rewind()?;
            file.write_all(bytes)?;
            file.write_all(&xxh3_64(bytes).to_le_bytes())
        };
        let _ = self.0.map(write);
    }
}
