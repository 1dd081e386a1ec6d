//! IceVAE, a causal 3D autoencoder of daily polar fields, with its training task and its data.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use nilas_core::Seed;
//! use nilas_models::{IceVaeConfig, Series};
//!
//! let mut config = IceVaeConfig::default();
//! (config.dim, config.z_dim, config.num_res_blocks) = (4, 2, 1);
//! let model = config.init(Seed(1), &Device::flex())?;
//!
//! let clip = Series::synthetic().resize([32, 24])?.clips(5, 1)?.tensor(0, &Device::flex())?;
//! assert_eq!(model.encode(clip.clone())?.mu.dims(), [1, 2, 2, 4, 3]);
//! assert_eq!(model.reconstruct(clip)?.dims(), [1, 1, 5, 32, 24]);
//! # Ok::<(), nilas_core::Error>(())
//! ```

mod icevae;
pub mod npy;
mod sea_ice;
mod task;

pub use icevae::{Carry, IceVae, IceVaeConfig, Output, Posterior};
pub use sea_ice::{Clips, DataCard, DataOptions, Date, Day, FillMeans, Series, Step, Variable};
// Only the `icevae` program needs these.
#[doc(hidden)]
pub use sea_ice::{Ensemble, Latents, PutField};
pub use task::{IceVaeTask, Losses, Training};
