//! Compiled kernels and choices of them, kept on disk between runs.
//!
//! It only saves time. An entry that is missing, damaged or can't be written is made again.

use std::path::PathBuf;

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// Holds the format's version: a file for each key, with a checksum on its first line.
const FOLDER: &str = "kernels-1";

pub(super) fn root() -> Option<PathBuf> {
    let chosen = std::env::var_os("NILAS_CACHE").filter(|folder| !folder.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("nilas")))
}

fn path(key: &str) -> Option<PathBuf> {
    Some(root()?.join(FOLDER).join(format!("{:032x}", xxh3_128(key.as_bytes()))))
}

fn checksum_line(value: &[u8]) -> Vec<u8> {
    format!("{:016x}\n", xxh3_64(value)).into()
}

/// `key` must hold all that the value depends on.
pub(super) fn read(key: &str) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path(key)?).ok()?;
    let (line, value) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n')? + 1);
    (line == checksum_line(value)).then(|| value.to_owned())
}

pub(super) fn read_text(key: &str) -> Option<String> {
    String::from_utf8(read(key)?).ok()
}

pub(super) fn write(key: &str, value: &[u8]) {
    let Some(path) = path(key) else { return };
    let written = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    if let Err(cause) =
        written.and_then(|()| std::fs::write(&path, [&checksum_line(value), value].concat()))
    {
        tracing::debug!(%cause, "can't write {}", path.display());
    }
}
