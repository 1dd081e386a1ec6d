//! Records of a run.

mod chart;
mod csv;
mod folder;
mod image;
mod json_lines;
mod report;
mod tensorboard;

use std::path::{Path, PathBuf};

pub use folder::LogDir;
pub use image::Image;
pub use json_lines::JsonLinesLogger;
pub use report::HtmlReport;
use serde_json::Value;
pub use tensorboard::TensorBoardLogger;

pub use self::csv::CsvLogger;
use crate::{Metrics, Result};

/// Keeps a record of a run. Only rank 0 calls it.
#[allow(unused_variables)]
pub trait Logger {
    /// Where it writes, if it writes files. Loggers with equal ones share a version.
    fn location(&self) -> Option<&LogDir> {
        None
    }

    /// Starts the record of a stage. An earlier stage's is to be kept.
    fn open(&mut self, start: &LogStart) -> Result<()> {
        Ok(())
    }

    /// Adds a row. `step` is the number of the latest update, from 0.
    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()>;

    /// Adds a picture.
    fn log_image(&mut self, step: u64, name: &str, image: &Image) -> Result<()> {
        Ok(())
    }

    /// Says where the record stands, for a checkpoint. All of it so far should be on disk.
    fn mark(&mut self) -> Result<Value> {
        Ok(Value::Null)
    }

    /// Drops what followed a [`mark`](Self::mark), since a run that resumes logs it again.
    fn rewind(&mut self, mark: Value) -> Result<()> {
        Ok(())
    }

    /// The name under which checkpoints keep its marks.
    fn name(&self) -> &'static str {
        "logger"
    }

    /// The stage has ended, in success or not.
    fn close(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What a logger hears when a stage starts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogStart<'a> {
    /// The folder that its [`location`](Logger::location) stands for, which exists. Empty without one.
    pub folder: &'a Path,
    /// The task's, as a JSON object.
    pub hyperparameters: &'a Value,
}

impl<'a> LogStart<'a> {
    /// For using a logger by hand.
    pub fn new(folder: &'a Path, hyperparameters: &'a Value) -> Self {
        Self { folder, hyperparameters }
    }
}

/// A runner's loggers.
#[derive(Default)]
pub(crate) struct Loggers {
    all: Vec<Box<dyn Logger>>,
    /// Later stages write to the same versions.
    folders: Vec<(LogDir, PathBuf)>,
    /// How many of `all` are open.
    open: usize,
}

impl Loggers {
    pub fn add(&mut self, logger: Box<dyn Logger>) {
        self.all.push(logger);
    }

    /// Returns the first folder.
    pub fn open(&mut self, hyperparameters: Value) -> Result<Option<PathBuf>> {
        for logger in &mut self.all {
            let mut folder = Path::new("");
            if let Some(location) = logger.location() {
                let known = self.folders.iter().position(|(known, _)| known == location);
                if known.is_none() {
                    self.folders.push((location.clone(), location.claim()?));
                }
                folder = &self.folders[known.unwrap_or(self.folders.len() - 1)].1;
            }
            logger.open(&LogStart::new(folder, &hyperparameters))?;
            self.open += 1;
        }
        Ok(self.folders.first().map(|(_, folder)| folder.clone()))
    }

    pub fn log(&mut self, epoch: u64, step: u64, row: &Metrics) -> Result<()> {
        let mut open = self.all[..self.open].iter_mut().filter(|_| !row.is_empty());
        open.try_for_each(|logger| logger.log(epoch, step, row))
    }

    pub fn log_image(&mut self, step: u64, name: &str, image: &Image) -> Result<()> {
        self.all[..self.open].iter_mut().try_for_each(|logger| logger.log_image(step, name, image))
    }

    /// Where the first one that writes files does so.
    pub fn location(&self) -> Option<LogDir> {
        let chosen = self.folders.first().map(|(_, folder)| LogDir::exactly(folder));
        chosen.or_else(|| self.all.iter().find_map(|logger| logger.location().cloned()))
    }

    /// Has that location stand for `folder`.
    pub fn settle_in(&mut self, folder: &Path) {
        if self.folders.is_empty() {
            self.folders.extend(self.location().map(|location| (location, folder.to_owned())));
        }
    }

    pub fn marks(&mut self) -> Result<Vec<Value>> {
        self.all[..self.open]
            .iter_mut()
            .map(|logger| Ok(serde_json::json!([logger.name(), logger.mark()?])))
            .collect()
    }

    /// A logger that has been added since is left as it is.
    pub fn rewind(&mut self, mut marks: Vec<Value>) -> Result<()> {
        for logger in &mut self.all[..self.open] {
            if let Some(index) = marks.iter().position(|mark| mark[0] == logger.name()) {
                logger.rewind(marks.remove(index)[1].clone())?;
            }
        }
        Ok(())
    }

    /// Closes all, and returns the first error.
    pub fn close(&mut self) -> Result<()> {
        let open = &mut self.all[..std::mem::take(&mut self.open)];
        open.iter_mut().map(|logger| logger.close()).collect::<Vec<_>>().into_iter().collect()
    }
}

/// Nested settings as rows, with names such as `model/width`.
pub(crate) fn flatten(hyperparameters: &Value) -> Vec<(String, &Value)> {
    let mut rows = Vec::new();
    for (name, value) in hyperparameters.as_object().into_iter().flatten() {
        match value.is_object() {
            true => rows.extend(
                flatten(value).into_iter().map(|(inner, value)| (format!("{name}/{inner}"), value)),
            ),
            false => rows.push((name.clone(), value)),
        }
    }
    rows
}

fn as_plain_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
