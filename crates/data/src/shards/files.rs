//! Finds the files of a stream.

use std::path::{Path, PathBuf};

use nilas_core::internal::warn;
use nilas_core::{Error, Result, ensure};
use walkdir::{DirEntry, WalkDir};

/// The extensions that a compressor adds to a file's name.
const COMPRESSORS: [&str; 9] = ["gz", "zst", "zstd", "xz", "bz2", "lz4", "br", "zip", "7z"];

/// The files of a stream, each with its size.
#[derive(Clone, Debug)]
pub struct ShardFiles(pub(super) Vec<ShardFile>);

#[derive(Clone, Debug)]
pub(super) struct ShardFile {
    pub path: PathBuf,
    /// The end of its records' offsets, in the format's unit.
    pub size: u64,
    /// Its length when it was found.
    pub bytes: u64,
}

impl ShardFiles {
    /// The files at `paths`, with their sizes in bytes.
    ///
    /// A folder stands for the files in it and its subfolders that have one of the `extensions`,
    /// sorted by path. Such a file that has been compressed is an error. Any other file is left
    /// out with a warning, unless it is hidden.
    pub fn find(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        extensions: &[&str],
    ) -> Result<Self> {
        Self::find_by(paths, extensions, |path| has_extension(path, extensions))
    }

    /// As [`find`](Self::find), for the files of a folder that `is_shard` accepts.
    pub(super) fn find_by(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        extensions: &[&str],
        is_shard: impl Fn(&Path) -> bool,
    ) -> Result<Self> {
        let mut found = Vec::new();
        for path in paths {
            match path.as_ref() {
                folder if folder.is_dir() => found.extend(files_in(folder, extensions, &is_shard)?),
                file => found.push(file.to_owned()),
            }
        }
        ensure!(!found.is_empty(), "a stream needs at least one file");
        let mut files = Vec::new();
        for path in found {
            let metadata = path.metadata().map_err(|cause| Error::reading(&path, cause))?;
            if !metadata.is_file() {
                return Err(Error::reading(&path, "it is no regular file, and a stream seeks"));
            }
            files.push(ShardFile { path, size: metadata.len(), bytes: metadata.len() });
        }
        Ok(Self(files))
    }

    /// The same files, with sizes in another unit.
    pub fn measured_by(mut self, size: impl Fn(&Path) -> Result<u64>) -> Result<Self> {
        for file in &mut self.0 {
            file.size = size(&file.path)?;
        }
        Ok(self)
    }

    /// Describes the files in a way that stays the same wherever they are moved to.
    pub(super) fn identity(&self) -> String {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for file in &self.0 {
            hash.update(file.path.file_name().unwrap_or_default().as_encoded_bytes());
            hash.update(&file.size.to_le_bytes());
        }
        format!("{} shards ({:016x})", self.0.len(), hash.digest())
    }
}

pub(super) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    extensions.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// The path that a compressed file would be unpacked to.
fn unpacked_path(path: &Path) -> Option<PathBuf> {
    if has_extension(path, &["tgz"]) {
        Some(path.with_extension("tar"))
    } else if has_extension(path, &COMPRESSORS) {
        Some(path.with_extension(""))
    } else {
        None
    }
}

/// Hidden files aren't data. Nor is what macOS adds to archives, or the logs of a run that was
/// started inside its data's folder.
fn may_be_data(entry: &DirEntry) -> bool {
    let name = entry.file_name();
    !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX" && name != "lightning_logs"
}

fn files_in(
    folder: &Path,
    extensions: &[&str],
    is_shard: impl Fn(&Path) -> bool,
) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true);
    for entry in walk.into_iter().filter_entry(may_be_data) {
        let entry = entry.map_err(|cause| Error::reading(folder, cause))?;
        if !entry.file_type().is_dir() {
            paths.push(entry.into_path());
        }
    }
    paths.sort();

    let (mut shards, mut others) = (Vec::new(), Vec::new());
    for path in &paths {
        let unpacked = unpacked_path(path).filter(|unpacked| has_extension(unpacked, extensions));
        if is_shard(path) {
            shards.push(path.clone());
        } else if unpacked.is_some_and(|unpacked| paths.binary_search(&unpacked).is_err()) {
            let problem = "it is compressed in a way that this stream can't read; unpack it, \
                           or move it out of the folder";
            return Err(Error::reading(path, problem));
        } else {
            others.push(path);
        }
    }
    if shards.is_empty() {
        let problem = format!("it has no .{} file of records", extensions.join(" or ."));
        return Err(Error::reading(folder, problem));
    }
    if !others.is_empty() {
        const SHOWN: usize = 5;
        let names: Vec<_> = others.iter().take(SHOWN).map(|path| path.to_string_lossy()).collect();
        warn(format!(
            "the stream leaves out {} of the files in {}: {}{}. To read such a file, give its own path",
            others.len(),
            folder.display(),
            names.join(", "),
            if others.len() > SHOWN { " and more" } else { "" },
        ));
    }
    Ok(shards)
}
