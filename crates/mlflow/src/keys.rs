//! Names that MLflow takes.

use xxhash_rust::xxh3::xxh3_64;

/// MLflow takes 250 characters, and a tag's name gets a prefix.
const MAX_KEY_BYTES: usize = 230;

/// `name`, if MLflow takes it as a key and as a path. Otherwise a likeness that ends in a hash, so
/// that no two names meet.
pub(crate) fn key(name: &str) -> String {
    let is_allowed = |letter: char| {
        letter.is_ascii_alphanumeric() || letter.is_alphabetic() || "_-. ".contains(letter)
    };
    let parts = name.split('/').map(|part| match part {
        _ if part.is_empty() || part == "." || part.starts_with("..") => "_".to_owned(),
        _ => part.replace(|letter| !is_allowed(letter), "_"),
    });
    let mut key = parts.collect::<Vec<_>>().join("/");
    if key != name || key.len() > MAX_KEY_BYTES {
        key.truncate(key.floor_char_boundary(MAX_KEY_BYTES - 9));
        key.push_str(&format!("-{:08x}", xxh3_64(name.as_bytes()) as u32));
    }
    key
}
