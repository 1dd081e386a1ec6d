//! A run's folder at one moment.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use nilas_core::{Error, Result};
use tempfile::TempDir;

use crate::folder::{Files, SCRATCH, Version, link_or_copy, scan};

pub(crate) struct Snapshot {
    /// Each file's version, and the path to read it from.
    pub files: BTreeMap<String, (Version, PathBuf)>,
    /// Has a hard link to each file that is still to be sent, so that the run can replace or delete
    /// it meanwhile. Open files would do too, but a process may have only about a thousand.
    _links: TempDir,
}

impl Snapshot {
    /// The prefix already has the `copied` files.
    pub fn take(folder: &Path, copied: &Files) -> Result<Self> {
        let scratch = folder.join(SCRATCH);
        let links = std::fs::create_dir_all(&scratch).and_then(|()| tempfile::tempdir_in(&scratch));
        let links = links.map_err(|cause| Error::writing(&scratch, cause))?;
        let mut files = BTreeMap::new();
        for (number, (name, version)) in scan(folder)?.into_iter().enumerate() {
            let mut path = folder.join(&name);
            if copied.get(&name) != Some(&version) {
                let link = links.path().join(number.to_string());
                match link_or_copy(&path, &link) {
                    Ok(()) => path = link,
                    Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                    Err(cause) => return Err(Error::reading(&path, cause)),
                }
            }
            files.insert(name, (version, path));
        }
        Ok(Self { files, _links: links })
    }
}
