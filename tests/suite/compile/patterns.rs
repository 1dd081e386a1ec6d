//! Each pattern that the compiler rewrites, in the operations that Burn and its autodiff spell it with.

use burn::tensor::DType::{self, F32};
use burn_ir::BaseOperationIr::Ones;
use burn_ir::Conv3dOptionsIr;
use burn_ir::FloatOperationIr::{Erf, Exp, Log, Recip, Sqrt, Tanh};
use burn_ir::NumericOperationIr::{LowerElem, LowerEqualElem, MaxDim, MeanDim, SumDim};

use super::script::{Script, Value};

#[derive(Clone, Copy)]
pub struct Pattern {
    pub name: &'static str,
    pub write: fn(&Script),
    /// Whether it is rewritten only in half precision.
    pub needs_half: bool,
    /// Whether it is rewritten only in the types that have the range of `f32`.
    pub needs_range: bool,
    /// Text that the plan has if it has been rewritten.
    pub marker: Option<&'static str>,
    /// How far the rewritten result is from Burn's on purpose.
    pub slack: f64,
}

macro_rules! pattern {
    ($function:ident $(, $field:ident: $value:expr)*) => {
        Pattern { $($field: $value,)* ..Pattern::new(stringify!($function), $function) }
    };
}

impl Pattern {
    const fn new(name: &'static str, write: fn(&Script)) -> Self {
        Self { name, write, needs_half: false, needs_range: false, marker: None, slack: 0.0 }
    }
}

pub const ATTENTION: Option<&str> = Some("#define HAS_MASK");
pub const ONE_PASS_VARIANCE: Option<&str> = Some("add_deviation(");
const UPSAMPLING: Option<&str> = Some("stride: [1, 2, 2]");
/// Only a reassociated LoRA multiplies its 20 tokens by a factor of rank 5.
const REASSOCIATED: Option<&str> = Some("rows: 20, columns: 5,");

pub const PATTERNS: [Pattern; 23] = [
    pattern!(burns_attention, needs_half: true, marker: ATTENTION),
    pattern!(attention_with_dropout, needs_half: true, marker: ATTENTION),
    pattern!(bare_attention, needs_half: true, marker: ATTENTION),
    // A GPU rounds the weights for the tensor cores, and Burn's CPU keeps them in `f32`.
    pattern!(attention_in_inference, needs_half: true, marker: ATTENTION, slack: 4e-3),
    pattern!(long_variance, needs_half: true, marker: ONE_PASS_VARIANCE),
    pattern!(sigmoid, marker: Some("sigmoid(")),
    pattern!(gelu, marker: Some("one_plus_erf(")),
    pattern!(slope_of_gelu, marker: Some("slope_of_gelu("), slack: 2e-3),
    pattern!(layer_norm),
    pattern!(residual_relu),
    pattern!(scaled_sums),
    pattern!(unshifted_softmax),
    pattern!(sum_of_products, needs_half: true),
    pattern!(linear_layers, needs_half: true),
    pattern!(short_sums, needs_half: true),
    pattern!(causal_padding, marker: Some("padding: [(2, 0), (1, 1), (1, 1)]")),
    pattern!(padding_by_concatenation, marker: Some("padding: [(0, 0), (1, 1), (0, 1)]")),
    pattern!(interpolation_before_a_convolution, needs_half: true, marker: UPSAMPLING),
    pattern!(expansion_before_a_convolution, needs_half: true, marker: UPSAMPLING),
    pattern!(residual_convolutions, needs_half: true, marker: Some("residual: Some")),
    pattern!(floored_norm),
    pattern!(lora, needs_range: true, marker: REASSOCIATED),
    pattern!(lora_of_a_transposed_weight, needs_range: true, marker: REASSOCIATED),
];

const QUERIES: usize = 12;
const KEYS: usize = 10;

/// The queries, the keys and the values.
pub fn heads(script: &Script) -> [Value<'_>; 3] {
    let queries = script.main_input(&[1, 2, QUERIES, 8]);
    [queries, script.input(&[1, 2, KEYS, 8]), script.input(&[1, 2, KEYS, 8])]
}

/// All of its first row is masked.
pub fn scores_mask(script: &Script) -> Value<'_> {
    script.mask(&[1, 1, QUERIES, KEYS], KEYS)
}

/// The gradients of the dividend and the divisor of `a / b`, where `b` is broadcast along the `axis`.
fn quotient_gradients<'a>(
    gradient: Value<'a>,
    [a, b]: [Value<'a>; 2],
    axis: usize,
) -> [Value<'a>; 2] {
    [gradient * b.apply(Recip), (gradient * (-a / (b * b))).reduce(SumDim, axis)]
}

/// The weights, and a function from their gradient to that of the scores.
pub fn softmax<'a>(scores: Value<'a>) -> (Value<'a>, impl Fn(Value<'a>) -> Value<'a>) {
    let powers = (scores - scores.reduce(MaxDim, 3)).apply(Exp);
    let sum = powers.reduce(SumDim, 3);
    let backward = move |gradient| {
        let [direct, of_sum] = quotient_gradients(gradient, [powers, sum], 3);
        (powers.like(Ones) * of_sum + direct) * powers
    };
    (powers / sum, backward)
}

/// Keeps the output and the values' gradient, and returns the weights' gradient.
pub fn mix<'a>(script: &'a Script, weights: Value<'a>, values: Value<'a>) -> Value<'a> {
    let gradient = script.input(&weights.matmul(values).keep().shape());
    let of_weights = gradient.matmul(values.swap(2, 3));
    weights.swap(2, 3).matmul(gradient).keep();
    of_weights
}

/// Keeps the gradients of the queries and of the keys.
pub fn differentiate_products<'a>(gradient: Value<'a>, queries: Value<'a>, keys: Value<'a>) {
    gradient.matmul(keys).keep();
    queries.swap(2, 3).matmul(gradient).keep();
}

/// With a mask, a bias, and floors for the maximum and the sum.
fn burns_attention(script: &Script) {
    let limits = script.dtype.finfo().expect("it is a float");
    let [q, k, v] = heads(script);
    let mask = scores_mask(script);
    let scores = (q.matmul(k.swap(2, 3)) * 0.35).mask_fill(mask, f64::NEG_INFINITY);
    let scores = scores + script.input(&[1, 2, 1, KEYS]);
    let [max, places] = scores.max_with_indices(3);
    let is_max_low = max.compare(LowerElem, limits.min);
    let powers = (scores - max.mask_fill(is_max_low, limits.min)).apply(Exp);
    let sum = powers.reduce(SumDim, 3);
    let is_sum_low = sum.compare(LowerElem, limits.min_positive);
    let sum = sum.mask_fill(is_sum_low, limits.min_positive);

    let gradient = mix(script, powers / sum, v);
    let [direct, of_sum] = quotient_gradients(gradient, [powers, sum], 3);
    let of_shifted = (powers.like(Ones) * of_sum.mask_fill(is_sum_low, 0.0) + direct) * powers;
    let of_max = (-of_shifted).reduce(SumDim, 3).mask_fill(is_max_low, 0.0);
    let of_scores = scores.scatter_like(3, places, of_max) + of_shifted;
    differentiate_products(of_scores.mask_fill(mask, 0.0) * 0.35, q, k);
}

/// As `MultiHeadAttention` has it, but with the softmax in `f32`.
fn attention_with_dropout(script: &Script) {
    attention_that_keeps(script, 0.5);
}

/// The dropout keeps each weight with this `chance`.
pub fn attention_that_keeps(script: &Script, chance: f64) {
    let [q, k, v] = heads(script);
    let mask = scores_mask(script);
    let scores = (q.matmul(k.swap(2, 3)) / 3.0).mask_fill(mask, -1e4);
    let (weights, backward) = softmax(scores.cast(F32));
    let weights = weights.cast(script.dtype);
    let is_kept = weights.bernoulli_like(chance);
    let gain = chance.recip();

    let gradient = mix(script, weights * is_kept * gain, v) * gain * is_kept;
    let gradient = backward(gradient.cast(F32)).cast(script.dtype);
    differentiate_products(gradient.mask_fill(mask, 0.0) * f64::from(1.0f32 / 3.0), q, k);
}

fn bare_attention(script: &Script) {
    let [q, k, v] = heads(script);
    let (weights, backward) = softmax(q.matmul(k.swap(2, 3)));
    differentiate_products(backward(mix(script, weights, v)), q, k);
}

fn attention_in_inference(script: &Script) {
    let [q, k, v] = heads(script);
    let shape = [1, 2, QUERIES, KEYS];
    q.attend([k, v, script.mask(&shape, 0), script.input(&shape)]).keep();
}

pub fn variance(x: Value, axis: usize) -> Value {
    let centered = x - x.reduce(MeanDim, axis);
    (centered * centered).reduce(MeanDim, axis)
}

fn long_variance(script: &Script) {
    variance(script.main_input(&[2, 4096]).cast(F32), 1).keep();
}

pub fn sigmoid_of(x: Value) -> Value {
    (-((-x.cast(F32)).apply(Exp) + 1.0).apply(Log)).apply(Exp).cast(x.dtype())
}

fn sigmoid(script: &Script) {
    sigmoid_of(script.main_input(&[5, 24])).keep();
}

fn gelu(script: &Script) {
    let x = script.main_input(&[5, 24]);
    (x * ((x / std::f64::consts::SQRT_2).apply(Erf) + 1.0) / 2.0).keep();
}

/// Burn's is that of an approximation, and the compiler's is exact.
fn slope_of_gelu(script: &Script) {
    let x = script.main_input(&[5, 24]);
    let cube = x.powf(3.0);
    let tanh = (cube * 0.0356774 + x * 0.797885).apply(Tanh);
    let cubic = cube * 0.0535161 + x * 0.398942;
    (tanh * 0.5 + (cubic * (-(tanh * tanh) + 1.0) + 0.5)).keep();
}

fn layer_norm(script: &Script) {
    const WIDTH: usize = 24;
    let x = script.main_input(&[5, WIDTH]);
    let centered = x - x.reduce(MeanDim, 1);
    let variance = (centered * centered).reduce(MeanDim, 1) + 1e-5;
    let root = variance.apply(Sqrt);
    (centered / root).keep();

    let [direct, of_root] = quotient_gradients(script.input(&[5, WIDTH]), [centered, root], 1);
    let shares = x.like(Ones) * (1.0 / WIDTH as f64);
    let of_squares = shares * (of_root * (variance.powf(-0.5) / 2.0));
    let through_square = of_squares * centered;
    let of_centered = through_square + (through_square + direct);
    (shares * (-of_centered).reduce(SumDim, 1) + of_centered).keep();
}

fn residual_relu(script: &Script) {
    let sum = script.main_input(&[5, 24]) + script.main_input(&[5, 24]);
    let is_off = sum.compare(LowerEqualElem, 0.0);
    sum.mask_fill(is_off, 0.0).keep();
    script.input(&[5, 24]).mask_fill(is_off, 0.0).keep();
}

/// Only its divisor keeps each term in range.
pub fn sum_of_scaled_squares(x: Value) -> Value {
    let scaled = x / x.abs().reduce(MaxDim, 1);
    (scaled * scaled).reduce(SumDim, 1)
}

fn scaled_sums(script: &Script) {
    let x = script.main_input(&[5, 24]);
    sum_of_scaled_squares(x).keep();
    (x / (x * x).reduce(SumDim, 1).apply(Sqrt)).keep();
}

/// Its sum is too small to have an inverse.
fn unshifted_softmax(script: &Script) {
    let shift = if script.dtype == DType::F16 { 15.0 } else { 93.0 };
    let powers = (script.input(&[5, 8]) - shift).apply(Exp);
    (powers / powers.reduce(SumDim, 1)).keep();
}

fn sum_of_products(script: &Script) {
    let products = script.main_input(&[6, 8, 8]).matmul(script.input(&[6, 8, 8]));
    (products.cast(F32).reduce(SumDim, 0) / 64.0).keep();
}

/// A bias, a term that is rounded only to be added, and a transposed product.
fn linear_layers(script: &Script) {
    let hidden = script.input(&[8, 16]).matmul(script.input(&[16, 8])) + script.main_input(&[1, 8]);
    let wide = script.data(&[8, 8], F32, |_| script.draw() / 3.0);
    (hidden + wide.cast(script.dtype)).matmul(script.input(&[8, 8]) / 64.0).swap(0, 1).keep();
}

fn short_sums(script: &Script) {
    let x = script.main_input(&[1, 2, 8, 4]);
    x.matmul(script.input(&[1, 1, 4, 8])).keep();
    x.reduce(MeanDim, 3).keep();
    x.average_pool().keep();
}

fn padded_by(padding: [usize; 3]) -> Conv3dOptionsIr {
    Conv3dOptionsIr { stride: [1; 3], padding, dilation: [1; 3], groups: 1 }
}

/// Keeps the output and the filter's gradient, and returns the input's gradient.
fn convolve_and_differentiate<'a>(
    script: &'a Script,
    x: Value<'a>,
    filter: &[usize],
    options: Conv3dOptionsIr,
) -> Value<'a> {
    let (y, backward) = x.convolve(script.small_input(filter), None, options);
    let [of_input, of_filter] = backward(script.small_input(&y.keep().shape()));
    of_filter.keep();
    of_input
}

fn causal_padding(script: &Script) {
    let padding = [(0, 0), (0, 0), (2, 0), (1, 1), (1, 1)];
    let x = script.main_input(&[1, 8, 3, 3, 4]).pad(&padding, 0.0);
    convolve_and_differentiate(script, x, &[8, 8, 3, 3, 3], padded_by([0; 3]))
        .unpad(&padding)
        .keep();
}

fn padding_by_concatenation(script: &Script) {
    let x = script.main_input(&[2, 8, 4, 4]);
    let x = Value::cat(&[x, x.full(&[2, 8, 4, 1], 0.0)], 3);
    let options = Conv3dOptionsIr { stride: [1, 1, 2], ..padded_by([0, 1, 0]) };
    let gradient = convolve_and_differentiate(script, x, &[8, 8, 3, 3], options);
    gradient.unpad(&[(0, 0), (0, 0), (0, 0), (0, 1)]).keep();
}

/// The frames of a clip are folded into the batch.
fn interpolation_before_a_convolution(script: &Script) {
    let frames = script.main_input(&[2, 8, 2, 2, 3]).swap(1, 2).reshape(&[4, 8, 2, 3]);
    let (x, backward) = frames.interpolate([2, 2]);
    backward(convolve_and_differentiate(script, x, &[8, 8, 3, 3], padded_by([1; 3]))).keep();
}

fn expansion_before_a_convolution(script: &Script) {
    let split = [16, 2, 2, 3, 2];
    let x = script.main_input(&[16, 2, 1, 3, 1]).expand(&split).reshape(&[1, 8, 2, 4, 6]);
    let gradient = convolve_and_differentiate(script, x, &[8, 8, 1, 3, 3], padded_by([0, 1, 1]));
    gradient.reshape(&split).reduce(SumDim, 2).reduce(SumDim, 4).keep();
}

/// The first sum is the residual of the second.
fn residual_convolutions(script: &Script) {
    let layer = |x, side: usize| {
        let filter = script.small_input(&[8, 8, side, side]);
        Value::convolve(x, filter, Some(script.input(&[8])), padded_by([side / 2; 3])).0
    };
    let x = script.main_input(&[2, 8, 3, 4]);
    let x = layer(x, 3) + layer(x, 1);
    (x + layer(x, 3)).keep();
}

/// PyTorch's `normalize`, with its gradient.
fn floored_norm(script: &Script) {
    const FLOOR: f64 = 1.0 / 4096.0;
    let x = script.main_input(&[5, 24]);
    let squares = (x * x).reduce(SumDim, 1);
    let length = squares.apply(Sqrt);
    let is_short = length.compare(LowerElem, FLOOR);
    let length = length.mask_fill(is_short, FLOOR);
    (x / length).keep();

    let [direct, of_length] = quotient_gradients(script.input(&[5, 24]), [x, length], 1);
    let of_squares = of_length.mask_fill(is_short, 0.0) * (squares.powf(-0.5) / 2.0);
    let through_square = x.like(Ones) * of_squares * x;
    (through_square + (through_square + direct)).keep();
}

/// Burn's LoRA in a linear layer. It returns the weight with its update, and the gradient of that sum.
pub fn lora_layer<'a>(script: &'a Script, weight: Value<'a>, tokens: usize) -> [Value<'a>; 2] {
    let [inputs, outputs] = weight.shape()[..] else { panic!("a weight is a matrix") };
    let x = script.main_input(&[tokens, inputs]);
    let [down, up] = [[inputs, 5], [5, outputs]].map(|shape| script.input(&shape));
    let sum = weight + down.matmul(up) * 1.5;
    let gradient = script.input(&x.matmul(sum).keep().shape());
    gradient.matmul(sum.swap(0, 1)).keep();
    let of_sum = x.swap(0, 1).matmul(gradient);
    let of_update = of_sum * 1.5;
    of_update.matmul(up.swap(0, 1)).keep();
    down.swap(0, 1).matmul(of_update).keep();
    [sum, of_sum]
}

fn lora(script: &Script) {
    lora_layer(script, script.input(&[80, 88]), 20);
}

/// It has PyTorch's layout, and a batch that the weight is broadcast over.
fn lora_of_a_transposed_weight(script: &Script) {
    let x = script.main_input(&[2, 10, 80]);
    let [down, up] = [[5, 80], [88, 5]].map(|shape| script.input(&shape));
    let sum = up.matmul(down) + script.input(&[88, 80]);
    let weight = sum.swap(0, 1).reshape(&[1, 80, 88]);
    let gradient = script.input(&x.matmul(weight).keep().shape());
    gradient.matmul(weight.swap(1, 2)).keep();
    let of_weight = x.swap(1, 2).matmul(gradient).reduce(SumDim, 0);
    let of_sum = of_weight.reshape(&[80, 88]).swap(0, 1);
    of_sum.matmul(down.swap(0, 1)).keep();
    up.swap(0, 1).matmul(of_sum).keep();
}
