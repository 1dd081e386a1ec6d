//! Puts a program's settings and the trainer's together from the command line's sources.

use std::path::PathBuf;

use nilas_trainer::config::{
    Layers, RelativePaths, Table, check_trainer_settings, read_toml, round_trip, to_table, to_toml,
    with_omitted_settings,
};
use nilas_trainer::core::internal::{flatten, was_redacted};
use nilas_trainer::core::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const TRAINER: &str = "trainer";

/// The schema of the program's settings, with the trainer's in a table among them.
fn schema<S: Serialize + DeserializeOwned>(table: &Value) -> std::result::Result<Value, String> {
    let mut own = table.as_object().cloned().unwrap_or_default();
    let trainer = own.remove(TRAINER).unwrap_or_else(|| Table::new().into());
    let mut held = round_trip::<S>(&own.into())?;
    held[TRAINER] = check_trainer_settings(&trainer)?;
    Ok(held)
}

/// Returns the program's settings, and those of the trainer that the user has given.
pub(crate) fn read<S: Default + Serialize + DeserializeOwned>(
    stored: Option<Value>,
    files: &[PathBuf],
    assignments: &[String],
) -> Result<(S, Table)> {
    let defaults = to_table(&S::default())?;
    ensure!(!defaults.contains_key(TRAINER), "a program's setting can't be named trainer");
    let mut layers = Layers::new(schema::<S>, defaults)?;
    if let Some(Value::Object(mut stored)) = stored {
        // A task may have a hyperparameter of that name.
        stored.remove(TRAINER);
        layers.inherit(&stored.into());
    }
    for path in files {
        layers.add_file(read_toml(path)?, path, RelativePaths::AsWritten);
    }
    layers.add_assignments(assignments)?;
    let mut table = layers.finish()?;
    let trainer = table.remove(TRAINER).map(serde_json::from_value).transpose()?;
    let settings = serde_json::from_value(table.into())?;
    for (name, value) in flatten(&to_table(&settings)?.into()) {
        ensure!(
            !was_redacted(&value.to_string()),
            "the setting {} is {value}, since checkpoints hold no credentials; give it again",
            name.replace('/', ".")
        );
    }
    Ok((settings, trainer.unwrap_or_default()))
}

/// Writes the settings as a file for `--config`.
pub(crate) fn to_file<S: Default + Serialize + DeserializeOwned>(
    settings: &S,
    trainer: Table,
) -> Result<String> {
    let defaults = to_table(&S::default())?;
    let mut all = with_omitted_settings(round_trip::<S>, &defaults, to_table(settings)?);
    all.insert(TRAINER.into(), trainer.into());
    to_toml(all)
}
