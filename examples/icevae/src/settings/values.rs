//! Settings that can be written as text or as a number.

use std::fmt::Display;
use std::str::FromStr;

use nilas_trainer::core::Limit;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Rows and columns.
#[derive(Clone, Copy)]
pub struct Size(pub [usize; 2]);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let sides = text.trim_matches(['[', ']']).split(['*', 'x', 'X', '×', ',']);
        match sides.map(|side| side.trim().parse()).collect::<Vec<_>>()[..] {
            [Ok(rows), Ok(columns)] => Ok(Self([rows, columns])),
            _ => Err(format!("{text:?} is no size like 448*304 or 448x304")),
        }
    }
}

pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Result<T, D::Error> {
    let text = match Value::deserialize(input)? {
        Value::String(text) => text,
        other => other.to_string(),
    };
    if text.is_empty() {
        return Err(D::Error::custom("it is empty"));
    }
    text.parse().map_err(D::Error::custom)
}

pub fn optional<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    parsed(input).map(Some)
}

/// As in Lightning, a whole number counts batches and a float is a fraction.
pub fn limit<'de, D: Deserializer<'de>>(input: D) -> Result<Limit, D::Error> {
    let text: String = parsed(input)?;
    match (text.parse(), text.parse()) {
        (Ok(batches), _) => Ok(Limit::Batches(batches)),
        (_, Ok(fraction @ 0.0..=1.0)) => Ok(Limit::Fraction(fraction)),
        _ => Err(D::Error::custom(format!("{text} is no count of batches or fraction up to 1.0"))),
    }
}

pub fn paths<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<std::path::PathBuf>, D::Error> {
    Vec::<Value>::deserialize(input)?
        .into_iter()
        .map(|path| parsed(path).map_err(D::Error::custom))
        .collect()
}
