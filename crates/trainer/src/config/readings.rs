//! Lists the values that a user may have meant, with the likeliest first.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::schema::{get, keys_under, with};
use super::text::{NONE, parse_value};

/// Up to this size, an `f64` holds every whole number.
const LARGEST_EXACT: f64 = (1u64 << 53) as f64;

/// The readings of a value from a file, which has a type of its own. A quoted path is taken as
/// it is, commas included.
pub(super) fn of_value(value: &Value, is_path: bool) -> Vec<Value> {
    let mut readings = Vec::new();
    if value == NONE {
        readings.push(Value::Null);
    }
    readings.extend(with_nulls_in_tables(value));
    readings.push(value.clone());
    match value {
        Value::String(_) if is_path => readings.push(json!([value])),
        Value::String(text) => readings.extend(of_text(text.trim(), true)),
        Value::Array(items) => {
            readings.push(items.iter().map(as_number_or_none).collect());
            readings.push(items.iter().map(as_text).collect());
        }
        // A float is never read as text, since `1.10` has lost its last digit by now.
        Value::Number(_) | Value::Bool(_) => {
            let whole = as_number_or_none(value);
            readings.extend([json!([value]), json!([whole]), whole]);
            readings.extend([as_text(value), json!([as_text(value)])]);
        }
        Value::Null | Value::Object(_) => {}
    }
    without_repeats(readings)
}

/// The readings of a value that was typed on a command line or in the environment, where nothing
/// needs quotes. With `prefers_text`, `1.10` is tried as text before it is tried as a number.
pub(super) fn of_text(text: &str, prefers_text: bool) -> Vec<Value> {
    let mut readings = Vec::new();
    if text.eq_ignore_ascii_case(NONE) || text == "null" {
        readings.push(Value::Null);
    }
    let parsed = parse_value(text).unwrap_or_else(|| text.into());
    readings.extend(with_nulls_in_tables(&parsed));
    let is_quoted = parsed.is_string() && text.starts_with(['"', '\'']);
    let plain = if is_quoted { parsed.clone() } else { text.into() };
    if prefers_text {
        readings.extend([plain.clone(), parsed.clone()]);
    } else {
        readings.extend([parsed.clone(), plain.clone()]);
    }
    readings.push(as_number_or_none(&plain));
    if !is_quoted {
        let within = |open, close| text.strip_prefix(open)?.strip_suffix(close);
        let inner = within('[', ']').or(within('(', ')')).unwrap_or(text);
        let words: Vec<Value> = inner.split(',').map(|word| word.trim().into()).collect();
        readings.push(words.iter().map(as_number_or_none).collect());
        readings.push(words.into());
    }
    readings.extend([json!([plain]), text.to_lowercase().into()]);
    without_repeats(readings)
}

/// The readings of a list of tables in which `"none"` stands for null. Under some keys it may be plain
/// text, so there is a reading for each choice of keys, and the one with all of them comes first.
fn with_nulls_in_tables(list: &Value) -> Vec<Value> {
    const MAX_READINGS: usize = 128;
    let mut places_by_key = BTreeMap::<_, Vec<_>>::new();
    for path in keys_under(list, &[]) {
        if get(list, &path).is_some_and(|value| value == NONE) {
            places_by_key.entry(path.last().cloned()).or_default().push(path);
        }
    }
    // Each reading goes with the number of keys that it leaves as text.
    let mut readings = vec![(0, list.clone())];
    for places in places_by_key.values() {
        let mut longer = Vec::new();
        for (texts, reading) in readings {
            let nulls = places.iter().fold(reading.clone(), |all, at| with(&all, at, Value::Null));
            longer.extend([(texts, nulls), (texts + 1, reading)]);
        }
        longer.sort_by_key(|(texts, _)| *texts);
        longer.truncate(MAX_READINGS);
        readings = longer;
    }
    readings.into_iter().map(|(_, reading)| reading).filter(|reading| reading != list).collect()
}

/// Reads the numbers that Python accepts and TOML doesn't, such as `.5`, `2.` and 2⁶⁴ − 1.
fn loose_number(text: &str) -> Option<Value> {
    let float = || serde_json::Number::from_f64(text.parse().ok()?);
    text.parse::<u64>().ok().map(Into::into).or_else(float).map(Value::Number)
}

/// Reads `"3"` as 3, `"True"` as true, `1e4` as 10000 and `"None"` as null.
fn as_number_or_none(value: &Value) -> Value {
    let value = match value.as_str().map(|text| text.trim().to_lowercase()) {
        Some(text) if text == NONE => Value::Null,
        Some(text) => parse_value(&text)
            .filter(|parsed| parsed.is_number() || parsed.is_boolean())
            .or_else(|| loose_number(&text))
            .unwrap_or_else(|| value.clone()),
        None => value.clone(),
    };
    match value.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < LARGEST_EXACT => {
            (number as i64).into()
        }
        _ => value,
    }
}

fn as_text(value: &Value) -> Value {
    if value.is_i64() { value.to_string().into() } else { value.clone() }
}

fn without_repeats(readings: Vec<Value>) -> Vec<Value> {
    let mut distinct = Vec::new();
    for reading in readings {
        if !distinct.contains(&reading) {
            distinct.push(reading);
        }
    }
    distinct
}
