use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure};

/// A shard's records, each with its offset.
pub type Records<R> = Box<dyn Iterator<Item = Result<(u64, R)>>>;

/// Files of records that can be read from the middle, for a [`ShardLoader`](crate::ShardLoader).
///
/// Offsets and sizes are in a unit of the format's choosing, such as bytes or rows.
pub trait Shards: Send + Sync + 'static {
    /// What is read, before it is decoded on a worker.
    type Record: Send + 'static;

    /// Each shard's file and size.
    fn files(&self) -> &ShardFiles;

    /// The offset of the first record of `file` that starts at or after `offset`.
    fn align(&self, file: &Path, offset: u64) -> Result<u64> {
        let _ = file;
        Ok(offset)
    }

    /// The records of `file`, from the one that starts at `offset`.
    fn open(&self, file: &Path, offset: u64) -> Result<Records<Self::Record>>;

    /// Names a record in an error.
    fn describe(&self, file: &Path, offset: u64) -> String {
        format!("{}, byte {offset}", file.display())
    }
}

/// The files of a stream, each with its size.
#[derive(Clone, Debug)]
pub struct ShardFiles(pub(super) Vec<(PathBuf, u64)>);

impl ShardFiles {
    /// The files at `paths`, with their sizes in bytes. A folder stands for its files that have one
    /// of the `extensions`, by name.
    pub fn find(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        extensions: &[&str],
    ) -> Result<Self> {
        let mut files = Vec::new();
        for path in paths {
            match path.as_ref() {
                folder if folder.is_dir() => files.extend(files_in(folder, extensions)?),
                file => files.push(file.to_owned()),
            }
        }
        ensure!(!files.is_empty(), "a stream needs at least one file");
        let sized = files.into_iter().map(|file| {
            let facts = file.metadata().map_err(|cause| Error::reading(&file, cause))?;
            if !facts.is_file() {
                return Err(Error::reading(&file, "it is no regular file, and a stream seeks"));
            }
            Ok((file, facts.len()))
        });
        sized.collect::<Result<_>>().map(Self)
    }

    /// The same files, with sizes in another unit.
    pub fn measured_by(self, size: impl Fn(&Path) -> Result<u64>) -> Result<Self> {
        let sized = self.0.into_iter().map(|(file, _)| size(&file).map(|size| (file, size)));
        sized.collect::<Result<_>>().map(Self)
    }

    /// The same wherever the files are moved to.
    pub(super) fn identity(&self) -> String {
        let names: Vec<_> = self.0.iter().map(|(file, size)| (file.file_name(), size)).collect();
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        for (name, size) in names {
            hash.update(name.unwrap_or_default().as_encoded_bytes());
            hash.update(&size.to_le_bytes());
        }
        format!("{} shards ({:016x})", self.0.len(), hash.digest())
    }
}

fn files_in(folder: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let failed = |cause| Error::reading(folder, cause);
    let mut files = Vec::new();
    for entry in folder.read_dir().map_err(failed)? {
        let path = entry.map_err(failed)?.path();
        // macOS writes a hidden `._name` beside each file on some disks.
        let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.');
        let extension = path.extension().unwrap_or_default();
        if !is_hidden && extensions.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
            files.push(path);
        }
    }
    if files.is_empty() {
        return Err(Error::reading(
            folder,
            format!("it has no .{} file", extensions.join(" or .")),
        ));
    }
    files.sort();
    Ok(files)
}
