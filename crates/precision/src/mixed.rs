use std::fmt;
use std::str::FromStr;

use burn::tensor::FloatDType;
use nilas_core::{Error, FullPrecision, NonFinite, Precision, Result, Stateful};
use serde_json::Value;

use crate::LossScaler;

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
    /// `16-mixed` or `16`: products in `f16`, under a loss scaler.
    F16Mixed,
    /// `bf16-mixed` or `bf16`: products in `bf16`, which needs no scaler.
    Bf16Mixed,
    /// `bf16-true`: as `bf16-mixed`, with the weights stored in `bf16`. The optimizer's state stays `f32`.
    Bf16True,
    /// `64-true` or `64`.
    F64,
    /// `fp8-mixed` or `transformer-engine`: `bf16-mixed`, with a compiled step's large matrix products
    /// in FP8.
    Fp8Mixed,
}

impl PrecisionMode {
    /// The type that products compute in. Pass it to [`autocast`](crate::autocast).
    pub fn compute_dtype(self) -> FloatDType {
        match self {
            Self::F32 => FloatDType::F32,
            Self::F16Mixed => FloatDType::F16,
            Self::Bf16Mixed | Self::Bf16True | Self::Fp8Mixed => FloatDType::BF16,
            Self::F64 => FloatDType::F64,
        }
    }

    /// What a fit loop takes.
    pub fn build(self) -> Box<dyn Precision> {
        match self {
            Self::F32 => Box::new(FullPrecision),
            Self::F16Mixed => {
                Box::new(MixedPrecision { mode: self, scaler: Some(LossScaler::new()) })
            }
            _ => Box::new(MixedPrecision { mode: self, scaler: None }),
        }
    }

    /// Whether the weights are stored in another type than `f32`.
    #[doc(hidden)]
    pub fn converts_weights(self) -> bool {
        matches!(self, Self::Bf16True | Self::F64)
    }

    fn name(self) -> &'static str {
        match self {
            Self::F32 => FullPrecision.name(),
            Self::F16Mixed => "16-mixed",
            Self::Bf16Mixed => "bf16-mixed",
            Self::Bf16True => "bf16-true",
            Self::F64 => "64-true",
            Self::Fp8Mixed => "fp8-mixed",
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
            "bf16-true" => Ok(Self::Bf16True),
            "64-true" | "64" => Ok(Self::F64),
            "fp8-mixed" | "transformer-engine" => Ok(Self::Fp8Mixed),
            _ => Err(Error::invalid(format!(
                "there is no precision {name:?}; choose 32-true, 16-mixed, bf16-mixed, bf16-true, fp8-mixed or 64-true"
            ))),
        }
    }
}

nilas_core::deserialize_by_parsing!(PrecisionMode);

/// A precision other than `32-true`, with the loss scaler that `f16` needs.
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

    fn compute_dtype(&self) -> FloatDType {
        self.mode.compute_dtype()
    }

    fn settings(&self) -> Value {
        self.scaler.as_ref().map_or(Value::Null, LossScaler::settings)
    }

    fn loss_scale(&self) -> f32 {
        self.scaler.as_ref().map_or(1.0, LossScaler::scale)
    }

    fn adapts(&self) -> bool {
        self.scaler.is_some()
    }

    fn next_scales(&self) -> Option<[f32; 2]> {
        self.scaler.as_ref().map(LossScaler::next_scales)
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
