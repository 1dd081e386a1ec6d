//! The builder's settings, from TOML and from the environment.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use nilas_core::internal::parsed;
use nilas_core::{
    ClipAlgorithm, Compile, Error, Limit, Result, Resume, Seed, Task, ValCheckInterval,
};
use nilas_distributed::Engine;
use nilas_precision::PrecisionMode;
use serde::Deserialize;
use toml::Value;

use crate::{Accelerator, TrainerBuilder};

/// A setting's type. It is read by `serde`, and this adds the forms that types of other crates lack.
pub(crate) trait Setting: Sized {
    fn read(value: Value) -> std::result::Result<Self, toml::de::Error>;
}

/// Implements [`Setting`] for each type by a function from the value.
macro_rules! read_by {
    ($($($type:ty),* => $read:expr;)*) => {$($(
        impl Setting for $type {
            fn read(value: Value) -> std::result::Result<Self, toml::de::Error> {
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
        Value::String(_) => Self::Time(Duration::read(value)?),
        Value::Float(fraction) => Self::Fraction(fraction),
        _ => Self::Batches(usize::read(value)?),
    });
}

/// TOML has no null, so that is `"none"`, or Lightning's `-1` or `"auto"`.
impl<V: Setting> Setting for Option<V> {
    fn read(value: Value) -> std::result::Result<Self, toml::de::Error> {
        match &value {
            Value::Integer(-1) => Ok(None),
            Value::String(word) if ["none", "auto"].contains(&word.to_lowercase().as_str()) => {
                Ok(None)
            }
            _ => V::read(value).map(Some),
        }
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

impl<T: Task> TrainerBuilder<T> {
    /// Applies settings that are written in TOML, under the names of this builder's methods.
    ///
    /// A time is seconds or `"DD:HH:MM:SS"`, and an absent value is `"none"` or `-1`.
    pub fn toml(self, text: &str) -> Result<Self> {
        let table: toml::Table =
            text.parse().map_err(|cause| Error::invalid(&cause).with_source(cause))?;
        table.iter().try_fold(self, |builder, (key, value)| builder.set(key, value))
    }

    /// As [`toml`](Self::toml), from a file.
    pub fn config_file(self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.toml(&nilas_core::files::read_text(path)?)
            .map_err(|error| error.context(path.display()))
    }

    /// Applies variables such as `PL_TRAINER_MAX_EPOCHS=3`. Call it first to have them as defaults,
    /// as Lightning does, or last to let them win.
    pub fn environment(self) -> Result<Self> {
        std::env::vars_os().try_fold(self, |builder, (name, text)| {
            let name = name.to_string_lossy();
            let text = text.to_string_lossy();
            let Some(key) = name.strip_prefix("PL_TRAINER_") else { return Ok(builder) };
            let typed =
                text.to_lowercase().parse().ok().filter(|value: &Value| !value.is_datetime());
            let value = typed.unwrap_or_else(|| Value::String(text.to_string()));
            builder.set(&key.to_lowercase(), &value).map_err(|error| error.context(&name))
        })
    }
}
