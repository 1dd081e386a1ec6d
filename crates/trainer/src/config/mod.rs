//! The one configuration system, which the builder, `nilas-cli` and `icevae` share. It is no part
//! of the API.
//!
//! Settings are a JSON table. Files, `--set` and the environment are laid over it in [`Layers`].
//! A plain merge of tables isn't enough, for two reasons. The same text can stand for several
//! values: `2024` may be a number, a folder's name or a list of one. And when a later file picks
//! another variant of an enum, the fields of the old variant must go. Only the settings' own
//! `Deserialize` knows which is right, also inside tagged and flattened types, so each value is
//! tried against it.

mod inherit;
mod layers;
mod readings;
mod schema;
mod text;
mod trainer;
pub(crate) mod value;

pub use inherit::with_omitted_settings;
pub use layers::{Layers, RelativePaths};
pub use schema::{Schema, Table, round_trip, to_table};
pub use text::{parse_toml, read_toml, to_toml};
pub use trainer::check_trainer_settings;
