//! A module's parameters and buffers, by path.

mod buffers;
mod discrete;
mod float_params;
mod layout;
mod listing;
mod loading;
mod lora;
mod origin;
mod paths;
mod products;
mod replacing;
mod switches;

pub(crate) use buffers::Buffers;
pub(crate) use float_params::FloatParams;
pub use layout::{Convention, FieldTracker, FileLayout, transposed};
pub use listing::Weights;
pub(crate) use listing::for_training;
pub(crate) use loading::Form;
pub use loading::load_held;
pub(crate) use lora::adapter_paths;
pub use lora::{LoraConfig, check_tied_adapters};
pub(crate) use origin::{note_drawn, note_fit, note_loaded, was_drawn, was_loaded, was_trained};
pub(crate) use paths::PathTracker;
pub use products::product_weights;
pub(crate) use replacing::{Replacements, in_place_of};
pub(crate) use switches::Switches;
