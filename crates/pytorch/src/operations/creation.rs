//! Operations that make a tensor, or copy one.

use burn::backend::Dispatch;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::{Device, Distribution};
use nilas_kernels::compute_dtype;

use super::sorting::sorted;
use super::{Call, Operation, tensor};
use crate::value::{Kind, Number, Value, require};

const NORMAL: Distribution = Distribution::Normal(0.0, 1.0);

pub const OPERATIONS: &[Operation] = &[
    // The interpreter converts every result to the type that PyTorch's has.
    tensor(
        "clone contiguous lift_fresh lift_fresh_copy to _to_copy type_as",
        "self other dtype copy",
        |call| call.input(),
    ),
    tensor("copy", "self src", |call| call.tensor("src").expand(call.input().shape())),
    tensor(
        "zeros zeros_like new_zeros zero empty empty_like new_empty",
        "self size dtype",
        |call| call.full(&shape(call), 0),
    ),
    tensor("ones ones_like new_ones", "self size dtype", |call| call.full(&shape(call), 1)),
    tensor("full full_like new_full", "self size fill_value dtype", |call| {
        call.full(&shape(call), call.get::<Number>("fill_value"))
    }),
    tensor("fill", "self value", |call| call.tensor("value").expand(call.input().shape())),
    tensor("scalar_tensor", "s dtype", |call| call.full(&[], call.get::<Number>("s"))),
    tensor("arange", "start end step dtype", arange),
    tensor("linspace", "start end steps dtype", |call| {
        let (start, end, steps) =
            (call.get::<f64>("start"), call.get::<f64>("end"), call.get("steps"));
        let shares = Value::arange(steps, call.device) / (steps.max(2) - 1) as f64;
        (-shares.clone() + 1.0) * start + shares * end
    }),
    tensor("eye", "n m dtype", |call| {
        let rows = call.get("n");
        let columns = Value::arange(call.or("m", rows), call.device);
        Value::arange(rows, call.device).unsqueeze(1).equal(columns)
    }),
    tensor("rand rand_like", "self size dtype", uniform),
    tensor("randn randn_like", "self size dtype", |call| random(&shape(call), NORMAL, call.device)),
    tensor("uniform", "self from to", |call| {
        let (from, to) = (call.or("from", 0.0), call.or("to", 1.0));
        uniform(call) * (to - from) + from
    }),
    tensor("normal normal_functional", "self mean std size dtype", normal),
    tensor("randint randint_like", "self low high size dtype", |call| {
        let low = call.or("low", 0);
        let count = call.get::<i64>("high").saturating_sub(low);
        require!(
            (1..=1 << 24).contains(&count),
            "Nilas draws from 1 to 2^24 integers, not {count}"
        );
        (uniform(call) * count).floor().cast(Kind::Int).at_most(count - 1) + low
    }),
    tensor("randperm", "n dtype", |call| {
        let keys = random(&[call.get("n")], Distribution::Default, call.device);
        sorted(keys, 0, false).remove(1)
    }),
    tensor("bernoulli", "self p", |call| {
        let probability = call.optional("p").unwrap_or_else(|| call.operand("self"));
        uniform(call).less(probability)
    }),
    tensor("exponential", "self lambd", |call| {
        exponential(&shape(call), call.device) / call.or("lambd", 1.0)
    }),
    tensor("multinomial", "self num_samples replacement", multinomial),
];

/// The `size` argument, or else the shape of the tensor to be imitated.
fn shape(call: &Call) -> Vec<usize> {
    call.optional("size").unwrap_or_else(|| call.input().shape().to_vec())
}

fn arange(call: &Call) -> Value {
    let (start, step) = (call.or("start", Number::Int(0)), call.or("step", Number::Int(1)));
    let len = ((call.get::<f64>("end") - start.float()) / step.float()).ceil();
    let mut values = Value::arange(len as usize, call.device);
    if step != Number::Int(1) {
        values = values * step;
    }
    if start == Number::Int(0) { values } else { values + start }
}

fn random(shape: &[usize], distribution: Distribution, device: &Device) -> Value {
    Value::create(shape, Kind::Float, |shape| {
        Dispatch::float_random(shape, distribution, device.as_dispatch(), compute_dtype())
    })
}

fn uniform(call: &Call) -> Value {
    random(&shape(call), Distribution::Default, call.device)
}

pub fn bernoulli(shape: &[usize], probability: f64, device: &Device) -> Value {
    random(shape, Distribution::Bernoulli(probability), device)
}

fn normal(call: &Call) -> Value {
    let [mean, deviation] = [("mean", 0.0), ("std", 1.0)]
        .map(|(name, default)| call.materialize(call.or(name, default.into())).detach());
    let shape = match call.has("self") || call.has("size") {
        true => shape(call),
        false => crate::value::broadcast_shapes(mean.shape(), deviation.shape()),
    };
    random(&shape, NORMAL, call.device) * deviation + mean
}

/// It is never 0 and never infinite, since Gumbel noise takes its logarithm.
fn exponential(shape: &[usize], device: &Device) -> Value {
    let least = f64::from(f32::EPSILON) / 2.0;
    -random(shape, Distribution::Default, device).at_least(least).at_most(1.0 - least).log()
}

/// If each class waits for an exponential time at the rate of its weight, the first to come is a draw.
fn multinomial(call: &Call) -> Value {
    let (weights, count) = (call.input().detach(), call.get("num_samples"));
    let axis = weights.axis(-1);
    if count > 1 && !call.or("replacement", false) {
        let speeds = weights.clone() / exponential(weights.shape(), call.device);
        return sorted(speeds, axis, true).remove(1).narrow(axis, 0, count);
    }
    let weights = weights.unsqueeze(axis);
    let times = exponential(&weights.shape_with(axis, count), call.device);
    (weights / times).argmax(axis + 1).squeeze(&[axis + 1])
}
