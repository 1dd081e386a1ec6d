//! Sums, extremes, norms and moments along axes.

use burn::backend::Dispatch;
use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::tensor::IndexingUpdateOp;

use super::arithmetic::{maximum, minimum};
use super::rearranging::{along_or_flat, broadcast};
use super::{Call, Operation, tensor, tensors};
use crate::value::{Kind, Value, require};

const ALONG: &str = "self dim keepdim dtype";
const MOMENTS: &str = "self dim keepdim unbiased correction";

pub const OPERATIONS: &[Operation] = &[
    tensor("sum", ALONG, |call| {
        reduce(call, |input, axes| match input.is_empty() {
            true => call.full(&reduced_shape(&input, axes), 0),
            false => input.cast(call.kind).sum(axes),
        })
    }),
    tensor("mean", ALONG, |call| {
        reduce(call, |input, axes| match input.is_empty() {
            true => call.full(&reduced_shape(&input, axes), f64::NAN),
            false => input.mean(axes),
        })
    }),
    tensor("prod", ALONG, |call| {
        reduce(call, |input, axes| {
            input.cast(call.kind).along(axes, Dispatch::float_prod_dim, Dispatch::int_prod_dim)
        })
    }),
    tensor("amax", ALONG, |call| reduce(call, |input, axes| extreme(input, axes, Value::max))),
    tensor("amin", ALONG, |call| reduce(call, |input, axes| extreme(input, axes, Value::min))),
    tensors("max", "self other dim keepdim", |call| {
        max_or_min(call, maximum, Value::max, Value::argmax)
    }),
    tensors("min", "self other dim keepdim", |call| {
        max_or_min(call, minimum, Value::min, Value::argmin)
    }),
    tensor("argmax", ALONG, |call| place_of_extreme(call, Value::argmax)),
    tensor("argmin", ALONG, |call| place_of_extreme(call, Value::argmin)),
    tensor("any _is_any_true", ALONG, |call| reduce(call, Value::any)),
    tensor("all _is_all_true", ALONG, |call| reduce(call, |input, axes| !(!input).any(axes))),
    tensor("count_nonzero", ALONG, |call| {
        reduce(call, |input, axes| input.cast(Kind::Bool).sum(axes))
    }),
    tensor("var", MOMENTS, variance),
    tensor("std", MOMENTS, |call| variance(call).root(2.0)),
    tensors("var_mean", MOMENTS, |call| vec![variance(call), reduce(call, Value::mean)]),
    tensors("std_mean", MOMENTS, |call| vec![variance(call).root(2.0), reduce(call, Value::mean)]),
    tensor("logsumexp special_logsumexp", ALONG, |call| reduce(call, logsumexp)),
    tensor("logaddexp", "self other", |call| {
        let both = Value::stack(broadcast(vec![call.input(), call.tensor("other")]), 0);
        logsumexp(both, &[0]).squeeze(&[0])
    }),
    tensor("linalg_vector_norm", "self ord dim keepdim dtype", |call| {
        reduce(call, |input, axes| norm(input, axes, call.or("ord", 2.0)))
    }),
    tensor("linalg_norm", "self ord dim keepdim dtype", |call| {
        reduce(call, |input, axes| {
            let is_frobenius = !call.has("ord") || (axes.len() == 2 && call.is_text("ord", "fro"));
            require!(
                is_frobenius || axes.len() == 1,
                "of the norms of matrices, Nilas has only Frobenius's"
            );
            norm(input, axes, if is_frobenius { 2.0 } else { call.get("ord") })
        })
    }),
    tensor("cosine_similarity", "x1 x2 dim eps", |call| {
        let mut pair = broadcast(vec![call.tensor("x1"), call.tensor("x2")]);
        let axes = [pair[0].axis(call.or("dim", 1))];
        let mut unit = || {
            let value = pair.remove(0);
            value.clone() / value.norm(&axes).at_least(call.or("eps", 1e-8))
        };
        (unit() * unit()).sum(&axes).squeeze(&axes)
    }),
    tensor("pairwise_distance", "x1 x2 p eps keepdim", |call| {
        let differences = call.tensor("x1") - call.tensor("x2") + call.or("eps", 1e-6);
        let axes = [differences.axis(-1)];
        keep_or_squeeze(call, norm(differences, &axes, call.or("p", 2.0)), &axes)
    }),
    tensor("cdist", "x1 x2 p compute_mode", |call| {
        let (a, b) = (call.tensor("x1"), call.tensor("x2"));
        let differences = a.clone().unsqueeze(a.rank() - 1) - b.clone().unsqueeze(b.rank() - 2);
        let axes = [differences.axis(-1)];
        norm(differences, &axes, call.or("p", 2.0)).squeeze(&axes)
    }),
    tensor("cumsum", "self dim dtype", |call| {
        let (input, axis) = along_or_flat(call);
        input.cast(call.kind).cumsum(axis)
    }),
    tensor("cumprod", "self dim dtype", |call| {
        let (input, axis) = along_or_flat(call);
        input.cast(call.kind).along(&[axis], Dispatch::float_cumprod, Dispatch::int_cumprod)
    }),
    tensor("nansum", ALONG, |call| {
        reduce(call, |input, axes| input.clone().replace(input.is_nan(), 0).sum(axes))
    }),
    tensor("nanmean", ALONG, |call| {
        reduce(call, |input, axes| {
            input.clone().replace(input.is_nan(), 0).sum(axes) / (!input.is_nan()).sum(axes)
        })
    }),
    tensors("aminmax", ALONG, |call| {
        [Value::min, Value::max]
            .map(|reduction| reduce(call, |input, axes| extreme(input, axes, reduction)))
            .into()
    }),
    tensor("histc", "self bins min max", histogram),
];

fn reduced_shape(input: &Value, axes: &[usize]) -> Vec<usize> {
    (0..input.rank())
        .map(|axis| if axes.contains(&axis) { 1 } else { input.shape()[axis] })
        .collect()
}

pub fn keep_or_squeeze(call: &Call, value: Value, axes: &[usize]) -> Value {
    if call.or("keepdim", false) { value } else { value.squeeze(axes) }
}

fn reduce(call: &Call, reduction: impl FnOnce(Value, &[usize]) -> Value) -> Value {
    let input = call.input();
    let axes = call.axes("dim", &input);
    keep_or_squeeze(call, reduction(input, &axes), &axes)
}

type Reduction = fn(Value, &[usize]) -> Value;

/// Equal extremes share the gradient, as in PyTorch. Burn would give it all to one.
pub fn extreme(input: Value, axes: &[usize], reduction: Reduction) -> Value {
    let result = reduction(input.clone().detach(), axes);
    if !input.is_tracked() {
        return result;
    }
    let is_extreme = input.equal(&result).and(result.clone().abs().less(f64::INFINITY));
    let zeros = (input.clone() - input.detach()).replace(!is_extreme.clone(), 0.0);
    result + zeros.sum(axes) / is_extreme.float().sum(axes).at_least(1.0)
}

fn max_or_min(
    call: &Call,
    of_two: fn(Value, Value) -> Value,
    reduction: Reduction,
    find: fn(Value, usize) -> Value,
) -> Vec<Value> {
    if let Some(other) = call.optional("other") {
        return vec![of_two(call.input(), other)];
    }
    if !call.has("dim") {
        return vec![reduce(call, |input, axes| extreme(input, axes, reduction))];
    }
    let (input, axis) = along_or_flat(call);
    let places = find(input.clone(), axis);
    [input.gather(axis, places.clone()), places]
        .map(|own| keep_or_squeeze(call, own, &[axis]))
        .into()
}

fn place_of_extreme(call: &Call, find: fn(Value, usize) -> Value) -> Value {
    reduce(call, |input, axes| match axes {
        [axis] => find(input, *axis),
        _ => find(input.clone().flatten(), 0).reshape(&vec![1; input.rank()]),
    })
}

fn variance(call: &Call) -> Value {
    let correction = call.or("correction", f64::from(call.or("unbiased", true)));
    reduce(call, |input, axes| {
        let freedom = (input.count(axes) as f64 - correction).max(0.0);
        (input.clone() - input.mean(axes)).square().sum(axes) / freedom
    })
}

fn logsumexp(input: Value, axes: &[usize]) -> Value {
    let largest = input.clone().detach().float().max(axes);
    let shift = largest.clone().replace(largest.abs().equal(f64::INFINITY), 0.0);
    (input - &shift).exp().sum(axes).log() + shift
}

pub fn norm(input: Value, axes: &[usize], order: f64) -> Value {
    match order {
        0.0 => input.cast(Kind::Bool).float().sum(axes),
        1.0 => input.abs().sum(axes),
        2.0 => input.norm(axes),
        f64::INFINITY => extreme(input.abs(), axes, Value::max),
        f64::NEG_INFINITY => extreme(input.abs(), axes, Value::min),
        _ => input.abs().power(order).sum(axes).root(order),
    }
}

fn histogram(call: &Call) -> Value {
    let (values, bins) = (call.input().detach().flatten().float(), call.or("bins", 100_usize));
    let (least, most) = (call.or("min", 0.0), call.or("max", 0.0));
    require!(least < most, "Nilas needs its min and max");
    let is_counted = values.greater_or_equal(least).and(values.less_or_equal(most));
    let places =
        (values.replace(!is_counted.clone(), least) - least) * bins as f64 / (most - least);
    let places = places.cast(Kind::Int).at_most(bins as i64 - 1);
    call.full(&[bins], 0).update_selected((0, places), is_counted, IndexingUpdateOp::Add)
}
