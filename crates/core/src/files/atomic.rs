//! Writes that leave a file whole or absent.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::base::notice::warn;
use crate::{Error, Result, ensure};

const DRAFTS: &str = ".partial-";

/// Writes `bytes` beside `path`, syncs them and renames them into place. Missing folders are made.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    publish(path, |draft| File::create(draft)?.write_all(bytes))
}

/// Fails for a URL, which the system would take for a relative path.
pub fn check_local(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    // A URL that was joined to a folder, or tidied, has lost one of its slashes.
    let scheme = text.split_once("://").or(text.split_once(":/").filter(|_| path.is_relative()));
    let is_scheme = |name: &str| {
        name.starts_with(|letter: char| letter.is_ascii_alphabetic())
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter))
    };
    let name = scheme.and_then(|(before, _)| before.rsplit('/').next());
    ensure!(!name.is_some_and(is_scheme), "{text} is a URL, and Nilas takes only local paths");
    Ok(())
}

/// Adds to a file, which is made if it is missing. After a failure, the file is as it was.
pub(crate) fn append(path: &Path, bytes: &[u8]) -> Result<()> {
    let attempt = || {
        let mut file = File::options().create(true).append(true).open(path)?;
        let len = file.metadata()?.len();
        file.write_all(bytes).inspect_err(|_| drop(file.set_len(len)))
    };
    attempt().map_err(|cause| Error::write_failed(path, cause))
}

/// Checks that files can be made in `folder`, which is made if it is missing.
pub fn check_writable(folder: &Path) -> Result<()> {
    check_local(folder)?;
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).map_err(|cause| {
        Error::invalid(format!("can't write in {}: {cause}", folder.display())).with_source(cause)
    })
}

/// Has `fill` make a file beside `path`, then syncs it and renames it into place.
pub fn publish(path: &Path, fill: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    check_local(path)?;
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let attempt = || {
        std::fs::create_dir_all(folder)?;
        // A folder of its own lets `fill` make the file with the user's usual permissions.
        let drafts = tempfile::Builder::new().prefix(DRAFTS).tempdir_in(folder)?;
        let draft = drafts.path().join("draft");
        fill(&draft)?;
        File::open(&draft)?.sync_all()?;
        std::fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    attempt().map_err(|cause| Error::write_failed(path, cause))
}

/// Removes a file that is no longer wanted. Failing to is no reason to end a run.
pub(crate) fn remove(path: &Path) {
    match std::fs::remove_file(path) {
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
            warn(format!("can't remove {}: {cause}", path.display()));
        }
        _ => {}
    }
}

/// Removes what a process that was killed had begun to write in `folder`.
pub(crate) fn remove_drafts(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFTS) {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}

/// A log's length, once all of it is on disk; 0 if it isn't there.
pub(crate) fn synced_len(path: &Path) -> Result<u64> {
    let file = match File::options().append(true).open(path) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(0),
        file => file.map_err(|cause| Error::write_failed(path, cause))?,
    };
    let len = file.sync_data().and_then(|()| file.metadata()).map(|metadata| metadata.len());
    len.map_err(|cause| Error::write_failed(path, cause))
}

/// Cuts a log that is longer than `len`.
pub(crate) fn shorten(path: &Path, len: u64) -> Result<()> {
    if synced_len(path)? <= len {
        return Ok(());
    }
    File::options()
        .write(true)
        .open(path)
        .and_then(|file| file.set_len(len))
        .map_err(|cause| Error::write_failed(path, cause))
}
