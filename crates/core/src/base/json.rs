//! Settings and states as JSON.

use serde_json::Value;

use super::error::{Error, Result};

/// `serde_json` reads 127 levels, and a checkpoint puts a few around each value.
const MAX_DEPTH: usize = 120;

/// Nested settings as rows, with names such as `model/width`.
pub fn flatten(settings: &Value) -> Vec<(String, &Value)> {
    let mut rows = Vec::new();
    for (name, value) in settings.as_object().into_iter().flatten() {
        if value.is_object() {
            for (inner, value) in flatten(value) {
                rows.push((format!("{name}/{inner}"), value));
            }
        } else {
            rows.push((name.clone(), value));
        }
    }
    rows
}

/// A string without its quotes, and any other value as JSON.
pub fn as_plain_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn children(value: &Value) -> impl Iterator<Item = &Value> {
    let items = value.as_array().into_iter().flatten();
    items.chain(value.as_object().into_iter().flat_map(|fields| fields.values()))
}

/// Fails if a checkpoint that holds `value` couldn't be read back.
pub(crate) fn check_depth(value: &Value, what: &str) -> Result<()> {
    let mut level = vec![value];
    for _ in 0..=MAX_DEPTH {
        level = level.into_iter().flat_map(children).collect();
        if level.is_empty() {
            return Ok(());
        }
    }
    Err(Error::invalid(format!("{what} can't be saved: it is nested more than {MAX_DEPTH} deep")))
}

/// How many nulls `value` has. `serde_json` writes one for each number that isn't finite.
pub(crate) fn count_nulls(value: &Value) -> usize {
    usize::from(value.is_null()) + children(value).map(count_nulls).sum::<usize>()
}

/// For `#[serde(with)]` on an `Option<f64>`: one that isn't finite becomes text, and so comes back.
pub(crate) mod any_float {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Number(f64),
        Text(String),
    }

    pub fn serialize<S: Serializer>(value: &Option<f64>, to: S) -> Result<S::Ok, S::Error> {
        let store = |value: f64| match value.is_finite() {
            true => Stored::Number(value),
            false => Stored::Text(value.to_string()),
        };
        value.map(store).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<f64>, D::Error> {
        match Option::deserialize(from)? {
            None => Ok(None),
            Some(Stored::Number(value)) => Ok(Some(value)),
            Some(Stored::Text(text)) => text.parse().map(Some).map_err(Error::custom),
        }
    }
}
