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
    path.iter().try_fold(table, |table, key| match table {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        table => table.get(key),
    })
}

/// Returns `table` with `value` at `path`, where a number picks an item of a list.
pub(super) fn with(table: &Value, path: &[String], value: Value) -> Value {
    let Some((key, rest)) = path.split_first() else { return value };
    if let (Value::Array(items), Ok(index)) = (table, key.parse::<usize>())
        && index < items.len()
    {
        let mut items = items.clone();
        items[index] = with(&items[index], rest, value);
        return items.into();
    }
    let mut fields = table.as_object().cloned().unwrap_or_default();
    fields.insert(key.clone(), with(&table[key], rest, value));
    fields.into()
}

/// Returns `table` without the value at `path`.
pub(super) fn without(table: &Value, path: &[String]) -> Value {
    if let Some((key, parent)) = path.split_last()
        && let Some(Value::Object(fields)) = get(table, parent)
    {
        let mut fields = fields.clone();
        fields.remove(key);
        return with(table, parent, fields.into());
    }
    table.clone()
}

/// Lists the paths of all keys below `path`, also in lists of tables. A table comes before its keys.
pub(super) fn keys_under(table: &Value, path: &[String]) -> Vec<Vec<String>> {
    let child = |key: String| [path, &[key]].concat();
    let mut paths = Vec::new();
    match get(table, path) {
        Some(Value::Object(fields)) => {
            for path in fields.keys().cloned().map(child) {
                paths.push(path.clone());
                paths.extend(keys_under(table, &path));
            }
        }
        Some(Value::Array(items)) => {
            for index in 0..items.len() {
                paths.extend(keys_under(table, &child(index.to_string())));
            }
        }
        _ => {}
    }
    paths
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

/// Whether the setting at `path` names a variant of an enum.
pub(super) fn is_tag(schema: Schema, table: &Value, path: &[String]) -> bool {
    schema(&with(table, path, "\0".into())).is_err_and(|error| error.contains("unknown variant"))
}

/// Whether a number became infinite or zero when it was read, as `1e39` and `1e-50` do in an `f32`.
pub(super) fn is_out_of_range(given: &Value, held: &Value) -> bool {
    // An ordinary number may be held as another too, as in a set, which has an order of its own.
    let is_ordinary =
        |number: &Value| number.as_f64().is_some_and(|x| x == 0.0 || (x as f32).is_normal());
    match (given, held) {
        // JSON writes an infinity as null.
        (Value::Number(_), _) => !is_ordinary(given) && (held.is_null() || *held == 0.0),
        (Value::Array(given), Value::Array(held)) => {
            given.iter().zip(held).any(|(given, held)| is_out_of_range(given, held))
        }
        (Value::Object(given), Value::Object(_)) => given
            .iter()
            .any(|(key, given)| held.get(key).is_some_and(|held| is_out_of_range(given, held))),
        _ => false,
    }
}
