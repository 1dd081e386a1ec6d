//! Compiled kernels and choices of them, kept on disk between runs.
//!
//! It only saves time. An entry that is missing, damaged or can't be written is made again.

use std::path::PathBuf;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// Holds the format's version: a file for each key, with a checksum on its first line.
const FOLDER: &str = "kernels-1";

fn path(key: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os("NILAS_CACHE").filter(|folder| !folder.is_empty());
    let folder = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("nilas")))?;
    Some(folder.join(FOLDER).join(format!("{:032x}", xxh3_128(key.as_bytes()))))
}

fn checksum(value: &str) -> String {
    format!("{:016x}", xxh3_64(value.as_bytes()))
}

/// `key` must hold all that the value depends on.
pub(super) fn read(key: &str) -> Option<String> {
    let text = std::fs::read_to_string(path(key)?).ok()?;
    let (sum, value) = text.split_once('\n')?;
    (sum == checksum(value)).then(|| value.to_owned())
}

pub(super) fn write(key: &str, value: &str) {
    let Some(path) = path(key) else { return };
    let written = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    if let Err(cause) =
        written.and_then(|()| std::fs::write(&path, format!("{}\n{value}", checksum(value))))
    {
        tracing::debug!(%cause, "can't write {}", path.display());
    }
}
