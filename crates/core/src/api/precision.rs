use std::fmt;

use burn::tensor::FloatDType;

use crate::{Error, Result, Stateful};

/// The float type that steps compute in, and the loss scale that goes with it.
pub trait Precision: Stateful {
    /// Lightning's name for it, such as `16-mixed`.
    fn name(&self) -> &'static str;

    /// The type that a step's products compute in. A step runs as under `autocast` with this type.
    fn compute_dtype(&self) -> FloatDType {
        FloatDType::F32
    }

    /// Its settings beyond its name, as a JSON object. They tell its runs from others.
    fn settings(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    /// Multiplies the loss before the backward pass.
    fn loss_scale(&self) -> f32 {
        1.0
    }

    /// Whether its scale can change, or a run go on after a fault. If not, a GPU is given the next
    /// step before it has told how the last update went.
    fn adapts(&self) -> bool {
        true
    }

    /// The scales that [`record`](Self::record) will leave if the coming update is applied, and if it
    /// is skipped. A GPU then chooses between them by itself, and needn't wait for the host.
    #[doc(hidden)]
    fn next_scales(&self) -> Option<[f32; 2]> {
        None
    }

    /// Hears how an update went: with a `fault` it was skipped. An error ends the run. All ranks
    /// hear the same.
    fn record(&mut self, fault: Option<&NonFinite>) -> Result<()> {
        let hint = "look for a NaN in the batch, or a rate that is too high; detect_anomaly = true \
            stops at the step whose loss fails, and saves a checkpoint";
        fault.map_or(Ok(()), |fault| Err(Error::failed(format!("{fault}; {hint}"))))
    }
}

/// Why an update was skipped.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum NonFinite {
    /// The loss itself wasn't finite on this rank.
    Loss(usize),
    /// The loss was, but not the gradient of the parameter with this path.
    Gradient(String),
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loss(rank) => write!(f, "the loss is not finite on rank {rank}"),
            Self::Gradient(path) => write!(f, "the gradient of {path} is not finite"),
        }
    }
}

/// Everything in `f32`.
#[derive(Clone, Copy, Debug, Default)]
pub struct FullPrecision;

impl Precision for FullPrecision {
    fn name(&self) -> &'static str {
        "32-true"
    }

    fn adapts(&self) -> bool {
        false
    }
}

impl Stateful for FullPrecision {}
