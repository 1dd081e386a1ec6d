use std::fmt;
use std::str::FromStr;

use burn::tensor::FloatDType;
use nilas_core::{Error, FullPrecision, NonFinite, Precision, Result, Stateful};
use serde_json::Value;

use crate::{LossScaler, autocast};

/// A precision by its Lightning name.
///
/// ```
/// use nilas_precision::PrecisionMode;
///
/// assert_eq!("bf16".parse::<PrecisionMode>()?.to_string(), "bf16-mixed");
/// # Ok::<(), nilas_precision::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PrecisionMode {
    /// `32-true` or `32`.
    #[default]
    F32,
    /// `16-mixed` or `16`: `f16` steps under a loss scaler, on a CPU too.
    F16Mixed,
    /// `bf16-mixed` or `bf16`: `bf16` steps, which need no scaler.
    Bf16Mixed,
}

impl PrecisionMode {
    /// The type that steps compute in.
    pub fn compute_dtype(self) -> FloatDType {
        match self {
            Self::F32 => FloatDType::F32,
            Self::F16Mixed => FloatDType::F16,
            Self::Bf16Mixed => FloatDType::BF16,
        }
    }

    /// What a fit loop takes.
    pub fn build(self) -> Box<dyn Precision> {
        match self {
            Self::F32 => Box::new(FullPrecision),
            Self::F16Mixed => {
                Box::new(MixedPrecision { mode: self, scaler: Some(LossScaler::new()) })
            }
            Self::Bf16Mixed => Box::new(MixedPrecision { mode: self, scaler: None }),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::F32 => FullPrecision.name(),
            Self::F16Mixed => "16-mixed",
            Self::Bf16Mixed => "bf16-mixed",
        }
    }
}

impl fmt::Display for PrecisionMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for PrecisionMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "32-true" | "32" => Ok(Self::F32),
            "16-mixed" | "16" => Ok(Self::F16Mixed),
            "bf16-mixed" | "bf16" => Ok(Self::Bf16Mixed),
            _ => Err(Error::invalid(format!(
                "there is no precision {name:?}; choose 32-true, 16-mixed or bf16-mixed"
            ))),
        }
    }
}

/// Half-precision steps over `f32` weights.
#[derive(Clone, Debug)]
pub struct MixedPrecision {
    mode: PrecisionMode,
    scaler: Option<LossScaler>,
}

impl MixedPrecision {
    /// `16-mixed` with a scaler of your own settings.
    pub fn f16(scaler: LossScaler) -> Result<Self> {
        scaler.check()?;
        Ok(Self { mode: PrecisionMode::F16Mixed, scaler: Some(scaler) })
    }
}

impl Precision for MixedPrecision {
    fn name(&self) -> &'static str {
        self.mode.name()
    }

    fn autocast(&self, step: &mut dyn FnMut()) {
        autocast(self.mode.compute_dtype(), step);
    }

    fn loss_scale(&self) -> f32 {
        self.scaler.as_ref().map_or(1.0, LossScaler::scale)
    }

    fn record(&mut self, fault: Option<&NonFinite>) -> Result<()> {
        match &mut self.scaler {
            Some(scaler) => scaler.record(fault),
            None => FullPrecision.record(fault),
        }
    }
}

impl Stateful for MixedPrecision {
    fn state(&self) -> Result<Value> {
        self.scaler.as_ref().map_or(Ok(Value::Null), LossScaler::state)
    }

    fn restore(&mut self, state: Value) -> Result<()> {
        self.scaler.as_mut().map_or(Ok(()), |scaler| scaler.restore(state))
    }
}
