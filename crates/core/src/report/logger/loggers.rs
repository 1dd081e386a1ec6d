//! A runner's loggers, and what one that failed still has to write.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::folder::LogDir;
use super::histogram::Histogram;
use super::image::Image;
use super::interface::{LogEnd, LogStart, Logger};
use crate::base::panic::guarded;
use crate::{Error, Metrics, Result};

/// What can be logged besides numbers.
pub(crate) enum Media {
    Image(Image),
    Text(String),
    Histogram(Histogram),
}

/// Where each logger's record stood at a checkpoint.
pub(crate) type Marks = Vec<Mark>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Mark(
    /// The logger's name.
    String,
    Value,
    /// Rows from before the checkpoint that the logger is to be given again.
    #[serde(default)]
    Vec<Row>,
    /// Whether it isn't known where the logger stood.
    #[serde(default)]
    bool,
);

/// Values are bits, since JSON has no NaN.
#[derive(Clone, Serialize, Deserialize)]
struct Row {
    epoch: u64,
    step: u64,
    values: Vec<(String, u64)>,
}

struct Slot {
    logger: Box<dyn Logger>,
    /// The row at which it failed, and all since.
    unwritten: Vec<Row>,
    /// Stands in if the logger fails to say where it is.
    last_mark: Option<LastMark>,
}

/// A logger's latest mark, and what it has written since.
struct LastMark {
    value: Value,
    rows: Vec<Row>,
    values: usize,
}

/// With more values than this since a mark, the rows would burden a checkpoint.
const MOST_KEPT_VALUES: usize = 200_000;

impl LastMark {
    /// `None` for a logger that keeps no marks.
    fn new(value: &Value) -> Option<Self> {
        (!value.is_null()).then(|| Self { value: value.clone(), rows: Vec::new(), values: 0 })
    }
}

impl Slot {
    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()> {
        let mut outcome = Ok(());
        if self.unwritten.is_empty() {
            outcome = guarded(|| self.logger.log(epoch, step, metrics));
        }
        let row = || {
            let values = metrics.iter().map(|(name, value)| (name.clone(), value.to_bits()));
            Row { epoch, step, values: values.collect() }
        };
        if outcome.is_err() || !self.unwritten.is_empty() {
            self.unwritten.push(row());
        } else if let Some(last) = &mut self.last_mark {
            last.rows.push(row());
            last.values += metrics.len();
        }
        self.last_mark.take_if(|last| last.values > MOST_KEPT_VALUES);
        outcome
    }

    /// Where it stands, with the error if the logger itself couldn't tell.
    fn mark(&mut self) -> (Mark, Result<()>) {
        let outcome = guarded(|| self.logger.mark());
        let name = self.logger.name().to_owned();
        let mark = match (&outcome, &self.last_mark) {
            (Ok(value), _) => {
                self.last_mark = LastMark::new(value);
                Mark(name, value.clone(), self.unwritten.clone(), false)
            }
            (Err(_), Some(last)) => {
                Mark(name, last.value.clone(), [&last.rows[..], &self.unwritten].concat(), false)
            }
            (Err(_), None) => Mark(name, Value::Null, self.unwritten.clone(), true),
        };
        (mark, outcome.map(drop))
    }
}

#[derive(Default)]
pub(crate) struct Loggers {
    all: Vec<Slot>,
    /// Later stages write to the same versions.
    folders: Vec<(LogDir, PathBuf)>,
    /// How many of `all` are open.
    open: usize,
    /// The first failure since it was last taken. The loop saves the run before it reports one.
    failure: Option<Error>,
}

impl Loggers {
    pub fn add(&mut self, logger: Box<dyn Logger>) {
        self.all.push(Slot { logger, unwritten: Vec::new(), last_mark: None });
    }

    /// Returns the first folder.
    pub fn open(&mut self, hyperparameters: Value) -> Result<Option<PathBuf>> {
        for Slot { logger, unwritten, last_mark } in &mut self.all {
            let mut folder = Path::new("");
            if let Some(location) = logger.location() {
                let known = self.folders.iter().position(|(known, _)| known == location);
                if known.is_none() {
                    self.folders.push((location.clone(), location.claim()?));
                }
                folder = &self.folders[known.unwrap_or(self.folders.len() - 1)].1;
            }
            unwritten.clear();
            *last_mark = None;
            guarded(|| logger.open(&LogStart::new(folder, &hyperparameters)))?;
            self.open += 1;
        }
        Ok(self.folders.first().map(|(_, folder)| folder.clone()))
    }

    /// Calls every open logger, whichever of them fail.
    fn each(&mut self, mut call: impl FnMut(&mut Slot) -> Result<()>) {
        for slot in &mut self.all[..self.open] {
            if let Err(error) = guarded(|| call(slot)) {
                self.failure.get_or_insert(error);
            }
        }
    }

    pub fn log(&mut self, epoch: u64, step: u64, row: &Metrics) {
        if !row.is_empty() {
            self.each(|slot| slot.log(epoch, step, row));
        }
    }

    pub fn log_media(&mut self, step: u64, name: &str, media: &Media) {
        self.each(|Slot { logger, .. }| match media {
            Media::Image(image) => logger.log_image(step, name, image),
            Media::Text(text) => logger.log_text(step, name, text),
            Media::Histogram(histogram) => logger.log_histogram(step, name, histogram),
        });
    }

    pub fn log_end(&mut self, has_succeeded: bool, model: Option<&Path>) {
        self.each(|slot| slot.logger.log_end(&LogEnd { has_succeeded, model }));
    }

    pub fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    /// The location that the first one that writes files was given, before any version was chosen.
    pub fn given_location(&self) -> Option<LogDir> {
        self.all.iter().find_map(|slot| slot.logger.location().cloned())
    }

    /// Where the first one that writes files does so.
    pub fn location(&self) -> Option<LogDir> {
        let chosen = self.folders.first().map(|(_, folder)| LogDir::exactly(folder));
        chosen.or_else(|| self.given_location())
    }

    /// Has that location stand for `folder`, unless it stands for one already.
    pub fn use_folder(&mut self, folder: &Path) {
        if self.folders.is_empty() {
            self.folders.extend(self.location().map(|location| (location, folder.to_owned())));
        }
    }

    /// Undoes [`use_folder`](Self::use_folder).
    pub fn forget_folders(&mut self) {
        self.folders.clear();
    }

    pub fn marks(&mut self) -> Marks {
        let mut marks = Marks::new();
        self.each(|slot| {
            let (mark, outcome) = slot.mark();
            marks.push(mark);
            outcome
        });
        marks
    }

    /// A mark for each logger: the one in `saved`, or else where it stands now, as for a logger that
    /// has been added since. Also returns whether all were in `saved`.
    pub fn complete(&mut self, mut saved: Marks) -> Result<(Marks, bool)> {
        let mut marks = Marks::new();
        let mut were_complete = true;
        for Slot { logger, .. } in &mut self.all[..self.open] {
            let name = logger.name();
            let own = saved.iter().position(|mark| mark.0 == name).map(|index| saved.remove(index));
            marks.push(match own {
                Some(mark @ Mark(.., false)) => mark,
                other => {
                    were_complete = false;
                    let unwritten = other.map(|mark| mark.2).unwrap_or_default();
                    Mark(name.into(), guarded(|| logger.mark())?, unwritten, false)
                }
            });
        }
        Ok((marks, were_complete))
    }

    /// Takes each logger back to its mark, as [`complete`](Self::complete) gave them.
    pub fn rewind(&mut self, marks: Marks) -> Result<()> {
        for (slot, Mark(_, mark, unwritten, _)) in self.all.iter_mut().zip(marks) {
            slot.last_mark = LastMark::new(&mark);
            guarded(|| slot.logger.rewind(mark))?;
            for Row { epoch, step, values } in unwritten {
                let values = values.into_iter().map(|(name, bits)| (name, f64::from_bits(bits)));
                slot.log(epoch, step, &values.collect())?;
            }
        }
        Ok(())
    }

    /// Closes all, and returns the first failure that hasn't been taken.
    pub fn close(&mut self) -> Result<()> {
        self.each(|slot| slot.logger.close());
        self.open = 0;
        self.failure.take().map_or(Ok(()), Err)
    }
}
