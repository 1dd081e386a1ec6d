//! Reads and writes TOML.

use std::path::Path;

use nilas_core::{Error, Result, files};
use serde_json::Value;

use super::schema::Table;

/// TOML has no null, so this word stands for it.
pub(super) const NONE: &str = "none";

/// Reads a TOML file.
pub fn read_toml(path: &Path) -> Result<Table> {
    parse_toml(&files::read_text(&files::expand_home(path))?)
        .map_err(|cause| Error::read_failed(path, cause))
}

/// Parses the text of a TOML file.
pub fn parse_toml(text: &str) -> Result<Table> {
    // A word processor curls quotes, and pasted text brings spaces that don't break.
    let straightened =
        || text.replace(['“', '”'], "\"").replace(['‘', '’'], "'").replace('\u{a0}', " ");
    let table: toml::Table = text.parse().or_else(|cause| {
        straightened().parse().map_err(|_| Error::invalid(&cause).with_source(cause))
    })?;
    Ok(table.into_iter().map(|(key, value)| (key, from_toml(value))).collect())
}

/// Parses one TOML value, or a list that lacks its brackets.
pub(super) fn parse_value(text: &str) -> Option<Value> {
    text.parse().or_else(|_| format!("[{text}]").parse()).ok().map(from_toml)
}

fn from_toml(value: toml::Value) -> Value {
    match value {
        toml::Value::Datetime(date) => date.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(from_toml).collect(),
        toml::Value::Table(table) => {
            table.into_iter().map(|(key, value)| (key, from_toml(value))).collect()
        }
        // JSON would turn it into a null, which reads as "not set".
        toml::Value::Float(number) if !number.is_finite() => number.to_string().into(),
        other => serde_json::to_value(other).unwrap_or_default(),
    }
}

/// Writes settings as a file that gives the same settings when it is read.
pub fn to_toml(table: Table) -> Result<String> {
    fn without_nulls(value: Value) -> Value {
        match value {
            Value::Null => NONE.into(),
            Value::Array(items) => items.into_iter().map(without_nulls).collect(),
            Value::Object(fields) => {
                fields.into_iter().map(|(key, value)| (key, without_nulls(value))).collect()
            }
            other => other,
        }
    }
    toml::to_string(&without_nulls(table.into()))
        .map_err(|cause| Error::invalid(format!("the settings can't be written as TOML: {cause}")))
}
