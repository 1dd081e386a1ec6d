//! Mathematical functions of one tensor.

use std::f64::consts::{LN_2, LN_10, PI};

use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{Dispatch, DispatchTensor};

use super::{Call, Operation, tensor};
use crate::value::{Kind, Value};

pub const OPERATIONS: &[Operation] = &[
    tensor("abs absolute", "self", |call| call.input().abs()),
    tensor("neg negative", "self", |call| -call.input()),
    tensor("sign sgn", "self", |call| sign(call.input())),
    tensor("square", "self", |call| call.input().square()),
    tensor("sqrt", "self", |call| call.input().sqrt()),
    tensor("rsqrt", "self", |call| call.input().sqrt().recip()),
    tensor("reciprocal", "self", |call| call.input().recip()),
    tensor("exp", "self", |call| call.input().exp()),
    tensor("exp2 special_exp2", "self", |call| (call.input() * LN_2).exp()),
    tensor("expm1 special_expm1", "self", |call| expm1(call.input())),
    tensor("log", "self", |call| call.input().log()),
    tensor("log2", "self", |call| call.input().log() / LN_2),
    tensor("log10", "self", |call| call.input().log() / LN_10),
    tensor("log1p special_log1p", "self", |call| call.input().log1p()),
    tensor("logit special_logit", "self eps", logit),
    tensor("sin", "self", |call| of_floats(call, Dispatch::float_sin)),
    tensor("cos", "self", |call| of_floats(call, Dispatch::float_cos)),
    tensor("tan", "self", |call| of_floats(call, Dispatch::float_tan)),
    tensor("asin arcsin", "self", |call| of_floats(call, Dispatch::float_asin)),
    tensor("acos arccos", "self", |call| of_floats(call, Dispatch::float_acos)),
    tensor("atan arctan", "self", |call| of_floats(call, Dispatch::float_atan)),
    tensor("sinh", "self", |call| of_floats(call, Dispatch::float_sinh)),
    tensor("cosh", "self", |call| of_floats(call, Dispatch::float_cosh)),
    tensor("tanh", "self", |call| call.input().tanh()),
    tensor("asinh arcsinh", "self", |call| of_floats(call, Dispatch::float_asinh)),
    tensor("acosh arccosh", "self", |call| of_floats(call, Dispatch::float_acosh)),
    tensor("atanh arctanh", "self", |call| of_floats(call, Dispatch::float_atanh)),
    tensor("erf special_erf", "self", |call| of_floats(call, Dispatch::float_erf)),
    tensor("floor", "self", |call| rounded(call, Dispatch::float_floor)),
    tensor("ceil", "self", |call| rounded(call, Dispatch::float_ceil)),
    tensor("round", "self decimals", |call| {
        match call.optional("decimals").map(|digits| 10_f64.powf(digits)) {
            Some(scale) => (call.input() * scale).map(Dispatch::float_round) / scale,
            None => rounded(call, Dispatch::float_round),
        }
    }),
    tensor("trunc fix", "self", |call| rounded(call, Dispatch::float_trunc)),
    tensor("frac", "self", |call| call.input() - call.input().detach().trunc()),
    tensor("isnan", "self", |call| call.input().is_nan()),
    tensor("isinf", "self", |call| call.input().abs().equal(f64::INFINITY)),
    tensor("isneginf", "self", |call| call.input().equal(f64::NEG_INFINITY)),
    tensor("isposinf", "self", |call| call.input().equal(f64::INFINITY)),
    tensor("isfinite", "self", |call| call.input().abs().less(f64::INFINITY)),
    tensor("nan_to_num", "self nan posinf neginf", nan_to_num),
    tensor("logical_not", "self", |call| !call.input()),
    tensor("bitwise_not", "self", |call| match call.kind {
        Kind::Bool => !call.input(),
        _ => call.input().map(Dispatch::bitwise_not),
    }),
    tensor("deg2rad", "self", |call| call.input() * (PI / 180.0)),
    tensor("rad2deg", "self", |call| call.input() * (180.0 / PI)),
    tensor("sinc special_sinc", "self", |call| {
        let is_zero = call.input().equal(0);
        let angle = (call.input() * PI).replace(is_zero.clone(), 1.0);
        (angle.clone().map(Dispatch::float_sin) / angle).replace(is_zero, 1.0)
    }),
];

fn of_floats(call: &Call, function: fn(DispatchTensor) -> DispatchTensor) -> Value {
    call.input().float().map(function)
}

fn rounded(call: &Call, function: fn(DispatchTensor) -> DispatchTensor) -> Value {
    if call.kind == Kind::Float { of_floats(call, function) } else { call.input() }
}

pub fn sign(input: Value) -> Value {
    input.greater(0).cast(input.kind()) - input.less(0)
}

/// `exp(x) - 1` would lose every digit of a small result.
pub fn expm1(input: Value) -> Value {
    let is_small = input.clone().abs().less(1.0);
    let small = input.clone().replace(!is_small.clone(), 0.0);
    let exact = (small.clone() * 0.5).tanh() * (small.exp() + 1.0);
    (input.exp() - 1.0).replace(is_small, exact)
}

fn logit(call: &Call) -> Value {
    let mut input = call.input().float();
    if let Some(epsilon) = call.optional::<f64>("eps") {
        input = input.at_least(epsilon).at_most(1.0 - epsilon);
    }
    (input.clone() / (-input + 1.0)).log()
}

fn nan_to_num(call: &Call) -> Value {
    let input = call.input();
    if call.kind != Kind::Float {
        return input;
    }
    (input.clone().replace(input.is_nan(), call.or("nan", 0.0)))
        .replace(input.equal(f64::INFINITY), call.or("posinf", f64::MAX))
        .replace(input.equal(f64::NEG_INFINITY), call.or("neginf", f64::MIN))
}
