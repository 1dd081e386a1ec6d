//! Applies layers of settings to the trainer's builder.

use std::path::Path;

use nilas_core::{Error, Result, Task};
use serde_json::Value;

use super::layers::{Layers, RelativePaths};
use super::schema::Table;
use super::text::{parse_toml, read_toml};
use crate::builder::TrainerBuilder;

/// The [`Schema`](super::Schema) of the trainer's settings.
pub fn check_trainer_settings(table: &Value) -> std::result::Result<Value, String> {
    let given = table.as_object().ok_or("the trainer's settings must be a table")?;
    TrainerBuilder::<()>::new().set_all(given).map(drop).map_err(|cause| cause.to_string())?;
    // The builder has no getters, so the values that it accepted stand for what it holds.
    Ok(TrainerBuilder::<()>::NAMES.iter().map(|&name| (name, table[name].clone())).collect())
}

impl<T> TrainerBuilder<T> {
    fn set_all(self, table: &Table) -> serde_json::Result<Self> {
        table.iter().try_fold(self, |builder, (key, value)| builder.set(key, value))
    }
}

impl<T: Task> TrainerBuilder<T> {
    /// Applies settings that are written in TOML, under the names of this builder's methods.
    ///
    /// A time is seconds or `"DD:HH:MM:SS"`, and an absent value is `"none"` or `-1`.
    pub fn toml(self, text: &str) -> Result<Self> {
        self.layers(|layers| parse_toml(text).map(|table| layers.add_table(table)))
    }

    /// Applies the settings in a TOML file, as [`toml`](Self::toml) does.
    pub fn config_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.layers(|layers| {
            read_toml(path).map(|table| layers.add_file(table, path, RelativePaths::AsWritten))
        })
    }

    /// Applies variables such as `PL_TRAINER_MAX_EPOCHS=3`. Call it first to have them as defaults,
    /// as Lightning does, or last to let them win.
    pub fn environment(self) -> Result<Self> {
        self.layers(|layers| {
            layers.add_environment("PL_TRAINER_");
            Ok(())
        })
    }

    /// Applies the layers that `add` gives.
    #[doc(hidden)]
    pub fn layers(self, add: impl FnOnce(&mut Layers) -> Result<()>) -> Result<Self> {
        let mut layers = Layers::new(check_trainer_settings, Table::new())?;
        add(&mut layers)?;
        self.set_all(&layers.finish()?).map_err(Error::invalid)
    }
}
