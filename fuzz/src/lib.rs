//! The readers' own sources, over a stand-in for `nilas-core`, so that fuzzing needn't build Burn.

#![allow(dead_code)]

extern crate self as nilas_core;

#[path = "../../crates/models/src/npy.rs"]
mod npy;
#[path = "../../crates/models/src/sea_ice"]
mod sea_ice {
    pub mod date;
    pub mod find;
    pub mod formats;
    mod geometry;
    pub mod names;
    mod options;
    mod projection;
    mod step;

    use {date::Date, options::DataOptions, step::Step};
}
#[path = "../../crates/core/src/files"]
mod files {
    mod text;
    pub use text::read_text;

    mod atomic {
        pub fn check_local(_: &std::path::Path) -> crate::Result<()> {
            Ok(())
        }
    }

    pub fn publish(path: &std::path::Path, fill: impl FnOnce(&std::path::Path) -> std::io::Result<()>) -> crate::Result<()> {
        Ok(fill(path)?)
    }
}

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct Error(String);
type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn invalid(message: impl Display) -> Self {
        Self(message.to_string())
    }

    fn reading(_: &Path, cause: impl Display) -> Self {
        Self::invalid(cause)
    }

    fn read_failed(_: &Path, cause: impl Display) -> Self {
        Self::invalid(cause)
    }

    fn context(self, _: impl Display) -> Self {
        self
    }

    fn with_source<T>(self, _: T) -> Self {
        self
    }

    fn writing(_: &Path, cause: impl Display) -> Self {
        Self::invalid(cause)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::invalid(cause)
    }
}

impl From<serde_json::Error> for Error {
    fn from(cause: serde_json::Error) -> Self {
        Self::invalid(cause)
    }
}

#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(nilas_core::Error::invalid(format!($($message)*)));
        }
    };
}

fn stored(ending: &str, bytes: &[u8]) -> PathBuf {
    let path = std::env::temp_dir().join(format!("nilas-fuzz-{}.{ending}", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    path
}

pub fn read_file(ending: &str, bytes: &[u8]) {
    read_path(&stored(ending, bytes));
}

/// The input has an array's description, its attributes and a chunk, with a zero byte after the first two.
pub fn read_zarr(bytes: &[u8]) {
    let mut parts = bytes.splitn(3, |byte| *byte == 0);
    let [description, attributes, chunk] = std::array::from_fn(|_| parts.next().unwrap_or_default());
    let root = std::env::temp_dir().join(format!("nilas-fuzz-{}.zarr", std::process::id()));
    std::fs::create_dir_all(root.join("ice/c/0/0")).unwrap();
    let _ = std::fs::remove_file(root.join("ice/zarr.json"));
    let name = if attributes.is_empty() { "ice/zarr.json" } else { "ice/.zarray" };
    let files = [(".zgroup", &b"{}"[..]), (name, description), ("ice/.zattrs", attributes), ("ice/0.0.0", chunk), ("ice/c/0/0/0", chunk)];
    for (name, bytes) in files {
        std::fs::write(root.join(name), bytes).unwrap();
    }
    read_path(&root);
}

fn read_path(path: &Path) {
    let Ok(file) = sea_ice::formats::Reader::open(path, &Default::default()) else { return };
    let cells = file.header.grid[0] * file.header.grid[1];
    if cells <= 1 << 20 {
        let _ = file.read(0, &mut vec![0.0; cells]);
        let _ = file.read(file.header.planes() - 1, &mut vec![0.0; cells]);
    }
}

pub fn read_text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (pattern, name) = text.split_once('\n').unwrap_or(("", &text));
    let patterns = sea_ice::find::Patterns { file: None, date: sea_ice::date::DatePattern::new(pattern).ok() };
    let _ = (text.parse::<sea_ice::date::Date>(), patterns.dated(PathBuf::new(), name));
    let _ = (sea_ice::names::Wildcard::new(pattern).map(|pattern| pattern.matches(name)), sea_ice::find::in_list(&stored("txt", bytes), patterns));
}
