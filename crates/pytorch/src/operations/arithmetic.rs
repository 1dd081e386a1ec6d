//! Elementwise operations on several tensors or numbers.

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{Dispatch, DispatchTensor};

use super::{Call, Operation, tensor};
use crate::value::{Comparison, Kind, Number, Operand, Value};

pub const OPERATIONS: &[Operation] = &[
    tensor("add", "self other alpha", |call| call.input() + scaled(call, "other")),
    tensor("sub subtract", "self other alpha", |call| call.input() - scaled(call, "other")),
    tensor("rsub", "self other alpha", |call| {
        -call.materialize(scaled(call, "self")) + call.operand("other")
    }),
    tensor("mul multiply", "self other", |call| call.input() * call.operand("other")),
    tensor("div divide true_divide", "self other rounding_mode", divide),
    tensor("floor_divide", "self other", |call| floor_divide(call.input(), call.operand("other"))),
    tensor("remainder", "self other", |call| call.input().remainder(call.operand("other"))),
    tensor("fmod", "self other", |call| {
        let (input, other) = (call.input(), call.tensor("other"));
        let is_negative = input.less(0);
        let size = input.clone().replace(is_negative.clone(), -input).remainder(other.abs());
        size.clone().replace(is_negative, -size)
    }),
    tensor("pow float_power", "self exponent", power),
    tensor("atan2 arctan2", "self other", |call| {
        call.input().float().zip(call.tensor("other").float(), Dispatch::float_atan2)
    }),
    tensor("maximum", "self other", |call| maximum(call.input(), call.tensor("other"))),
    tensor("minimum", "self other", |call| minimum(call.input(), call.tensor("other"))),
    tensor("clamp clip clamp_min clamp_max", "self min max", clamp),
    tensor("lerp", "self end weight", |call| {
        (call.tensor("end") - call.input()) * call.operand("weight") + call.input()
    }),
    tensor("addcmul", "self tensor1 tensor2 value", |call| {
        call.input() + times(call.tensor("tensor1") * call.tensor("tensor2"), call, "value")
    }),
    tensor("addcdiv", "self tensor1 tensor2 value", |call| {
        call.input() + times(call.tensor("tensor1") / call.tensor("tensor2"), call, "value")
    }),
    tensor("xlogy special_xlogy", "self other", |call| xlogy(call.input(), call.tensor("other"))),
    tensor("where", "condition self other", |call| {
        let condition = call.tensor("condition");
        match (call.operand("self"), call.operand("other")) {
            (Operand::Tensor(own), other) => own.replace(!condition, other),
            (own, other) => call.materialize(other).replace(condition, own),
        }
    }),
    tensor("masked_fill", "self mask value", |call| {
        call.input().replace(call.tensor("mask"), call.operand("value"))
    }),
    tensor("eq", "self other", |call| compare(call, Comparison::Equal)),
    tensor("ne not_equal", "self other", |call| compare(call, Comparison::NotEqual)),
    tensor("lt less", "self other", |call| compare(call, Comparison::Less)),
    tensor("le less_equal", "self other", |call| compare(call, Comparison::LessOrEqual)),
    tensor("gt greater", "self other", |call| compare(call, Comparison::Greater)),
    tensor("ge greater_equal", "self other", |call| compare(call, Comparison::GreaterOrEqual)),
    tensor("logical_and", "self other", |call| call.input().and(call.tensor("other"))),
    tensor("logical_or", "self other", |call| call.input().or(call.tensor("other"))),
    tensor("logical_xor", "self other", |call| xor(call.input(), call.tensor("other"))),
    tensor("bitwise_and __and__", "self other", |call| {
        bitwise(call, Value::and, Dispatch::bitwise_and)
    }),
    tensor("bitwise_or __or__", "self other", |call| {
        bitwise(call, Value::or, Dispatch::bitwise_or)
    }),
    tensor("bitwise_xor __xor__", "self other", |call| bitwise(call, xor, Dispatch::bitwise_xor)),
    tensor("bitwise_left_shift __lshift__", "self other", |call| {
        of_integers(call, Dispatch::bitwise_left_shift)
    }),
    tensor("bitwise_right_shift __rshift__", "self other", |call| {
        of_integers(call, Dispatch::bitwise_right_shift)
    }),
    tensor("hypot", "self other", |call| {
        (call.input().square() + call.tensor("other").square()).sqrt()
    }),
    tensor("isclose", "self other rtol atol", |call| {
        let (input, other) = (call.input(), call.tensor("other"));
        let limit = other.clone().abs() * call.or("rtol", 1e-5) + call.or("atol", 1e-8);
        let distance = (input.clone() - &other).abs();
        input.equal(other).or(distance.less_or_equal(limit).and(distance.less(f64::INFINITY)))
    }),
];

/// Multiplies by an argument whose default is 1.
pub fn times(value: Value, call: &Call, factor: &str) -> Value {
    match call.optional::<Number>(factor).filter(|factor| factor.float() != 1.0) {
        Some(factor) => value * factor,
        None => value,
    }
}

fn scaled(call: &Call, name: &str) -> Operand {
    match call.has("alpha") {
        true => times(call.tensor(name), call, "alpha").into(),
        false => call.operand(name),
    }
}

fn compare(call: &Call, comparison: Comparison) -> Value {
    call.input().compare(comparison, call.operand("other"))
}

fn divide(call: &Call) -> Value {
    let (input, other) = (call.input(), call.operand("other"));
    match call.optional::<String>("rounding_mode").as_deref() {
        None => input / other,
        Some("floor") => floor_divide(input, other),
        Some(_) if call.kind == Kind::Float => input.quotient(other).trunc(),
        Some(_) => input.quotient(other),
    }
}

/// Flooring the quotient would be off by one wherever the division rounds up to a whole number.
pub fn floor_divide(input: Value, other: Operand) -> Value {
    let multiple = input.clone() - input.remainder(other.clone());
    let quotient = multiple.quotient(other);
    if quotient.kind() == Kind::Float { (quotient + 0.5).floor() } else { quotient }
}

fn power(call: &Call) -> Value {
    match (call.operand("exponent"), call.kind) {
        (Operand::Number(exponent), Kind::Float) => call.input().float().power(exponent.float()),
        (exponent, Kind::Float) => {
            call.input().float().zip(call.materialize(exponent).float(), Dispatch::float_powf)
        }
        (exponent, _) => {
            // Burn would compute this in floats, which have too few digits.
            let (mut base, mut exponent) = (call.input(), call.materialize(exponent).numeric());
            let mut result = call.full(&[], 1);
            for _ in 0..i64::BITS.ilog2() {
                let is_odd = exponent.clone().remainder(2).equal(1);
                result = result.clone().replace(is_odd, result * &base);
                (base, exponent) = (base.square(), exponent.quotient(2));
            }
            result
        }
    }
}

/// Equal values share the gradient, and a NaN wins, as in PyTorch.
pub fn maximum(a: Value, b: Value) -> Value {
    choose(a.greater(&b), a.less(&b), a, b)
}

pub fn minimum(a: Value, b: Value) -> Value {
    choose(a.less(&b), a.greater(&b), a, b)
}

fn choose(takes_a: Value, takes_b: Value, a: Value, b: Value) -> Value {
    if a.kind().max(b.kind()) != Kind::Float {
        return a.replace(takes_b, b);
    }
    (a.clone() * 0.5 + b.clone() * 0.5).replace(takes_a, a).replace(takes_b, b)
}

fn clamp(call: &Call) -> Value {
    let mut value = call.input();
    // A value that equals a number gets no gradient, and one that equals a tensor's shares it.
    value = match call.optional("min") {
        Some(Operand::Tensor(least)) => maximum(value, least),
        Some(least) => value.clone().replace(value.less_or_equal(least.clone()), least),
        None => value,
    };
    match call.optional("max") {
        Some(Operand::Tensor(most)) => minimum(value, most),
        Some(most) => value.clone().replace(value.greater_or_equal(most.clone()), most),
        None => value,
    }
}

/// `x * log(y)`, which is 0 where `x` is.
pub fn xlogy(x: Value, y: Value) -> Value {
    let is_undefined = x.equal(0).and(y.less_or_equal(0));
    x * y.replace(is_undefined, 1.0).log()
}

fn xor(a: Value, b: Value) -> Value {
    a.cast(Kind::Bool).compare(Comparison::NotEqual, b.cast(Kind::Bool))
}

type OfTensors = fn(DispatchTensor, DispatchTensor) -> DispatchTensor;

fn bitwise(call: &Call, of_booleans: fn(Value, Value) -> Value, function: OfTensors) -> Value {
    match call.kind {
        Kind::Bool => of_booleans(call.input(), call.tensor("other")),
        _ => of_integers(call, function),
    }
}

fn of_integers(call: &Call, function: OfTensors) -> Value {
    call.input().cast(Kind::Int).zip(call.tensor("other").cast(Kind::Int), function)
}
