//! Daily sea-ice fields, read lazily.

mod cache;
mod card;
mod clips;
mod concentration;
mod date;
mod day;
mod find;
mod formats;
mod index;
mod names;
mod open;
mod options;
mod series;
mod synthetic;

pub use card::DataCard;
pub use clips::Clips;
pub use date::Date;
pub use day::Day;
pub use options::DataOptions;
pub use series::{Series, Variable};
