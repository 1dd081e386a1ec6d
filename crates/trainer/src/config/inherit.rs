//! Recovers settings from their serialized form, which `skip_serializing_if` leaves incomplete.

use serde_json::{Value, json};

use super::schema::{Schema, Table, get, with};

/// Lays those of a checkpoint's hyperparameters that are settings over `defaults`.
pub(super) fn inherit(schema: Schema, defaults: &Value, hyperparameters: &Value) -> Value {
    let mut table = defaults.clone();
    let Some(stored) = hyperparameters.as_object() else { return table };
    // The fields of a flattened enum are valid only together.
    let mut together = defaults.as_object().cloned().unwrap_or_default();
    together.extend(stored.clone());
    if schema(&together.clone().into()).is_ok() {
        table = together.into();
    } else {
        // The task's own hyperparameters are among them, and one may share a setting's name.
        for (key, value) in stored {
            let changed = with(&table, std::slice::from_ref(key), value.clone());
            if schema(&changed).is_ok() {
                table = changed;
            }
        }
    }
    restore_omitted(schema, table, defaults, hyperparameters, &[])
}

/// Returns the serialized settings `held` with the values that serializing left out, so that
/// reading them over `defaults` gives the same settings again.
pub fn with_omitted_settings(schema: Schema, defaults: &Table, held: Table) -> Table {
    let held = Value::Object(held);
    match restore_omitted(schema, held.clone(), &defaults.clone().into(), &held, &[]) {
        Value::Object(table) => table,
        _ => Table::new(),
    }
}

/// Finds each setting under `path` that `defaults` has and `stored` lacks. If an empty value makes
/// the serializer skip that setting, it had that value. Otherwise the setting is newer than
/// `stored`, and stays as it is.
fn restore_omitted(
    schema: Schema,
    mut table: Value,
    defaults: &Value,
    stored: &Value,
    path: &[String],
) -> Value {
    let Some(stored_fields) = stored.as_object() else { return table };
    for (key, default) in defaults.as_object().into_iter().flatten() {
        let path = [path, std::slice::from_ref(key)].concat();
        if let Some(stored) = stored_fields.get(key) {
            table = restore_omitted(schema, table, default, stored, &path);
            continue;
        }
        let is_written = |table: &Value| schema(table).map(|held| get(&held, &path).is_some());
        // The key may belong to an enum's default variant, which `stored` has replaced.
        if is_written(&with(&table, &path, default.clone())) != Ok(true) {
            continue;
        }
        for empty in [json!(null), json!([]), json!(""), json!(false), json!(0), json!({})] {
            let changed = with(&table, &path, empty);
            if is_written(&changed) == Ok(false) {
                table = changed;
                break;
            }
        }
    }
    table
}
