//! A module's parameters and buffers, by path.

mod buffers;
mod discrete;
mod float_params;
mod listing;
mod loading;
mod paths;
mod replacing;
mod switches;

pub(crate) use buffers::Buffers;
pub(crate) use float_params::FloatParams;
pub use listing::Weights;
pub(crate) use listing::for_training;
pub(crate) use loading::Form;
pub use loading::load_held;
pub(crate) use paths::PathTracker;
pub(crate) use replacing::{Replacements, in_place_of};
pub(crate) use switches::Switches;
