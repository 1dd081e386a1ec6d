use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::{Error, Result, files};

/// Where a run's logs go: `<save_dir>/<name>/<version>`, as in Lightning. Any path converts to one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogDir {
    save_dir: PathBuf,
    name: String,
    version: Option<String>,
}

impl<P: Into<PathBuf>> From<P> for LogDir {
    fn from(save_dir: P) -> Self {
        Self::new(save_dir)
    }
}

impl LogDir {
    /// `<save_dir>/lightning_logs/version_N`, where N is one above the highest there.
    pub fn new(save_dir: impl Into<PathBuf>) -> Self {
        let save_dir = files::expand_home(save_dir.into());
        Self { save_dir, name: "lightning_logs".into(), version: None }
    }

    /// This very folder.
    pub fn exactly(folder: impl Into<PathBuf>) -> Self {
        Self::new(folder).name("").version("")
    }

    /// The folder in place of `lightning_logs`. An empty name is no folder.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The folder in place of `version_N`. An empty name is no folder.
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: Some(version.into()), ..self }
    }

    /// The folder that the user named; `None` if it stands for a `version_N` that Nilas picks.
    pub(crate) fn named_folder(&self) -> Option<PathBuf> {
        Some(self.save_dir.join(&self.name).join(self.version.as_ref()?).components().collect())
    }

    /// The `version_N` folders that it might stand for, the highest first.
    pub(crate) fn versions(&self) -> Vec<PathBuf> {
        let parent: PathBuf = self.save_dir.join(&self.name).components().collect();
        let numbers = numbers(&parent).into_iter().rev().filter(|_| self.version.is_none());
        numbers.map(|number| parent.join(format!("version_{number}"))).collect()
    }

    /// Makes the folder.
    pub(crate) fn claim(&self) -> Result<PathBuf> {
        let folder =
            self.save_dir.join(&self.name).join(self.version.as_deref().unwrap_or_default());
        files::check_local(&folder)?;
        let folder: PathBuf = folder.components().collect();
        files::check_writable(&folder)?;
        if self.version.is_some() { Ok(folder) } else { claim_version(&folder) }
    }
}

fn numbers(folder: &Path) -> std::collections::BTreeSet<u32> {
    let number = |entry: std::fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix("version_")?.parse().ok()
    };
    std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(number).collect()
}

/// Makes the next `version_N`. Making it is the claim, so jobs that start together get one each.
fn claim_version(folder: &Path) -> Result<PathBuf> {
    let mut next = numbers(folder).last().map_or(0, |&highest| u64::from(highest) + 1);
    loop {
        let version = folder.join(format!("version_{next}"));
        match std::fs::create_dir(&version) {
            Ok(()) => return Ok(version),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => next += 1,
            Err(cause) => return Err(Error::write_failed(folder, cause)),
        }
    }
}
