use std::path::PathBuf;

use serde_json::{Map, Value};

use super::{LogDir, LogStart, Logger};
use crate::files::atomic;
use crate::{Metrics, Result};

/// Writes `metrics.jsonl`: an object on each line, with `epoch`, `step` and the row's metrics.
///
/// JSON has no numbers that aren't finite, so those are the strings `"NaN"`, `"inf"` and `"-inf"`.
#[derive(Clone, Debug)]
pub struct JsonLinesLogger {
    location: LogDir,
    path: PathBuf,
}

impl JsonLinesLogger {
    /// Writes in this folder.
    pub fn new(location: impl Into<LogDir>) -> Self {
        Self { location: location.into(), path: PathBuf::new() }
    }
}

impl Logger for JsonLinesLogger {
    fn location(&self) -> Option<&LogDir> {
        Some(&self.location)
    }

    fn open(&mut self, start: &LogStart) -> Result<()> {
        self.path = start.folder.join("metrics.jsonl");
        Ok(())
    }

    fn name(&self) -> &'static str {
        "json_lines"
    }

    fn mark(&mut self) -> Result<Value> {
        atomic::synced_len(&self.path).map(Value::from)
    }

    fn rewind(&mut self, mark: Value) -> Result<()> {
        atomic::shorten(&self.path, serde_json::from_value(mark)?)
    }

    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()> {
        let mut row =
            Map::from_iter([("epoch".into(), epoch.into()), ("step".into(), step.into())]);
        row.extend(metrics.iter().map(|(name, &value)| {
            (name.clone(), if value.is_finite() { value.into() } else { value.to_string().into() })
        }));
        atomic::append(&self.path, format!("{}\n", Value::Object(row)).as_bytes())
    }
}
