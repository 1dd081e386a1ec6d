//! Lays files and `--set` over a program's default settings.

use std::marker::PhantomData;

use nilas_trainer::core::internal::flatten;
use nilas_trainer::core::{Error, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::parts::typed;

/// TOML has no null.
const NONE: &str = "none";

pub(crate) struct Layers<S> {
    table: Value,
    /// The keys that have been given.
    given: Vec<Vec<String>>,
    /// The key since which the table hasn't been valid. A later one may mend that, as when an
    /// enum's tag comes before its fields.
    fault: Option<String>,
    settings: PhantomData<S>,
}

/// Through text, so that an `f32` keeps its short form.
pub(crate) fn to_table(settings: &impl Serialize) -> Result<Map<String, Value>> {
    let text = serde_json::to_string(settings)?;
    serde_json::from_str(&text)
        .map_err(|_| Error::invalid("a program's settings must be a struct with named fields"))
}

impl<S: Default + Serialize + DeserializeOwned> Layers<S> {
    pub fn new() -> Result<Self> {
        let table = to_table(&S::default())?;
        ensure!(!table.contains_key("trainer"), "a program's setting can't be named trainer");
        Ok(Self { table: table.into(), given: Vec::new(), fault: None, settings: PhantomData })
    }

    /// Takes those of a checkpoint's hyperparameters that are settings.
    pub fn inherit(&mut self, hyperparameters: &Value) {
        for (key, value) in hyperparameters.as_object().into_iter().flatten() {
            let mut table = self.table.clone();
            if let Some(own) = table.get_mut(key) {
                *own = value.clone();
                // The task's own hyperparameter of that name may be another thing.
                if S::deserialize(&table).is_ok() {
                    self.table = table;
                }
            }
        }
    }

    /// Sets a value of a file's. A table is set key by key.
    pub fn set(&mut self, path: &[String], value: Value) {
        match value {
            Value::Object(fields) if !fields.is_empty() || path.is_empty() => {
                for (key, value) in fields {
                    self.set(&[path, &[key]].concat(), value);
                }
            }
            value if value == NONE => self.set_first_that_fits(path, vec![Value::Null, value]),
            value => self.set_first_that_fits(path, vec![value]),
        }
    }

    /// Sets a value that was typed without quotes, as what the setting's type asks for.
    pub fn set_text(&mut self, path: &[String], text: &str) {
        let typed = typed(text);
        if typed.is_object() && !self.current(path).is_string() {
            return self.set(path, typed);
        }
        let is_quoted = typed.is_string() && text.starts_with(['"', '\'']);
        let plain = if is_quoted { typed.clone() } else { text.into() };
        let words: Value = text.split(',').map(str::trim).collect();
        let mut readings = vec![typed.clone(), json!([typed]), words];
        // `a,b` is two words for a list, and `1.10` stays as it is for a text.
        readings.swap(1, if text.contains(',') { 2 } else { 1 });
        readings.insert(if self.current(path).is_string() { 0 } else { 1 }, plain);
        if text.eq_ignore_ascii_case(NONE) || text == "null" {
            readings.insert(0, Value::Null);
        }
        self.set_first_that_fits(path, readings);
    }

    fn current(&self, path: &[String]) -> &Value {
        path.iter().fold(&self.table, |table, key| &table[key])
    }

    fn set_first_that_fits(&mut self, path: &[String], readings: Vec<Value>) {
        self.given.push(path.to_vec());
        let tables = [false, true].into_iter().flat_map(|replaces_variant| {
            let table = &self.table;
            readings.iter().map(move |value| with(table, path, value, replaces_variant))
        });
        if let Some(table) = tables.into_iter().find(|table| S::deserialize(table).is_ok()) {
            (self.table, self.fault) = (table, None);
        } else if let Some(value) = readings.iter().find(|value| !value.is_null()) {
            self.table = with(&self.table, path, value, false);
            self.fault.get_or_insert(path.join("."));
        }
    }

    pub fn finish(self) -> Result<S> {
        let settings = S::deserialize(&self.table).map_err(|cause| match &self.fault {
            Some(key) => Error::invalid(format!("the setting {key}: {cause}")),
            None => Error::invalid(format!("the default settings can't be read back: {cause}")),
        })?;
        let kept = Value::from(to_table(&settings)?);
        for path in &self.given {
            // Serde passes over a key that it doesn't know, whatever its value.
            let is_kept = path.iter().try_fold(&kept, |table, key| table.get(key)).is_some();
            let nonsense = with(&self.table, path, &json!([[{ "": [null] }]]), false);
            if !is_kept && S::deserialize(&nonsense).is_ok() {
                let known: Vec<_> =
                    flatten(&kept).into_iter().map(|(name, _)| name.replace('/', ".")).collect();
                return Err(Error::invalid(format!(
                    "there is no setting {}; there are {}, and the trainer's, such as trainer.max_epochs",
                    path.join("."),
                    known.join(", ")
                )));
            }
        }
        Ok(settings)
    }
}

/// `table` with `value` at `path`. An enum is a table of one key, which another variant replaces.
fn with(table: &Value, path: &[String], value: &Value, replaces_variant: bool) -> Value {
    let Some((key, rest)) = path.split_first() else { return value.clone() };
    let mut fields = table.as_object().cloned().unwrap_or_default();
    if replaces_variant && fields.len() == 1 && !fields.contains_key(key) {
        fields.clear();
    }
    fields.insert(key.clone(), with(&table[key], rest, value, replaces_variant));
    fields.into()
}

/// As a file that [`Layers::set`] reads back.
pub(crate) fn to_toml(table: Map<String, Value>) -> Result<String> {
    fn without_nulls(value: Value) -> Value {
        match value {
            Value::Null => NONE.into(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, value)| (key, without_nulls(value))).collect()
            }
            other => other,
        }
    }
    toml::to_string(&without_nulls(table.into()))
        .map_err(|cause| Error::invalid(format!("the settings can't be written as TOML: {cause}")))
}
