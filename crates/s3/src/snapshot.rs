//! A run's folder at one moment.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use nilas_core::{Error, Result};
use walkdir::WalkDir;

pub(crate) const RUN_FILE: &str = "run.json";
const RESUME_FOLDER: &str = "checkpoints/resume/";

/// The number of a checkpoint to resume from, if `name` is one's.
pub(crate) fn resume_number(name: &str) -> Option<u64> {
    name.strip_prefix(RESUME_FOLDER)?.strip_suffix(".ckpt")?.parse().ok()
}

/// What changes when a file does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Version {
    pub len: u64,
    modified: SystemTime,
    inode: u64,
}

/// A file that is open, and so can still be read after the run has replaced or deleted it.
pub(crate) struct OpenFile {
    pub name: String,
    pub file: File,
    pub version: Version,
}

/// The folder's files, with the checkpoints to resume from last: each needs those before it.
pub(crate) fn take(folder: &Path) -> Result<Vec<OpenFile>> {
    let mut files = Vec::new();
    // Drafts and the lock are hidden files.
    let is_visible =
        |entry: &walkdir::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
    for entry in
        WalkDir::new(folder).min_depth(1).follow_links(true).into_iter().filter_entry(is_visible)
    {
        let opened =
            entry.map_err(std::io::Error::from).and_then(|entry| open(folder, entry.path()));
        match opened {
            Ok(file) => files.extend(file),
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::reading(folder, cause)),
        }
    }
    files.sort_by_key(|file| (resume_number(&file.name), file.name != RUN_FILE));
    Ok(files)
}

fn open(folder: &Path, path: &Path) -> std::io::Result<Option<OpenFile>> {
    if !path.metadata()?.is_file() {
        return Ok(None);
    }
    let name = path.strip_prefix(folder).ok().and_then(Path::to_str);
    let name =
        name.ok_or_else(|| std::io::Error::other(format!("{path:?} isn't UTF-8, as S3 needs")))?;
    let file = File::open(path)?;
    let facts = file.metadata()?;
    let version = Version { len: facts.len(), modified: facts.modified()?, inode: facts.ino() };
    Ok(Some(OpenFile { name: name.to_owned(), file, version }))
}
