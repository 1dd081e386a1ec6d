//! Python's numbers.

use burn::backend::Scalar;
use burn::tensor::FloatDType;
use nilas_kernels::compute_dtype;

use super::Kind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Bool(bool),
    Int(i64),
    Float(f64),
}

impl Number {
    pub fn kind(self) -> Kind {
        match self {
            Self::Bool(_) => Kind::Bool,
            Self::Int(_) => Kind::Int,
            Self::Float(_) => Kind::Float,
        }
    }

    pub fn float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            _ => self.int() as f64,
        }
    }

    pub fn int(self) -> i64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    /// Converts the number to the scalar that Burn's operations take with a tensor of this kind.
    pub fn scalar(self, kind: Kind) -> Scalar {
        let value = self.float();
        match kind {
            Kind::Bool => Scalar::Bool(value != 0.0),
            Kind::Int => Scalar::Int(self.int()),
            // Burn refuses a number beyond the type's range, such as an `f64` model's mask value.
            Kind::Float if value.is_finite() && compute_dtype() != FloatDType::F64 => {
                Scalar::Float(value.clamp(f32::MIN.into(), f32::MAX.into()))
            }
            Kind::Float => Scalar::Float(value),
        }
    }
}

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<i64> for Number {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

impl From<bool> for Number {
    fn from(value: bool) -> Self {
        Self::Bool(value)
    }
}
