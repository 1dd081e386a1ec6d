//! Settings that can be written as text or as a number.

use std::str::FromStr;

use nilas_trainer::core::Limit;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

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

nilas_trainer::core::deserialize_by_parsing!(Size);

/// Unlike the trainer's own check, this one names the file or flag.
pub fn limit<'de, D: Deserializer<'de>>(input: D) -> Result<Limit, D::Error> {
    match Limit::deserialize(input)? {
        Limit::Fraction(fraction) if fraction > 1.0 => Err(D::Error::custom(format!(
            "{fraction} is no count of batches or fraction up to 1.0"
        ))),
        limit => Ok(limit),
    }
}
