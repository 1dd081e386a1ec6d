use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::{Error, Metrics, Result, files};

/// Keeps a record of a run. Only rank 0 calls it.
pub trait Logger {
    /// Starts the record, and returns its folder if it has one.
    fn open(&mut self, hyperparameters: &Value) -> Result<Option<PathBuf>>;

    /// Adds a row. `step` is the number of the latest update, from 0.
    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()>;
}

/// Writes `metrics.csv` and `hparams.yaml` as Lightning's `CSVLogger` does.
///
/// The columns are the sorted names of all metrics, with `epoch` and `step`. A row is on disk as
/// soon as it is logged, and rows that the file already has are kept.
///
/// ```
/// use nilas_core::{CsvLogger, Logger};
///
/// let folder = tempfile::tempdir()?;
/// let mut logger = CsvLogger::new(folder.path());
/// let version = logger.open(&serde_json::json!({ "lr": 0.1 }))?.unwrap();
/// logger.log(0, 49, &[("loss".to_owned(), 0.5)].into())?;
/// assert!(version.ends_with("lightning_logs/version_0"));
/// assert_eq!(std::fs::read_to_string(version.join("metrics.csv"))?, "epoch,loss,step\n0,0.5,49\n");
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CsvLogger {
    save_dir: PathBuf,
    name: String,
    version: Option<String>,
    columns: BTreeSet<String>,
}

impl CsvLogger {
    /// Logs to `<save_dir>/lightning_logs/version_N`, where N is one above the highest there.
    pub fn new(save_dir: impl Into<PathBuf>) -> Self {
        Self {
            save_dir: save_dir.into(),
            name: "lightning_logs".into(),
            version: None,
            columns: BTreeSet::new(),
        }
    }

    /// The folder in place of `lightning_logs`. An empty name is no folder.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The folder in place of `version_N`. An empty name is no folder.
    pub fn version(self, version: impl Into<String>) -> Self {
        Self { version: Some(version.into()), ..self }
    }

    fn folder(&self) -> PathBuf {
        let folder =
            self.save_dir.join(&self.name).join(self.version.as_deref().unwrap_or_default());
        folder.components().collect()
    }

    /// Writes the file anew, with the rows that it has under the present columns.
    fn rewrite(&mut self, path: &Path) -> Result<()> {
        let unreadable = |cause| Error::reading(path, cause);
        let mut rows = Vec::new();
        let mut header = csv::StringRecord::new();
        if let Ok(file) = File::open(path) {
            let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(file);
            header = reader.headers().map_err(unreadable)?.clone();
            rows = reader.records().collect::<csv::Result<_>>().map_err(unreadable)?;
        }
        self.columns.extend(header.iter().map(str::to_owned));
        let places: Vec<_> =
            self.columns.iter().map(|column| header.iter().position(|old| old == column)).collect();
        let mut text = line(&self.columns)?;
        for row in rows {
            text.extend(line(
                places
                    .iter()
                    .map(|place| place.and_then(|place| row.get(place)).unwrap_or_default()),
            )?);
        }
        files::write(path, &text)
    }
}

impl Logger for CsvLogger {
    fn open(&mut self, hyperparameters: &Value) -> Result<Option<PathBuf>> {
        files::check_writable(&self.folder())?;
        if self.version.is_none() {
            self.version = Some(claim_version(&self.folder())?);
        }
        let yaml = serde_norway::to_string(hyperparameters).map_err(Error::failed)?;
        files::write(&self.folder().join("hparams.yaml"), yaml.as_bytes())?;
        Ok(Some(self.folder()))
    }

    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()> {
        let path = self.folder().join("metrics.csv");
        let cells = metrics.iter().map(|(name, value)| (as_text(name), format!("{value:?}")));
        let position = [("epoch", epoch), ("step", step)]
            .map(|(name, value)| (name.to_owned(), value.to_string()));
        let cells: std::collections::BTreeMap<_, _> = cells.chain(position).collect();
        if !cells.keys().all(|name| self.columns.contains(name)) {
            self.columns.extend(cells.keys().cloned());
            self.rewrite(&path)?;
        }
        let row =
            line(self.columns.iter().map(|column| cells.get(column).map_or("", String::as_str)))?;
        let file = OpenOptions::new().append(true).open(&path);
        file.and_then(|mut file| file.write_all(&row)).map_err(|cause| Error::writing(&path, cause))
    }
}

fn line(cells: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(cells).map_err(Error::failed)?;
    writer.into_inner().map_err(Error::failed)
}

/// Keeps a spreadsheet from taking a name for a formula.
fn as_text(name: &str) -> String {
    if name.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{name}")
    } else {
        name.to_owned()
    }
}

/// Makes the next `version_N`. Making it is the claim, so jobs that start together get one each.
fn claim_version(folder: &Path) -> Result<String> {
    let entries = std::fs::read_dir(folder).map_err(|cause| Error::reading(folder, cause))?;
    let number = |entry: std::fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix("version_")?.parse::<u32>().ok()
    };
    let mut next =
        entries.flatten().filter_map(number).max().map_or(0, |highest| u64::from(highest) + 1);
    loop {
        let version = format!("version_{next}");
        match std::fs::create_dir(folder.join(&version)) {
            Ok(()) => return Ok(version),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => next += 1,
            Err(cause) => return Err(Error::writing(folder, cause)),
        }
    }
}
