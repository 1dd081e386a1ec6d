use std::path::Path;

use serde_json::Value;

use super::folder::LogDir;
use super::histogram::Histogram;
use super::image::Image;
use crate::{Metrics, Result};

/// Keeps a record of a run. Only rank 0 calls it.
#[allow(unused_variables)]
pub trait Logger {
    /// Where it writes, if it writes files. Loggers with equal ones share a version.
    fn location(&self) -> Option<&LogDir> {
        None
    }

    /// Hears where a trainer's default loggers write, for one that needs a folder and has none.
    fn use_default_location(&mut self, location: &LogDir) {}

    /// Starts the record of a stage. An earlier stage's is to be kept.
    fn open(&mut self, start: &LogStart) -> Result<()> {
        Ok(())
    }

    /// Adds a row. `step` is the number of the latest update, from 0. After an error the run is
    /// saved and ends, and when it resumes the row is given again.
    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()>;

    /// Adds a picture.
    fn log_image(&mut self, step: u64, name: &str, image: &Image) -> Result<()> {
        Ok(())
    }

    /// Adds a text.
    fn log_text(&mut self, step: u64, name: &str, text: &str) -> Result<()> {
        Ok(())
    }

    /// Adds a histogram.
    fn log_histogram(&mut self, step: u64, name: &str, histogram: &Histogram) -> Result<()> {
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

    /// Hears how the stage went, before [`close`](Self::close). Not if a signal stopped it.
    fn log_end(&mut self, end: &LogEnd) -> Result<()> {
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

/// What a logger hears when a stage ends.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogEnd<'a> {
    /// Whether it ended without an error.
    pub has_succeeded: bool,
    /// A fit's best checkpoint, or its latest if no metric is monitored.
    pub model: Option<&'a Path>,
}
