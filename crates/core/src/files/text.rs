use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::atomic::check_local;
use crate::{Error, Result};

const MAX_BYTES: u64 = 1 << 28;

/// The text of a file in UTF-8, or in UTF-16 with a byte order mark. The result has no mark, and
/// its lines end in `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    check_local(path)?;
    let mut bytes = Vec::new();
    let len = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    if len.map_err(|cause| Error::read_failed(path, cause))? as u64 == MAX_BYTES {
        return Err(Error::reading(path, "it is too long for a text file"));
    }
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(&bytes);
    // Files that were joined have a mark where each began.
    let text = text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n");
    // No text holds NUL, and UTF-16 without its mark would otherwise pass for UTF-8.
    let is_bad = |letter| letter == '\0' || (has_errors && letter == char::REPLACEMENT_CHARACTER);
    match text.lines().position(|line| line.contains(is_bad)) {
        None => Ok(text),
        Some(index) => Err(Error::reading(
            path,
            format!("line {} isn't {} text; save the file as UTF-8", index + 1, encoding.name()),
        )),
    }
}
