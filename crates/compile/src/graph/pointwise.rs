//! Functions of single values, and the types that they are computed in.

use burn_std::DType;

/// An `f64` that can be hashed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Number(u64);

impl Number {
    pub fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl std::fmt::Debug for Number {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().fmt(f)
    }
}

/// The type that values of a stored type are computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Float,
    /// Each integer type is computed in itself, so that it wraps around as Burn's does.
    Integer(DType),
    Bool,
}

impl Class {
    /// `None` for a type that generated kernels don't handle.
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 | DType::F16 | DType::BF16 | super::UNDECIDED => Some(Self::Float),
            _ if dtype.is_int() || dtype.is_uint() => Some(Self::Integer(dtype)),
            DType::Bool(_) => Some(Self::Bool),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Sign,
    Not,
    Recip,
    Exp,
    Log,
    Sigmoid,
    IsNan,
    IsInf,
    /// The value itself as another node, so that what follows is computed anew and not shared. It counts
    /// as a view, so a library call reads the value where it is.
    Again,
    /// The value itself, as an output that only keeps it in the graph until `passes::anchors`.
    Anchor,
    /// The function of this name in CUDA's library, which no pass looks into.
    Call(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    /// With the sign of the divisor.
    Rem,
    /// NaN if either is.
    Max,
    Min,
    Equal,
    Less,
    LessOrEqual,
    And,
    Or,
    Xor,
    Call(&'static str),
}

impl Binary {
    /// Computes it for two floats. `None` if the result is no float, or only kernels compute it.
    pub fn apply(self, a: f64, b: f64) -> Option<f64> {
        match self {
            Self::Add => Some(a + b),
            Self::Sub => Some(a - b),
            Self::Mul => Some(a * b),
            Self::Div => Some(a / b),
            Self::Max => Some(if a > b || a.is_nan() { a } else { b }),
            Self::Min => Some(if a < b || a.is_nan() { a } else { b }),
            Self::Equal | Self::Less | Self::LessOrEqual | Self::And | Self::Or | Self::Xor => None,
            Self::Rem | Self::Call(_) => None,
        }
    }
}
