//! Operations that copy elements to other places: joining, repeating, padding and shuffling.

use super::{Call, Operation, tensor, tensors};
use crate::value::{Number, Value, broadcast_shapes, require};

pub const OPERATIONS: &[Operation] = &[
    tensor("cat concat concatenate", "tensors dim", |call| {
        let parts: Vec<Value> = call.get("tensors");
        let rank = parts.iter().map(Value::rank).max().unwrap_or(0);
        Value::cat(parts, Value::axis_among(call.or("dim", 0), rank))
    }),
    tensor("stack", "tensors dim", |call| {
        let parts: Vec<Value> = call.get("tensors");
        let rank = parts.first().map_or(0, Value::rank) + 1;
        Value::stack(parts, Value::axis_among(call.or("dim", 0), rank))
    }),
    tensor("hstack", "tensors", |call| {
        let parts = with_rank(call, 1);
        let axis = usize::from(parts.iter().any(|part| part.rank() > 1));
        Value::cat(parts, axis)
    }),
    tensor("vstack", "tensors", |call| Value::cat(with_rank(call, 2), 0)),
    tensors("broadcast_tensors", "tensors", |call| broadcast(call.get("tensors"))),
    tensors("meshgrid", "tensors indexing", |call| {
        let rows: Vec<Value> = call.get("tensors");
        let rank = rows.len();
        let swaps =
            rank > 1 && call.optional::<String>("indexing").is_some_and(|order| order == "xy");
        let axis_of = |place: usize| if swaps && place < 2 { 1 - place } else { place };
        broadcast(
            (0..).zip(rows).map(|(place, row)| row.along_axis(axis_of(place), rank)).collect(),
        )
    }),
    tensor("repeat", "self repeats", |call| repeat(call.input(), call.get("repeats"))),
    tensor("tile", "self dims", |call| repeat(call.input(), call.get("dims"))),
    tensor("repeat_interleave", "self repeats dim output_size", |call| {
        let (input, axis) = along_or_flat(call);
        input.repeat_each(axis, call.get("repeats"))
    }),
    tensor("flip", "self dims", |call| call.input().flip(&call.axes("dims", &call.input()))),
    tensor("roll", "self shifts dims", roll),
    tensor("diff", "self n dim prepend append", diff),
    tensor("tril", "self diagonal", |call| {
        call.input().replace(distances(call).greater(call.or("diagonal", 0)), false)
    }),
    tensor("triu", "self diagonal", |call| {
        call.input().replace(distances(call).less(call.or("diagonal", 0)), false)
    }),
    tensor("pad constant_pad_nd", "self pad mode value", |call| {
        pad(call, call.get("pad"), &call.or("mode", "constant".to_owned()))
    }),
    tensor("reflection_pad1d reflection_pad2d reflection_pad3d", "self padding", |call| {
        pad(call, call.get("padding"), "reflect")
    }),
    tensor("replication_pad1d replication_pad2d replication_pad3d", "self padding", |call| {
        pad(call, call.get("padding"), "replicate")
    }),
    tensor("pixel_shuffle", "self upscale_factor", |call| {
        let factor = call.get("upscale_factor");
        rearrange_pictures(call, |[channels, rows, columns]| {
            let channels = channels / (factor * factor);
            let parts = [channels, factor, factor, rows, columns];
            (parts, [1, 4, 2, 5, 3], [channels, rows * factor, columns * factor])
        })
    }),
    tensor("pixel_unshuffle", "self downscale_factor", |call| {
        let factor = call.get("downscale_factor");
        rearrange_pictures(call, |[channels, rows, columns]| {
            let (rows, columns) = (rows / factor, columns / factor);
            let parts = [channels, rows, factor, columns, factor];
            (parts, [1, 3, 5, 2, 4], [channels * factor * factor, rows, columns])
        })
    }),
    tensor("channel_shuffle", "self groups", |call| {
        let (input, groups) = (call.input(), call.get("groups"));
        let shape = input.shape().to_vec();
        let grouped = [&[shape[0], groups, shape[1] / groups], &shape[2..]].concat();
        input.reshape(&grouped).transpose(1, 2).reshape(&shape)
    }),
    tensor("fliplr", "self", |call| call.input().flip(&[1])),
    tensor("flipud", "self", |call| call.input().flip(&[0])),
    tensor("rot90", "self k dims", |call| {
        let axes = if call.has("dims") { call.axes("dims", &call.input()) } else { vec![0, 1] };
        (0..call.or("k", 1_i64).rem_euclid(4))
            .fold(call.input(), |own, _| own.flip(&axes[1..]).transpose(axes[0], axes[1]))
    }),
];

fn with_rank(call: &Call, rank: usize) -> Vec<Value> {
    call.get::<Vec<Value>>("tensors").into_iter().map(|part| part.with_rank(rank)).collect()
}

/// The input and the axis `dim`. Without that argument, the input is flattened.
pub fn along_or_flat(call: &Call) -> (Value, usize) {
    let input = call.input();
    match call.optional("dim").map(|axis| input.axis(axis)) {
        Some(axis) => (input, axis),
        None => (input.flatten(), 0),
    }
}

pub fn broadcast(values: Vec<Value>) -> Vec<Value> {
    let shape =
        values.iter().fold(Vec::new(), |shape, value| broadcast_shapes(&shape, value.shape()));
    values.into_iter().map(|value| value.expand(&shape)).collect()
}

fn repeat(input: Value, times: Vec<usize>) -> Value {
    let mut value = input.with_rank(times.len());
    for (axis, &times) in (0..value.rank()).rev().zip(times.iter().rev()) {
        if times != 1 {
            let shape = value.shape_with(axis, value.shape()[axis].saturating_mul(times));
            value = value.unsqueeze(axis).repeat_each(axis, times).reshape(&shape);
        }
    }
    value
}

fn roll(call: &Call) -> Value {
    let input = call.input();
    let shape = input.shape().to_vec();
    let is_flat = call.or::<Vec<i64>>("dims", Vec::new()).is_empty();
    let mut value = if is_flat { input.flatten() } else { input };
    for (axis, shift) in call.axes("dims", &value).into_iter().zip(call.get::<Vec<i64>>("shifts")) {
        let len = value.shape()[axis];
        let moved = shift.rem_euclid(len as i64) as usize;
        let end = value.clone().narrow(axis, len - moved, moved);
        value = Value::cat(vec![end, value.narrow(axis, 0, len - moved)], axis);
    }
    value.reshape(&shape)
}

fn diff(call: &Call) -> Value {
    let axis = call.input().axis(call.or("dim", -1));
    let parts = ["prepend", "self", "append"].into_iter().filter_map(|name| call.optional(name));
    let mut value = Value::cat(parts.collect(), axis);
    for _ in 0..call.or("n", 1_usize).min(value.shape()[axis]) {
        let len = value.shape()[axis] - 1;
        value = value.clone().narrow(axis, 1, len) - value.narrow(axis, 0, len);
    }
    value
}

/// Each element's column minus its row.
fn distances(call: &Call) -> Value {
    let input = call.input();
    let [rows, columns] =
        [-2, -1].map(|axis| Value::arange(input.shape()[input.axis(axis)], call.device));
    columns - rows.unsqueeze(1)
}

/// `amounts` has a pair for each axis, from the last one backwards. A negative amount crops.
fn pad(call: &Call, amounts: Vec<i64>, mode: &str) -> Value {
    let mut value = call.input();
    for (axis, &[before, after]) in (0..value.rank()).rev().zip(amounts.as_chunks().0) {
        let [cut_before, cut_after] =
            [before, after].map(|amount| amount.min(0).unsigned_abs() as usize);
        let len = value.shape()[axis].saturating_sub(cut_before.saturating_add(cut_after));
        let [before, after] = [before, after].map(|amount| amount.max(0) as usize);
        if mode == "constant" {
            let kept = value.narrow(axis, cut_before, len);
            value = pad_with(kept, axis, (before, after), call.or("value", Number::Int(0)));
            continue;
        }
        let whole = value.shape()[axis];
        let part = |start: usize, len| value.clone().narrow(axis, start, len);
        require!(
            mode == "replicate" || before.max(after) + usize::from(mode == "reflect") <= whole,
            "an axis of length {whole} is too short for this padding"
        );
        let (start, end) = match mode {
            "replicate" => {
                (part(0, 1).repeat_each(axis, before), part(whole - 1, 1).repeat_each(axis, after))
            }
            "reflect" => {
                (part(1, before).flip(&[axis]), part(whole - 1 - after, after).flip(&[axis]))
            }
            _ => (part(cut_before + len - before, before), part(cut_before, after)),
        };
        value = Value::cat(vec![start, part(cut_before, len), end], axis);
    }
    value
}

/// The compiler folds zeros that are joined like this into a convolution that follows.
pub fn pad_with(
    value: Value,
    axis: usize,
    (before, after): (usize, usize),
    number: Number,
) -> Value {
    if before == 0 && after == 0 {
        return value;
    }
    let filler =
        |len| Value::full(&value.shape_with(axis, len), number, value.kind(), &value.device());
    Value::cat(vec![filler(before), value.clone(), filler(after)], axis)
}

/// `plan` takes a picture's shape. It gives the five axes to split that into, their new order, and the
/// shape to join them to.
fn rearrange_pictures(
    call: &Call,
    plan: impl Fn([usize; 3]) -> ([usize; 5], [usize; 5], [usize; 3]),
) -> Value {
    let input = call.input().with_rank(3);
    let (batch, picture) = input.shape().split_last_chunk().expect("it has three axes");
    let (parts, order, joined) = plan(*picture);
    let (split, shape) =
        ([&[batch.iter().product()], &parts[..]].concat(), [batch, &joined].concat());
    input.reshape(&split).permute(&[&[0], &order[..]].concat()).reshape(&shape)
}
