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

    /// Closes all, and returns the first error.
    pub fn close(&mut self) -> Result<()> {
        let open = &mut self.all[..std::mem::take(&mut self.open)];
        open.iter_mut().map(|logger| logger.close()).collect::<Vec<_>>().into_iter().collect()
    }
}

/// Nested settings as rows, with names such as `model/width`.
fn flatten(hyperparameters: &Value) -> Vec<(String, &Value)> {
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
