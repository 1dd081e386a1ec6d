//! Lays task files and overrides on one another.

use std::path::Path;

use nilas_cli::parts::{parse_toml, typed};
use nilas_models::{DataOptions, IceVaeConfig, Training};
use nilas_trainer::core::{Error, Result, ensure, files};
use serde_json::{Map, Value};

use super::Settings;

/// The first has every setting, and is the base of the others.
const TASKS: [(&str, &str); 5] = [
    ("25km_525", include_str!("../../tasks/25km_525.toml")),
    ("nsidc", include_str!("../../tasks/nsidc.toml")),
    ("native", include_str!("../../tasks/native.toml")),
    ("demo", include_str!("../../tasks/demo.toml")),
    ("tiny", include_str!("../../tasks/tiny.toml")),
];
const PATHS: [&str; 6] = ["data", "out", "ckpt_dir", "min_values", "max_values", "land_mask"];
const LISTS: [&str; 7] =
    ["data", "variables", "axes", "dim_mult", "attn_scales", "temporal_downsample", "gpus"];

type Table = Map<String, Value>;

pub struct Layers {
    name: String,
    table: Table,
    base: Table,
}

impl Layers {
    /// A task by its name, or a file whose `base` names one.
    pub fn of_task(task: &Path) -> Result<Self> {
        if !task.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")) {
            return Self::of_name(&task.to_string_lossy());
        }
        let text = files::read_text(task)?;
        let read = || {
            let mut table = parse(&text)?;
            ensure!(
                !table.is_empty(),
                "it has no setting; for the full model, write base = \"25km_525\""
            );
            let base = table.remove("base").unwrap_or(TASKS[0].0.into());
            let mut layers = Self::of_name(base.as_str().unwrap_or(&base.to_string()))?;
            for (_, value) in table.iter_mut().filter(|(key, _)| PATHS.contains(&key.as_str())) {
                place_beside(task, value);
            }
            layers.name = task.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            layers.apply(table).map(|()| layers)
        };
        read().map_err(|cause| Error::reading(task, cause))
    }

    fn of_name(name: &str) -> Result<Self> {
        let Some((_, text)) = TASKS.iter().find(|(known, _)| *known == name) else {
            let names = TASKS.map(|(name, _)| name).join(", ");
            return Err(Error::invalid(format!(
                "there is no task {name:?}; choose one of {names}, or a .toml file"
            )));
        };
        let mut table = parse(TASKS[0].1)?;
        table.extend(parse(text)?);
        Ok(Self { name: name.to_owned(), base: table.clone(), table })
    }

    /// Takes the entries one by one, so that an error can name its key.
    pub fn apply(&mut self, layer: impl IntoIterator<Item = (String, Value)>) -> Result<()> {
        let layer: Vec<_> = layer.into_iter().map(|(key, value)| (spelt(&key), value)).collect();
        if layer.iter().any(|(key, _)| key == "max_steps") {
            self.table.remove("max_epochs");
        }
        for (key, mut value) in layer {
            if let Some(names) = value.as_str().filter(|_| key == "variables") {
                value = names.split(',').collect();
            }
            if LISTS.contains(&key.as_str()) && !value.is_array() {
                value = vec![value].into();
            }
            self.table.insert(key.clone(), value.clone());
            if let Err(cause) = self.read() {
                self.table.insert(key.clone(), plainly(value));
                self.read().map_err(|_| Error::invalid(format!("the setting {key}: {cause}")))?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Settings> {
        let settings = self.read().map_err(Error::invalid)?;
        settings.check().map(|()| settings)
    }

    fn read(&self) -> std::result::Result<Settings, String> {
        let mut rest = self.table.clone();
        let mut others = Vec::new();
        let mut take = |defaults: serde_json::Result<Value>| {
            let keys = defaults.iter().filter_map(Value::as_object).flat_map(Map::keys);
            others.extend(keys.clone().map(|key| format!(", `{key}`")));
            Value::Object(keys.filter_map(|key| rest.remove_entry(key)).collect())
        };
        let model = take(serde_json::to_value(IceVaeConfig::default()));
        let training = take(serde_json::to_value(Training::default()));
        let options = take(serde_json::to_value(DataOptions::default()));
        // Serde lists only one struct's keys.
        let explain = |cause: serde_json::Error| match cause.to_string() {
            unknown if unknown.starts_with("unknown field") => unknown + &others.concat(),
            other => other,
        };
        Ok(Settings {
            name: self.name.clone(),
            run: serde_json::from_value(rest.into()).map_err(explain)?,
            training: serde_json::from_value(training).map_err(explain)?,
            options: serde_json::from_value(options).map_err(explain)?,
            model: serde_json::from_value(model).map_err(explain)?,
            written: self.table.clone(),
            base: self.base.clone().into(),
        })
    }
}

/// Without quotes around numbers, and with words in lower case.
fn plainly(value: Value) -> Value {
    match value {
        Value::String(text) => typed(&text.trim().to_lowercase()),
        Value::Array(items) => items.into_iter().map(plainly).collect(),
        other => other,
    }
}

fn spelt(key: &str) -> String {
    match key.to_lowercase().replace('-', "_").as_str() {
        "variable" => "variables".into(),
        "axis" => "axes".into(),
        key => key.replace("temperal", "temporal"),
    }
}

/// Makes a task file's relative paths start at its folder.
fn place_beside(task: &Path, paths: &mut Value) {
    match paths {
        Value::Array(paths) => paths.iter_mut().for_each(|path| place_beside(task, path)),
        Value::String(path) if !path.is_empty() => {
            let written = path.replace('\\', "/");
            let at_home = written
                .strip_prefix("~/")
                .zip(std::env::home_dir())
                .map(|(rest, home)| home.join(rest));
            *path = at_home
                .unwrap_or_else(|| task.with_file_name(written))
                .to_string_lossy()
                .into_owned();
        }
        _ => {}
    }
}

fn parse(text: &str) -> Result<Table> {
    Ok(parse_toml(text)?.into_iter().map(|(key, value)| (spelt(&key), value)).collect())
}
