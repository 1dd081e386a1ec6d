//! The builder's settings, from TOML and from the environment.

use std::path::{Path, PathBuf};
use std::time::Duration;

use nilas_core::{ClipAlgorithm, Error, Limit, Result, Resume, Seed, Task, ValCheckInterval};
use nilas_distributed::Engine;
use nilas_precision::PrecisionMode;
use toml::Value;

use crate::{Accelerator, TrainerBuilder};

/// A setting's type.
pub(crate) trait FromToml: Sized {
    fn from_toml(value: &Value) -> Result<Self>;
}

/// Implements [`FromToml`] by what a type is written as, and a pattern for each way.
macro_rules! from_toml {
    ($($type:ty, $expected:literal { $($pattern:pat $(if $guard:expr)? => $read:expr,)* })*) => {$(
        impl FromToml for $type {
            fn from_toml(value: &Value) -> Result<Self> {
                match value {
                    $($pattern $(if $guard)? => Ok($read),)*
                    _ => Err(Error::invalid(format!("expected {}, not {value}", $expected))),
                }
            }
        }
    )*};
}

from_toml! {
    bool, "true or false" { Value::Boolean(on) => *on, }
    u64, "a whole number of 0 or more" { Value::Integer(count @ 0..) => *count as u64, }
    usize, "a whole number of 0 or more" { Value::Integer(count @ 0..) => *count as usize, }
    Seed, "a whole number of 0 or more" { Value::Integer(seed @ 0..) => Seed(*seed as u64), }
    f64, "a number" {
        Value::Integer(number) => *number as f64,
        Value::Float(number) => *number,
    }
    PathBuf, "a path" { Value::String(path) => path.into(), }
    Vec<usize>, "a list of numbers" {
        Value::Array(items) => items.iter().map(usize::from_toml).collect::<Result<_>>()?,
    }
    Accelerator, "auto, cpu or cuda" { Value::String(name) => name.parse()?, }
    Resume, "auto, never or a path" { Value::String(text) => text.parse()?, }
    Engine, "an engine's name" { Value::String(name) => name.parse()?, }
    PrecisionMode, "a precision's name" {
        Value::String(name) => name.parse()?,
        Value::Integer(bits) => bits.to_string().parse()?,
    }
    ClipAlgorithm, "norm or value" {
        Value::String(name) if name == "norm" => Self::Norm,
        Value::String(name) if name == "value" => Self::Value,
    }
    Limit, "a count of batches or a fraction" {
        Value::Integer(count @ 0..) => Self::Batches(*count as usize),
        Value::Float(fraction) => Self::Fraction(*fraction),
    }
    ValCheckInterval, "a count of batches, a fraction or \"DD:HH:MM:SS\"" {
        Value::Integer(count @ 0..) => Self::Batches(*count as usize),
        Value::Float(fraction) => Self::Fraction(*fraction),
        text @ Value::String(_) => Self::Time(Duration::from_toml(text)?),
    }
    Duration, "seconds or \"DD:HH:MM:SS\"" {
        Value::Integer(seconds @ 0..) => Self::from_secs(*seconds as u64),
        Value::Float(seconds) => Self::try_from_secs_f64(*seconds).map_err(Error::invalid)?,
        Value::String(text) => clock_time(text).ok_or_else(|| Error::invalid(format!("{text:?} isn't DD:HH:MM:SS")))?,
    }
}

/// TOML has no null, so that is `"none"`, or Lightning's `-1` or `"auto"`.
impl<V: FromToml> FromToml for Option<V> {
    fn from_toml(value: &Value) -> Result<Self> {
        match value {
            Value::Integer(-1) => Ok(None),
            Value::String(word) if ["none", "auto"].contains(&word.to_lowercase().as_str()) => {
                Ok(None)
            }
            _ => V::from_toml(value).map(Some),
        }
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
            text.trim_start_matches('\u{feff}').parse().map_err(Error::invalid)?;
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
            let (name, text) = (name.to_string_lossy(), text.to_string_lossy());
            let Some(key) = name.strip_prefix("PL_TRAINER_") else { return Ok(builder) };
            let typed =
                text.to_lowercase().parse().ok().filter(|value: &Value| !value.is_datetime());
            let value = typed.unwrap_or_else(|| Value::String(text.to_string()));
            builder.set(&key.to_lowercase(), &value).map_err(|error| error.context(&name))
        })
    }
}
