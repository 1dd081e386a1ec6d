//! Daily or monthly sea-ice fields, read lazily.

mod cache;
mod card;
mod channels;
mod clips;
mod concentration;
mod date;
mod day;
mod find;
mod formats;
mod geometry;
mod index;
mod land;
mod missing;
mod names;
mod open;
mod options;
mod output;
mod projection;
mod reading;
mod regrid;
mod series;
mod source;
mod step;
mod synthetic;
mod water;

pub use card::DataCard;
pub use clips::Clips;
pub use date::Date;
pub use day::Day;
pub use options::{DataOptions, FillMeans};
pub use output::{Ensemble, Latents, PutField};
pub use series::{Series, Variable};
pub use step::Step;
