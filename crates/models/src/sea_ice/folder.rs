//! A folder tree of daily files, each with its date in its name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ndarray::Array2;
use nilas_core::{Error, Result, ensure};
use walkdir::WalkDir;

use super::{Date, nasa_team};

#[derive(Debug)]
pub(super) struct Folder {
    pub files: BTreeMap<Date, PathBuf>,
    pub grid: [usize; 2],
}

impl Folder {
    /// Checks each file's length, so that a truncated one is found before training.
    pub fn open(root: &Path) -> Result<Self> {
        let files = find_days(root)?;
        let Some(first) = files.values().next() else {
            return Err(Error::invalid(format!(
                "{} holds no daily sea-ice files, such as nt_20150101_f17_nrt_n.bin",
                root.display()
            )));
        };
        let folder = Self { grid: nasa_team::read_grid(first)?, files };
        for path in folder.files.values() {
            let len = path.metadata().map_err(|cause| Error::reading(path, cause))?.len();
            if len != nasa_team::file_len(folder.grid) {
                folder.check_same_grid(path, &nasa_team::read_grid(path)?)?;
            }
        }
        Ok(folder)
    }

    pub fn read(&self, date: Date) -> Result<Array2<f32>> {
        let cells = nasa_team::read(&self.files[&date])?;
        self.check_same_grid(&self.files[&date], cells.shape())?;
        Ok(cells)
    }

    fn check_same_grid(&self, path: &Path, grid: &[usize]) -> Result<()> {
        let first = self.files.values().next().map_or(path, PathBuf::as_path);
        ensure!(
            grid == self.grid,
            "the grids differ: {} has {:?}, and {} has {grid:?}",
            first.display(),
            self.grid,
            path.display()
        );
        Ok(())
    }
}

fn find_days(root: &Path) -> Result<BTreeMap<Date, PathBuf>> {
    root.metadata().map_err(|cause| Error::reading(root, cause))?;
    let mut files = BTreeMap::new();
    let hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    let entries = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !hidden(entry)) {
        let entry = entry.map_err(|cause| Error::reading(root, cause))?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let date = name.strip_suffix(".bin").and_then(Date::find);
        if let Some(date) = date.filter(|_| entry.file_type().is_file())
            && let Some(other) = files.insert(date, entry.path().to_owned())
        {
            return Err(Error::invalid(format!(
                "two files hold {date}: {} and {}; move one out of the folder",
                other.display(),
                entry.path().display()
            )));
        }
    }
    Ok(files)
}
