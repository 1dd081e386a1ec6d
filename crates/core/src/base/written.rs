//! Reads a setting as people write it in a file, a flag or a variable: as text or as a number.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::json::as_plain_text;

/// For `deserialize_with`: parses a value's text, so that `16` and `"16"` are the same.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    input: D,
) -> Result<T, D::Error> {
    let value = Value::deserialize(input)?;
    let text = as_plain_text(&value);
    if value.is_null() || text.is_empty() {
        return Err(D::Error::custom("it is empty"));
    }
    text.parse().map_err(D::Error::custom)
}

/// Implements `Deserialize` for types by their `FromStr`.
#[doc(hidden)]
#[macro_export]
macro_rules! deserialize_by_parsing {
    ($($type:ty),*) => {$(
        impl<'de> ::serde::Deserialize<'de> for $type {
            fn deserialize<D: ::serde::Deserializer<'de>>(input: D) -> ::std::result::Result<Self, D::Error> {
                $crate::internal::parsed(input)
            }
        }
    )*};
}
