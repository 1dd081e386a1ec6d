//! `scaled_dot_product_attention`, spelled so that the compiler fuses it.

use burn::tensor::ops::AttentionModuleOptions;

use super::activations::dropout;
use super::products::matmul;
use super::{Call, Operation, tensor};
use crate::value::{Kind, Value, broadcast_shapes};

pub const OPERATIONS: &[Operation] = &[tensor(
    "scaled_dot_product_attention",
    "query key value attn_mask dropout_p is_causal scale enable_gqa",
    attention,
)];

fn attention(call: &Call) -> Value {
    let [query, mut key, mut value] = ["query", "key", "value"].map(|name| call.tensor(name));
    if call.or("enable_gqa", false) {
        let heads = query.shape()[query.axis(-3)];
        [key, value] = [key, value].map(|own| {
            let axis = own.axis(-3);
            let times = heads / own.shape()[axis];
            own.repeat_each(axis, times)
        });
    }
    let leading = |own: &Value| own.shape()[..own.axis(-2)].to_vec();
    let batch =
        broadcast_shapes(&broadcast_shapes(&leading(&query), &leading(&key)), &leading(&value));
    let [queries, width] = last_two(&query);
    let [keys, value_width] = last_two(&value);
    // Burn takes four axes: the batch, the heads, and those of a matrix.
    let heads = batch.last().copied().unwrap_or(1);
    let four_axes = |own: Value, [rows, columns]: [usize; 2]| {
        let samples = batch.iter().product::<usize>() / heads;
        own.expand(&[&batch[..], &[rows, columns]].concat())
            .reshape(&[samples, heads, rows, columns])
    };
    let [query, key, value] = [query, key, value].map(|own| four_axes(own.clone(), last_two(&own)));

    let (mut hidden, mut bias) = (None, None);
    match call.optional::<Value>("attn_mask") {
        Some(mask) if mask.kind() == Kind::Bool => hidden = Some(!mask),
        mask => bias = mask,
    }
    let (rate, mut is_causal) = (call.or("dropout_p", 0.0), call.or("is_causal", false));
    // Burn aligns its causal mask with the last key, and PyTorch with the first.
    if is_causal && (queries != keys || rate > 0.0) {
        let is_later = Value::arange(keys, call.device)
            .greater(Value::arange(queries, call.device).unsqueeze(1));
        (hidden, is_causal) = (Some(hidden.into_iter().fold(is_later, Value::or)), false);
    }
    let as_scores = |own: Value| four_axes(own, [queries, keys]);
    let scale = call.or("scale", (width as f64).sqrt().recip());
    // Burn itself gives zeros for a row that a mask hides, but its gradient is NaN for a row of infinities.
    let sees_nothing = rows_that_see_nothing(hidden.as_ref(), bias.as_ref())
        .filter(|_| rate > 0.0 || bias.is_some());
    let bias = bias.map(|bias| as_scores(bias.at_least(f64::from(f32::MIN))));
    let mut output = if rate > 0.0 {
        let scores = matmul(query, key.transpose(2, 3)) * scale;
        let mut scores = bias.into_iter().fold(scores, |scores, bias| scores + bias);
        if let Some(hidden) = hidden {
            scores = scores.replace(as_scores(hidden), f64::from(f32::MIN));
        }
        matmul(dropout(scores.softmax(3), rate), value)
    } else {
        let options = AttentionModuleOptions { scale: Some(scale), softcap: None, is_causal };
        let (hidden, bias) = (hidden.map(|own| as_scores(own).ranked()), bias.map(Value::ranked));
        nilas_precision::nn::attention(
            query.ranked(),
            key.ranked(),
            value.ranked(),
            hidden,
            bias,
            options,
        )
        .into()
    };
    if let Some(rows) = sees_nothing {
        output = output.replace(four_axes(rows, [queries, 1]), 0.0);
    }
    output.reshape(&[&batch[..], &[queries, value_width]].concat())
}

fn last_two(value: &Value) -> [usize; 2] {
    [-2, -1].map(|axis| value.shape()[value.axis(axis)])
}

/// PyTorch gives zeros for a query whose keys are all hidden, where a softmax gives their mean or NaN.
fn rows_that_see_nothing(hidden: Option<&Value>, bias: Option<&Value>) -> Option<Value> {
    let hidden = hidden.cloned().into_iter().chain(bias.map(|bias| bias.equal(f64::NEG_INFINITY)));
    let hidden = hidden.reduce(Value::or)?.with_rank(1);
    let axes = [hidden.axis(-1)];
    Some(!(!hidden).any(&axes))
}
