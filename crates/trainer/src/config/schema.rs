//! Asks the settings' types what they accept.

use nilas_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

/// Settings by name.
pub type Table = Map<String, Value>;

/// Reads a table as a program's settings, and returns what they then hold. The result lists every
/// setting, with a null for one that isn't set. An error is `serde`'s message.
pub type Schema = fn(&Value) -> std::result::Result<Value, String>;

/// The [`Schema`] of a `serde` struct.
pub fn round_trip<S: Serialize + DeserializeOwned>(
    table: &Value,
) -> std::result::Result<Value, String> {
    let settings = S::deserialize(table).map_err(|cause| cause.to_string())?;
    to_table(&settings).map(Value::Object).map_err(|cause| cause.to_string())
}

/// Converts settings to a table. It goes through text, so that an `f32` keeps its short form.
pub fn to_table(settings: &impl Serialize) -> Result<Table> {
    let text = serde_json::to_string(settings)?;
    serde_json::from_str(&text)
        .map_err(|_| Error::invalid("a program's settings must be a struct with named fields"))
}

pub(super) fn get<'a>(table: &'a Value, path: &[String]) -> Option<&'a Value> {
    path.iter().try_fold(table, |table, key| table.get(key))
}

/// Returns `table` with `value` at `path`.
pub(super) fn with(table: &Value, path: &[String], value: Value) -> Value {
    let Some((key, rest)) = path.split_first() else { return value };
    let mut fields = table.as_object().cloned().unwrap_or_default();
    fields.insert(key.clone(), with(&table[key], rest, value));
    fields.into()
}

/// Returns `table` without the value at `path`.
pub(super) fn without(table: &Value, path: &[String]) -> Value {
    let mut table = table.clone();
    if let Some((key, parent)) = path.split_last()
        && let Some(Value::Object(fields)) =
            parent.iter().try_fold(&mut table, |table, key| table.get_mut(key))
    {
        fields.remove(key);
    }
    table
}

/// Puts a value that no setting accepts at `path`, and returns the error, which tells what type the
/// setting has. There is no error for a key that `serde` ignores.
fn probe(schema: Schema, table: &Value, path: &[String]) -> Option<String> {
    schema(&with(table, path, json!([[{ "": [null] }]]))).err()
}

/// Whether `path` names a setting in `table`, which the schema accepts and reads as `held`.
pub(super) fn is_setting(schema: Schema, table: &Value, held: &Value, path: &[String]) -> bool {
    // A setting that isn't serialized, such as a secret, is missing from `held`.
    get(held, path).is_some() || probe(schema, table, path).is_some()
}

/// Whether the setting at `path` is a `PathBuf`, or a list of them. An untagged enum hides the
/// types of its fields, and text that starts with `~/` is most likely a path, so those count too.
pub(super) fn is_path(schema: Schema, table: &Value, path: &[String]) -> bool {
    probe(schema, table, path).is_some_and(|error| {
        error.contains("expected path string") || error.contains("untagged enum")
    })
}

/// Whether a number became infinite or zero when it was read, as `1e39` and `1e-50` do in an `f32`.
pub(super) fn is_out_of_range(given: &Value, held: &Value) -> bool {
    match (given, held) {
        // JSON writes an infinity as null.
        (Value::Number(_), Value::Null) => true,
        (Value::Number(given), Value::Number(held)) => {
            held.as_f64() == Some(0.0) && given.as_f64() != Some(0.0)
        }
        (Value::Array(given), Value::Array(held)) => {
            given.iter().zip(held).any(|(given, held)| is_out_of_range(given, held))
        }
        (Value::Object(given), Value::Object(_)) => given
            .iter()
            .any(|(key, given)| held.get(key).is_some_and(|held| is_out_of_range(given, held))),
        _ => false,
    }
}
