use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// Text as any editor saves it: UTF-8 or UTF-16, with any line ends. The result has no mark of its byte order.
pub fn read_text(path: &Path) -> Result<String> {
    const MAX_BYTES: u64 = 1 << 28;
    let mut bytes = Vec::new();
    let len = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    if len.map_err(|cause| Error::reading(path, cause))? as u64 == MAX_BYTES {
        return Err(Error::reading(path, "it is too long for a text file"));
    }
    let wide = |from_pair: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(
            bytes.as_chunks().0.iter().copied().map(from_pair),
        ))
    };
    let text = match bytes[..] {
        [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => wide(u16::from_be_bytes),
        // What isn't UTF-8 is taken as Latin-1, which older Windows editors come close to.
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|other| other.as_bytes().iter().copied().map(char::from).collect()),
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
