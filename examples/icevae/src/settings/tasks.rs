//! Lays a task file and the user's flags over a built-in task.

use std::path::Path;

use nilas_models::{DataOptions, IceVaeConfig, Training};
use nilas_trainer::config::{Layers, RelativePaths, Table, parse_toml, read_toml, to_table};
use nilas_trainer::core::{Error, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::run::{Settings, UNSET};

/// Each task's name and file, and the `squared_error_steps` of a run whose hyperparameters don't
/// list any. The first task has every setting, and is the base of the others.
const TASKS: [(&str, &str, u64); 5] = [
    ("25km_525", include_str!("../../tasks/25km_525.toml"), 0),
    ("nsidc", include_str!("../../tasks/nsidc.toml"), 0),
    ("native", include_str!("../../tasks/native.toml"), 200),
    ("demo", include_str!("../../tasks/demo.toml"), 0),
    ("tiny", include_str!("../../tasks/tiny.toml"), 200),
];

/// Reads the settings of `task`, which is a name or a file, under `--set` and the other flags.
pub fn read(task: &Path, assignments: &[String], flags: Table) -> Result<Settings> {
    let is_file = task.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml"));
    let mut file = if is_file { read_toml(task)? } else { Table::new() };
    let base = if is_file { take_base(&mut file, task)? } else { task.display().to_string() };
    let Some((_, text, unlisted_steps)) = TASKS.iter().find(|(name, ..)| *name == base) else {
        let names = TASKS.map(|(name, ..)| name).join(", ");
        let message = format!("there is no task {base:?}; choose one of {names}, or a .toml file");
        return Err(if is_file { Error::reading(task, message) } else { Error::invalid(message) });
    };
    let mut defaults = parse_toml(TASKS[0].1)?;
    defaults.extend(parse_toml(text)?);

    let assigned = assignments.iter().filter_map(|text| Some(text.split_once('=')?.0.trim()));
    let lifts = [
        epochs_lifted_by(file.keys().map(String::as_str)),
        epochs_lifted_by(assigned.chain(flags.keys().map(String::as_str))),
    ];
    let layered = |[by_file, by_flags]: [Table; 2]| {
        let mut layers = Layers::new(schema, defaults.clone())?;
        layers.add_table(by_file);
        layers.add_file(file.clone(), task, RelativePaths::BesideTheFile);
        layers.add_table(by_flags);
        layers.add_assignments(assignments)?;
        layers.add_table(flags.clone());
        split(layers.finish()?).map_err(Error::invalid)
    };
    let mut settings = layered(lifts)?;
    // `max_steps = "none"` sets no limit that could take the place of `max_epochs`.
    if settings.run.max_steps.is_none() {
        settings = layered(Default::default())?;
    }
    settings.name = task.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    settings.unlisted_squared_error_steps = *unlisted_steps;
    settings.check().map(|()| settings)
}

/// Removes the key `base` from a task file, and returns the task that it names.
fn take_base(file: &mut Table, path: &Path) -> Result<String> {
    ensure!(
        !file.is_empty(),
        "{} has no setting; for the full model, write base = \"25km_525\"",
        path.display()
    );
    let key = file.keys().find(|key| key.eq_ignore_ascii_case("base")).cloned();
    Ok(match key.and_then(|key| file.remove(&key)) {
        Some(Value::String(name)) => name,
        Some(other) => other.to_string(),
        None => TASKS[0].0.to_owned(),
    })
}

/// A layer that gives `max_steps` lifts the `max_epochs` of the layers below it.
fn epochs_lifted_by<'a>(mut keys: impl Iterator<Item = &'a str>) -> Table {
    if keys.any(|key| key.replace('-', "_").eq_ignore_ascii_case("max_steps")) {
        return Table::from_iter([("max_epochs".to_owned(), Value::Null)]);
    }
    Table::new()
}

fn schema(table: &Value) -> std::result::Result<Value, String> {
    let table = table.as_object().cloned().unwrap_or_default();
    let settings = split(table.clone()).map_err(|cause| cause.to_string())?;
    // The run's settings can't be serialized, so the values that they accepted stand for them.
    let mut held: Table = UNSET.map(|name| (name.to_owned(), Value::Null)).into_iter().collect();
    held.extend(table);
    for part in
        [to_table(&settings.model), to_table(&settings.training), to_table(&settings.options)]
    {
        held.extend(part.map_err(|cause| cause.to_string())?);
    }
    Ok(held.into())
}

/// Deals the flat table of a task out to the structs that it describes.
fn split(written: Table) -> serde_json::Result<Settings> {
    let mut rest = written.clone();
    // The first report's configuration spells it so, and the model accepts both spellings.
    let misspelt = rest.remove_entry("temperal_downsample");
    // `concentration = "none"` says that no variable is concentration, which differs from not saying.
    if let Some(name @ Value::Null) = rest.get_mut("concentration") {
        *name = "none".into();
    }
    Ok(Settings {
        name: String::new(),
        model: take::<IceVaeConfig>(&mut rest, misspelt)?,
        training: take::<Training>(&mut rest, None)?,
        options: take::<DataOptions>(&mut rest, None)?,
        run: serde_json::from_value(rest.into())?,
        written,
        unlisted_squared_error_steps: 0,
    })
}

/// Moves the fields of `S` out of `table`, and reads them together with `extra`.
fn take<S: Default + Serialize + DeserializeOwned>(
    table: &mut Table,
    extra: Option<(String, Value)>,
) -> serde_json::Result<S> {
    let fields: Table = serde_json::from_value(serde_json::to_value(S::default())?)?;
    let own = fields.keys().filter_map(|key| table.remove_entry(key)).chain(extra);
    serde_json::from_value(Value::Object(own.collect()))
}
