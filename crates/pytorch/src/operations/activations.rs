//! Activation functions and dropout.

use std::f64::consts::PI;

use burn::backend::Dispatch;
use burn::backend::ops::ActivationOps;
use nilas_kernels::cpu;

use super::creation::bernoulli;
use super::unary::{expm1, sign};
use super::{Call, Operation, on_cpu, tensor};
use crate::value::{Kind, Value};

pub const OPERATIONS: &[Operation] = &[
    tensor("relu", "self", |call| relu(call.input())),
    tensor("relu6", "self", |call| hardtanh(call.input(), 0.0, 6.0)),
    tensor("hardtanh", "self min_val max_val", |call| {
        hardtanh(call.input(), call.or("min_val", -1.0), call.or("max_val", 1.0))
    }),
    tensor("hardsigmoid", "self", |call| hardsigmoid(call.input())),
    tensor("hardswish", "self", |call| call.input() * hardsigmoid(call.input())),
    tensor("leaky_relu", "self negative_slope", |call| {
        rectify(call.input(), call.input() * call.or("negative_slope", 0.01))
    }),
    tensor("prelu", "self weight", |call| {
        let input = call.input();
        let slope =
            call.tensor("weight").along_axis(1.min(input.rank().max(1) - 1), input.rank().max(1));
        rectify(input.clone(), input.clone() * slope).reshape(input.shape())
    }),
    tensor("elu", "self alpha scale input_scale", |call| {
        elu(call.input(), call.or("alpha", 1.0), call.or("input_scale", 1.0))
            * call.or("scale", 1.0)
    }),
    tensor("celu", "self alpha", |call| {
        let alpha = call.or("alpha", 1.0);
        elu(call.input(), alpha, 1.0 / alpha)
    }),
    tensor("selu", "self", |call| elu(call.input(), 1.6732632423543772, 1.0) * 1.0507009873554805),
    tensor("threshold", "self threshold value", |call| {
        let is_below = call.input().less_or_equal(call.operand("threshold"));
        call.input().replace(is_below, call.operand("value"))
    }),
    tensor("sigmoid special_expit", "self", |call| sigmoid(call.input())),
    tensor("log_sigmoid", "self", |call| log_sigmoid(call.input())),
    tensor("silu", "self", |call| {
        let input = call.input();
        with_cpu_kernel(input, cpu::silu, |input| input.clone() * sigmoid(input))
    }),
    tensor("gelu", "self approximate", gelu),
    tensor("softplus", "self beta threshold", |call| {
        softplus(call.input(), call.or("beta", 1.0), call.or("threshold", 20.0))
    }),
    tensor("mish", "self", |call| call.input() * softplus(call.input(), 1.0, 20.0).tanh()),
    tensor("glu", "self dim", |call| {
        let input = call.input();
        let axis = input.axis(call.or("dim", -1));
        let half = input.shape()[axis] / 2;
        input.clone().narrow(axis, 0, half) * sigmoid(input.narrow(axis, half, half))
    }),
    tensor("softmax _softmax", "self dim dtype half_to_float", |call| {
        call.input().softmax(call.input().axis(call.get("dim")))
    }),
    tensor("log_softmax _log_softmax", "self dim dtype half_to_float", |call| {
        call.input().log_softmax(call.input().axis(call.get("dim")))
    }),
    tensor("dropout", "input p train", |call| dropout(call.input(), rate(call))),
    tensor("feature_dropout", "input p train", |call| {
        let input = call.input();
        let mut channels = input.shape().to_vec();
        channels.iter_mut().skip(2).for_each(|len| *len = 1);
        drop_by_mask(input, &channels, rate(call))
    }),
    tensor("hardshrink", "self lambd", |call| call.input().replace(is_shrunk(call), 0.0)),
    tensor("softshrink", "self lambd", |call| {
        (call.input() - sign(call.input()) * call.or("lambd", 0.5)).replace(is_shrunk(call), 0.0)
    }),
];

fn with_cpu_kernel(
    input: Value,
    kernel: fn(&nilas_kernels::AnyTensor) -> cpu::Outcome,
    stock: impl FnOnce(Value) -> Value,
) -> Value {
    match on_cpu(kernel(&input.any_tensor())) {
        Some(output) => output.reshape(input.shape()),
        None => stock(input),
    }
}

pub fn relu(input: Value) -> Value {
    match input.kind() {
        Kind::Float => with_cpu_kernel(input, cpu::relu, |input| input.map(Dispatch::relu)),
        _ => input.at_least(0),
    }
}

pub fn sigmoid(input: Value) -> Value {
    input.float().map(Dispatch::sigmoid)
}

pub fn log_sigmoid(input: Value) -> Value {
    input.map(Dispatch::log_sigmoid)
}

/// It gives no gradient at the bounds.
fn hardtanh(input: Value, least: f64, most: f64) -> Value {
    let (is_below, is_above) = (input.less_or_equal(least), input.greater_or_equal(most));
    input.replace(is_below, least).replace(is_above, most)
}

fn hardsigmoid(input: Value) -> Value {
    hardtanh(input + 3.0, 0.0, 6.0) / 6.0
}

fn rectify(input: Value, negative: Value) -> Value {
    negative.replace(input.greater(0.0), input)
}

/// The exponential sees no positive value, whose overflow would make the gradient NaN.
fn elu(input: Value, alpha: f64, input_scale: f64) -> Value {
    rectify(input.clone(), expm1(input.at_most(0.0) * input_scale) * alpha)
}

fn softplus(input: Value, beta: f64, threshold: f64) -> Value {
    let scaled = input.clone() * beta;
    let is_linear = scaled.greater(threshold);
    (scaled.at_most(threshold).exp().log1p() / beta).replace(is_linear, input)
}

fn gelu(call: &Call) -> Value {
    let input = call.input();
    if call.optional::<String>("approximate").is_none_or(|name| name == "none") {
        return with_cpu_kernel(input, cpu::gelu, |input| input.map(Dispatch::gelu));
    }
    let inner = (input.clone() + input.clone().power(3.0) * 0.044715) * (2.0 / PI).sqrt();
    input * (inner.tanh() + 1.0) * 0.5
}

fn rate(call: &Call) -> f64 {
    if call.get("train") { call.get("p") } else { 0.0 }
}

pub fn dropout(input: Value, rate: f64) -> Value {
    let shape = input.shape().to_vec();
    let tuned = (0.0 < rate && rate < 1.0).then(|| on_cpu(cpu::dropout(&input.any_tensor(), rate)));
    match tuned.flatten() {
        Some(output) => output.reshape(&shape),
        None => drop_by_mask(input, &shape, rate),
    }
}

fn drop_by_mask(input: Value, mask_shape: &[usize], rate: f64) -> Value {
    match rate {
        0.0 => input,
        1.0 => input * 0.0,
        _ => {
            let is_kept = bernoulli(mask_shape, 1.0 - rate, &input.device());
            input * is_kept * (1.0 - rate).recip()
        }
    }
}

fn is_shrunk(call: &Call) -> Value {
    call.input().abs().less_or_equal(call.or("lambd", 0.5))
}
