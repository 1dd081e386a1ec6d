//! Finds the files of a stream.

use std::collections::HashSet;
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
        let paths: Vec<_> = paths.into_iter().map(|path| path.as_ref().to_owned()).collect();
        let listed = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
        let mut found = Vec::new();
        for path in paths {
            match path.is_dir() {
                true => found.extend(files_in(&path, &listed, extensions, &is_shard)?),
                false => found.push(path),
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

/// The files in `folder` and its subfolders, sorted, and whether any were left to one of the other
/// `listed` paths. No subfolder is read twice, whether it is listed as well or has a link to it.
fn walk(folder: &Path, listed: &HashSet<PathBuf>) -> Result<(Vec<PathBuf>, bool)> {
    let (mut visited, mut has_listed) = (HashSet::new(), false);
    let mut is_new = |entry: &DirEntry| {
        let is_folder = entry.file_type().is_dir();
        if !is_folder && (entry.depth() == 1 || listed.len() == 1) {
            return true;
        }
        let Ok(real) = entry.path().canonicalize() else { return true };
        let is_listed = listed.contains(&real);
        has_listed |= is_listed;
        !is_listed && (!is_folder || visited.insert(real))
    };
    let mut paths = Vec::new();
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| may_be_data(entry) && is_new(entry)) {
        let entry = entry.map_err(|cause| Error::reading(folder, cause))?;
        if !entry.file_type().is_dir() {
            paths.push(entry.into_path());
        }
    }
    paths.sort();
    Ok((paths, has_listed))
}

fn files_in(
    folder: &Path,
    listed: &HashSet<PathBuf>,
    extensions: &[&str],
    is_shard: impl Fn(&Path) -> bool,
) -> Result<Vec<PathBuf>> {
    let (paths, has_listed) = walk(folder, listed)?;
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
    if shards.is_empty() && !has_listed {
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
