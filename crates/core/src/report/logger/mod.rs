//! Records of a run.

mod chart;
mod csv;
mod curve;
mod folder;
mod histogram;
mod image;
mod interface;
mod json_lines;
mod loggers;
mod report;
mod tensorboard;

pub use folder::LogDir;
pub use histogram::Histogram;
pub use image::Image;
pub use interface::{LogEnd, LogStart, Logger};
pub use json_lines::JsonLinesLogger;
pub(crate) use loggers::{Loggers, Marks, Media};
pub use report::HtmlReport;
pub use tensorboard::TensorBoardLogger;

pub use self::csv::CsvLogger;
