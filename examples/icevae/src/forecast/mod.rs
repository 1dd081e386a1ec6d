//! Ensemble forecasts of one variable.
//!
//! A regression on the data's own grid gives the ensemble's mean. Diffusion over an autoencoder's latents
//! gives the members' departures from it. The latents alone would lose the small scales, where most of a
//! day's predictable change lies.

mod climatology;
mod design;
mod diffusion;
pub mod issue;
mod members;
mod model;
mod network;
mod record;
mod task;
pub mod train;
mod windows;

pub use climatology::Climatology;
pub use design::DAYS_OF_CLIMATOLOGY;
pub use members::EnsembleFlags;
pub use model::Forecaster;
pub use record::Record;
