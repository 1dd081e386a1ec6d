//! Elementwise operations on values.

use std::ops::{Add, Div, Mul, Neg, Not, Sub};

use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::backend::{Dispatch, DispatchTensor, Scalar};
use burn::tensor::BoolDType;

use super::{Kind, Number, Value, by_kind, checked_len, require};

type OfTensors = fn(DispatchTensor, DispatchTensor) -> DispatchTensor;
type WithScalar = fn(DispatchTensor, Scalar) -> DispatchTensor;

/// A tensor or a number. A number stays one, since the compiler makes it a kernel's constant.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // Each is moved once or twice.
pub(crate) enum Operand {
    Tensor(Value),
    Number(Number),
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Self::Tensor(value)
    }
}

impl From<&Value> for Operand {
    fn from(value: &Value) -> Self {
        Self::Tensor(value.clone())
    }
}

impl<N: Into<Number>> From<N> for Operand {
    fn from(number: N) -> Self {
        Self::Number(number.into())
    }
}

impl Operand {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Tensor(value) => value.kind,
            Self::Number(number) => number.kind(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

pub(crate) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Vec<usize> {
    let rank = a.len().max(b.len());
    let at = |shape: &[usize], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |axis| shape[axis])
    };
    let joined = |axis| {
        let (x, y) = (at(a, axis), at(b, axis));
        require!(x == y || x == 1 || y == 1, "the shapes {a:?} and {b:?} can't be broadcast");
        if x == 1 { y } else { x }
    };
    let shape: Vec<_> = (0..rank).map(joined).collect();
    checked_len(&shape);
    shape
}

impl Value {
    /// Applies a function to two tensors of one kind, after giving them the same rank.
    pub(crate) fn zip(
        self,
        other: Self,
        function: impl FnOnce(DispatchTensor, DispatchTensor) -> DispatchTensor,
    ) -> Self {
        let shape = broadcast_shapes(&self.shape, &other.shape);
        if shape.contains(&0) {
            return Self::empty(shape, self.kind);
        }
        let [left, right] = [self, other].map(|value| value.with_rank(shape.len()).raw());
        Self { shape, ..Self::new(function(left, right)) }
    }

    /// Promotes both operands, and applies the function for floats or the one for integers.
    fn arithmetic(
        self,
        other: Operand,
        of_floats: (OfTensors, WithScalar),
        of_ints: (OfTensors, WithScalar),
    ) -> Self {
        let kind = self.kind.max(other.kind()).max(Kind::Int);
        let (of_tensors, with_scalar) = if kind == Kind::Float { of_floats } else { of_ints };
        match other {
            Operand::Tensor(other) => self.cast(kind).zip(other.cast(kind), of_tensors),
            Operand::Number(other) => {
                self.cast(kind).map(|own| with_scalar(own, other.scalar(kind)))
            }
        }
    }

    /// The remainder with the divisor's sign, as Python's `%` gives.
    pub(crate) fn remainder(self, other: impl Into<Operand>) -> Self {
        self.arithmetic(
            other.into(),
            (Dispatch::float_remainder, Dispatch::float_remainder_scalar),
            (Dispatch::int_remainder, Dispatch::int_remainder_scalar),
        )
    }

    /// Divides floats exactly, and integers with rounding towards zero.
    pub(crate) fn quotient(self, other: impl Into<Operand>) -> Self {
        self.arithmetic(
            other.into(),
            (Dispatch::float_div, Dispatch::float_div_scalar),
            (Dispatch::int_div, Dispatch::int_div_scalar),
        )
    }

    pub(crate) fn compare(self, comparison: Comparison, other: impl Into<Operand>) -> Self {
        type OfTensors = fn(DispatchTensor, DispatchTensor, BoolDType) -> DispatchTensor;
        type WithScalar = fn(DispatchTensor, Scalar, BoolDType) -> DispatchTensor;
        use Dispatch as B;
        let other = other.into();
        let kind = self.kind.max(other.kind()).max(Kind::Int);
        let (of_tensors, with_scalar): (OfTensors, WithScalar) = match (kind, comparison) {
            (Kind::Float, Comparison::Equal) => (B::float_equal, B::float_equal_elem),
            (Kind::Float, Comparison::NotEqual) => (B::float_not_equal, B::float_not_equal_elem),
            (Kind::Float, Comparison::Less) => (B::float_lower, B::float_lower_elem),
            (Kind::Float, Comparison::LessOrEqual) => {
                (B::float_lower_equal, B::float_lower_equal_elem)
            }
            (Kind::Float, Comparison::Greater) => (B::float_greater, B::float_greater_elem),
            (Kind::Float, Comparison::GreaterOrEqual) => {
                (B::float_greater_equal, B::float_greater_equal_elem)
            }
            (_, Comparison::Equal) => (B::int_equal, B::int_equal_elem),
            (_, Comparison::NotEqual) => (B::int_not_equal, B::int_not_equal_elem),
            (_, Comparison::Less) => (B::int_lower, B::int_lower_elem),
            (_, Comparison::LessOrEqual) => (B::int_lower_equal, B::int_lower_equal_elem),
            (_, Comparison::Greater) => (B::int_greater, B::int_greater_elem),
            (_, Comparison::GreaterOrEqual) => (B::int_greater_equal, B::int_greater_equal_elem),
        };
        let (dtype, own) = (self.bool_dtype(), self.detach().cast(kind));
        match other {
            Operand::Tensor(other) => {
                own.zip(other.detach().cast(kind), |a, b| of_tensors(a, b, dtype))
            }
            Operand::Number(other) => own.map(|own| with_scalar(own, other.scalar(kind), dtype)),
        }
    }

    pub(crate) fn equal(&self, other: impl Into<Operand>) -> Self {
        self.clone().compare(Comparison::Equal, other)
    }

    pub(crate) fn less(&self, other: impl Into<Operand>) -> Self {
        self.clone().compare(Comparison::Less, other)
    }

    pub(crate) fn less_or_equal(&self, other: impl Into<Operand>) -> Self {
        self.clone().compare(Comparison::LessOrEqual, other)
    }

    pub(crate) fn greater(&self, other: impl Into<Operand>) -> Self {
        self.clone().compare(Comparison::Greater, other)
    }

    pub(crate) fn greater_or_equal(&self, other: impl Into<Operand>) -> Self {
        self.clone().compare(Comparison::GreaterOrEqual, other)
    }

    pub(crate) fn is_nan(&self) -> Self {
        self.clone().compare(Comparison::NotEqual, self)
    }

    pub(crate) fn and(self, other: Self) -> Self {
        self.cast(Kind::Bool).zip(other.cast(Kind::Bool), Dispatch::bool_and)
    }

    pub(crate) fn or(self, other: Self) -> Self {
        self.cast(Kind::Bool).zip(other.cast(Kind::Bool), Dispatch::bool_or)
    }

    /// Gives `other` where the mask is true, and this value elsewhere.
    pub(crate) fn replace(self, mask: Self, other: impl Into<Operand>) -> Self {
        let other = other.into();
        let kind = self.kind.max(other.kind());
        let mut shape = broadcast_shapes(&self.shape, &mask.shape);
        if let Operand::Tensor(other) = &other {
            shape = broadcast_shapes(&shape, &other.shape);
        }
        Self::create(&shape, kind, |_| {
            let own = self.cast(kind).expand(&shape).raw();
            let mask = mask.cast(Kind::Bool).expand(&shape).raw();
            match other {
                Operand::Tensor(other) => {
                    let other = other.cast(kind).expand(&shape).raw();
                    by_kind!(
                        kind,
                        float_mask_where,
                        int_mask_where,
                        bool_mask_where,
                        (own, mask, other)
                    )
                }
                Operand::Number(other) => {
                    let other = other.scalar(kind);
                    by_kind!(
                        kind,
                        float_mask_fill,
                        int_mask_fill,
                        bool_mask_fill,
                        (own, mask, other)
                    )
                }
            }
        })
    }

    /// The gradient passes where the value equals the bound.
    pub(crate) fn at_least(self, bound: impl Into<Operand>) -> Self {
        let bound = bound.into();
        let is_below = self.less(bound.clone());
        self.replace(is_below, bound)
    }

    /// The gradient passes where the value equals the bound.
    pub(crate) fn at_most(self, bound: impl Into<Operand>) -> Self {
        let bound = bound.into();
        let is_above = self.greater(bound.clone());
        self.replace(is_above, bound)
    }

    pub(crate) fn abs(self) -> Self {
        match self.kind {
            Kind::Float => self.map(Dispatch::float_abs),
            _ => self.numeric().map(Dispatch::int_abs),
        }
    }

    pub(crate) fn square(self) -> Self {
        self.clone() * self
    }

    pub(crate) fn power(self, exponent: f64) -> Self {
        match exponent {
            0.0 => self.float().full_like(1.0),
            0.5 => self.sqrt(),
            1.0 => self,
            2.0 => self.square(),
            3.0 => self.clone().square() * self,
            _ => self.float().map(|own| Dispatch::float_powf_scalar(own, Scalar::Float(exponent))),
        }
    }
}

macro_rules! float_functions {
    ($($name:ident: $function:ident),*) => {
        impl Value {
            $(pub(crate) fn $name(self) -> Self {
                self.float().map(Dispatch::$function)
            })*
        }
    };
}
float_functions!(
    exp: float_exp, log: float_log, log1p: float_log1p, sqrt: float_sqrt, tanh: float_tanh,
    recip: float_recip, floor: float_floor, trunc: float_trunc
);

macro_rules! operators {
    ($($operator:ident $method:ident: $float:ident $float_scalar:ident $int:ident $int_scalar:ident;)*) => {$(
        impl<O: Into<Operand>> $operator<O> for Value {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.arithmetic(
                    other.into(),
                    (Dispatch::$float, Dispatch::$float_scalar),
                    (Dispatch::$int, Dispatch::$int_scalar),
                )
            }
        }
    )*};
}
operators! {
    Add add: float_add float_add_scalar int_add int_add_scalar;
    Sub sub: float_sub float_sub_scalar int_sub int_sub_scalar;
    Mul mul: float_mul float_mul_scalar int_mul int_mul_scalar;
}

/// This is true division, as Python's `/` is.
impl<O: Into<Operand>> Div<O> for Value {
    type Output = Self;

    fn div(self, other: O) -> Self {
        self.float().quotient(other)
    }
}

impl Neg for Value {
    type Output = Self;

    fn neg(self) -> Self {
        match self.kind {
            Kind::Float => self.map(Dispatch::float_neg),
            _ => self.numeric().map(Dispatch::int_neg),
        }
    }
}

/// This is the logical negation, for any kind.
impl Not for Value {
    type Output = Self;

    fn not(self) -> Self {
        self.cast(Kind::Bool).map(Dispatch::bool_not)
    }
}
