use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{LogDir, LogStart, Logger};
use crate::files::atomic;
use crate::{Error, Metrics, Result};

/// Writes `metrics.csv` and `hparams.yaml` as Lightning's `CSVLogger` does.
///
/// The columns are the sorted names of all metrics, with `epoch` and `step`. A row is on disk as
/// soon as it is logged, and rows that the file already has are kept. A new column has the file
/// written anew, so where new names keep coming, rows wait for a while or for the next checkpoint.
///
/// ```
/// use nilas_core::{CsvLogger, LogStart, Logger};
///
/// let folder = tempfile::tempdir()?;
/// let mut logger = CsvLogger::new(folder.path());
/// logger.open(&LogStart::new(folder.path(), &serde_json::json!({ "lr": 0.1 })))?;
/// logger.log(0, 49, &[("loss".to_owned(), 0.5)].into())?;
/// let text = std::fs::read_to_string(folder.path().join("metrics.csv"))?;
/// assert_eq!(text, "epoch,loss,step\n0,0.5,49\n");
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CsvLogger {
    location: LogDir,
    prefix: String,
    path: PathBuf,
    columns: BTreeSet<String>,
    /// `None` until they are counted, which resuming a long run must not wait for.
    rows: Option<usize>,
    /// How often a new column has had the file written anew.
    rewrites: usize,
    /// Rows that wait for the next rewrite.
    waiting: Vec<Cells>,
}

/// A row's values, by column.
type Cells = BTreeMap<String, String>;

/// Rewrites that are made at once. Each later one waits until the file will grow by half.
const PROMPT_REWRITES: usize = 16;

/// The file's size at a checkpoint. Its bytes hold only while it has the same columns.
#[derive(Serialize, Deserialize)]
struct Mark {
    rows: usize,
    columns: usize,
    bytes: u64,
}

impl CsvLogger {
    /// Writes in this folder.
    pub fn new(location: impl Into<LogDir>) -> Self {
        Self {
            location: location.into(),
            prefix: String::new(),
            path: PathBuf::new(),
            columns: BTreeSet::new(),
            rows: None,
            rewrites: 0,
            waiting: Vec::new(),
        }
    }

    /// Goes before each metric's name, with a hyphen.
    pub fn prefix(self, prefix: &str) -> Self {
        Self {
            prefix: if prefix.is_empty() { String::new() } else { format!("{prefix}-") },
            ..self
        }
    }

    fn line_of(&self, cells: &Cells) -> Result<Vec<u8>> {
        line(self.columns.iter().map(|column| cells.get(column).map_or("", String::as_str)))
    }

    /// Writes the rows that wait, under the columns that they need.
    fn flush(&mut self) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let mut wider = self.clone();
        wider.columns.extend(self.waiting.iter().flat_map(|cells| cells.keys().cloned()));
        wider.rewrite(usize::MAX)?;
        wider.rewrites += 1;
        *self = wider;
        Ok(())
    }

    /// Writes the file anew, with up to `most` of the rows that it has, and then those that wait.
    fn rewrite(&mut self, most: usize) -> Result<()> {
        let path = &self.path;
        let unreadable = |cause| Error::read_failed(path, cause);
        let mut rows = Vec::new();
        let mut header = csv::StringRecord::new();
        if let Ok(file) = File::open(path) {
            let mut reader = csv::ReaderBuilder::new().flexible(true).from_reader(file);
            header = reader.headers().map_err(unreadable)?.clone();
            rows = reader.records().take(most).collect::<csv::Result<_>>().map_err(unreadable)?;
        }
        self.columns.extend(header.iter().map(str::to_owned));
        let places: Vec<_> =
            self.columns.iter().map(|column| header.iter().position(|old| old == column)).collect();
        self.rows = Some(rows.len() + self.waiting.len());
        let mut text = line(&self.columns)?;
        for row in rows {
            text.extend(line(
                places
                    .iter()
                    .map(|place| place.and_then(|place| row.get(place)).unwrap_or_default()),
            )?);
        }
        for cells in std::mem::take(&mut self.waiting) {
            text.extend(self.line_of(&cells)?);
        }
        atomic::write(path, &text)
    }

    fn reader(&self) -> Option<csv::Reader<File>> {
        csv::ReaderBuilder::new().flexible(true).from_path(&self.path).ok()
    }

    /// The file's columns, if it is still as it was at `mark` but for later rows.
    fn columns_since(&self, mark: &Mark) -> Option<BTreeSet<String>> {
        let mut reader = self.reader()?;
        let header = reader.headers().ok()?.clone();
        let mut file = reader.into_inner();
        let mut last = [0];
        file.seek(SeekFrom::Start(mark.bytes.checked_sub(1)?)).ok()?;
        file.read_exact(&mut last).ok()?;
        let is_same = header.len() == mark.columns && header.iter().is_sorted() && last == *b"\n";
        is_same.then(|| header.iter().map(str::to_owned).collect())
    }
}

impl Logger for CsvLogger {
    fn location(&self) -> Option<&LogDir> {
        Some(&self.location)
    }

    fn open(&mut self, start: &LogStart) -> Result<()> {
        self.path = start.folder.join("metrics.csv");
        self.columns = BTreeSet::new();
        self.rows = None;
        self.waiting.clear();
        let yaml = serde_norway::to_string(start.hyperparameters).map_err(Error::failed)?;
        atomic::write(&start.folder.join("hparams.yaml"), yaml.as_bytes())
    }

    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()> {
        let cell =
            |(name, value)| (as_text(&format!("{}{name}", self.prefix)), format!("{value:?}"));
        let position = [("epoch", epoch), ("step", step)]
            .map(|(name, value)| (name.to_owned(), value.to_string()));
        let cells: Cells = metrics.iter().map(cell).chain(position).collect();
        if self.waiting.is_empty() && cells.keys().all(|name| self.columns.contains(name)) {
            atomic::append(&self.path, &self.line_of(&cells)?)?;
            self.rows = self.rows.map(|rows| rows.saturating_add(1));
            return Ok(());
        }
        self.waiting.push(cells);
        if self.rewrites < PROMPT_REWRITES || 2 * self.waiting.len() >= self.rows.unwrap_or(0) {
            // A row that fails is given again when the run resumes.
            self.flush().inspect_err(|_| drop(self.waiting.pop()))?;
        }
        Ok(())
    }

    fn name(&self) -> &'static str {
        "csv"
    }

    fn close(&mut self) -> Result<()> {
        self.flush()
    }

    fn mark(&mut self) -> Result<Value> {
        self.flush()?;
        let count = || self.reader().map_or(0, |reader| reader.into_byte_records().count());
        let rows = self.rows.unwrap_or_else(count);
        let bytes = atomic::synced_len(&self.path)?;
        self.rows = Some(rows);
        Ok(serde_json::to_value(Mark { rows, columns: self.columns.len(), bytes })?)
    }

    fn rewind(&mut self, mark: Value) -> Result<()> {
        let mark: Mark = serde_json::from_value(mark)?;
        match self.columns_since(&mark) {
            Some(columns) => {
                self.columns = columns;
                self.rows = Some(mark.rows);
                atomic::shorten(&self.path, mark.bytes)
            }
            None if self.path.exists() => self.rewrite(mark.rows),
            None => Ok(()),
        }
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
