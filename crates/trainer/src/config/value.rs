//! Reads the value of one of the builder's settings.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use nilas_core::internal::parsed;
use nilas_core::{ClipAlgorithm, Compile, Limit, Resume, Seed, ValCheckInterval};
use nilas_distributed::Engine;
use nilas_precision::PrecisionMode;
use serde::Deserialize;
use serde_json::Value;

use crate::hardware::Accelerator;

/// A setting's type. It is read by `serde`, and this adds the forms that types of other crates lack.
pub(crate) trait Setting: Sized {
    fn read(value: Value) -> serde_json::Result<Self>;
}

/// Implements [`Setting`] for each type by a function from the value.
macro_rules! read_by {
    ($($($type:ty),* => $read:expr;)*) => {$($(
        impl Setting for $type {
            fn read(value: Value) -> serde_json::Result<Self> {
                $read(value)
            }
        }
    )*)*};
}

read_by! {
    bool, f64, PathBuf, Vec<usize>, Accelerator, ClipAlgorithm, Compile, Engine, Limit, PrecisionMode, Resume => Self::deserialize;
    u64, usize => |value| parsed(value).map(|Count(count)| count as Self);
    Seed => |value| parsed(value).map(|Count(seed)| Seed(seed));
    Duration => |value| parsed(value).map(|Time(time)| time);
    ValCheckInterval => |value: Value| Ok(match value {
        // A number in quotes is still a count or a fraction, and not a number of seconds.
        Value::String(ref text) if text.parse::<f64>().is_ok() => {
            return Err(serde::de::Error::custom(format!("{text} is no count or fraction")));
        }
        Value::String(_) => Self::Time(Duration::read(value)?),
        Value::Number(_) if value.is_f64() => Self::Fraction(f64::read(value)?),
        _ => Self::Batches(usize::read(value)?),
    });
}

/// Lightning's `-1` and `"auto"` also mean that a setting isn't set.
impl<V: Setting> Setting for Option<V> {
    fn read(value: Value) -> serde_json::Result<Self> {
        if value.is_null() || value == -1 || value == "auto" {
            return Ok(None);
        }
        V::read(value).map(Some)
    }
}

struct Count(u64);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        text.parse()
            .map(Self)
            .map_err(|_| format!("expected a whole number of 0 or more, not {text}"))
    }
}

struct Time(Duration);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let seconds =
            text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let time = seconds.or_else(|| clock_time(text));
        time.map(Self).ok_or_else(|| format!("expected seconds or \"DD:HH:MM:SS\", not {text}"))
    }
}

fn clock_time(text: &str) -> Option<Duration> {
    let parts: Vec<u32> =
        text.split(':').map(|part| part.trim().parse().ok()).collect::<Option<_>>()?;
    let seconds =
        parts.iter().rev().zip([1, 60, 3600, 86400]).map(|(&count, unit)| u64::from(count) * unit);
    (3..=4).contains(&parts.len()).then(|| Duration::from_secs(seconds.sum()))
}
