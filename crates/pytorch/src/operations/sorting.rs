//! Sorting and searching.

use burn::tensor::{Float, Int};
use nilas_precision::nn::{sort_with_indices, topk_with_indices};

use super::rearranging::along_or_flat;
use super::reductions::keep_or_squeeze;
use super::{Call, Operation, tensor, tensors};
use crate::value::{Kind, Value};

pub const OPERATIONS: &[Operation] = &[
    tensors("sort", "self dim descending stable", sort),
    tensor("argsort", "self dim descending stable", |call| sort(call).remove(1)),
    tensors("topk", "self k dim largest sorted", |call| {
        let (input, count) = (call.input(), call.get("k"));
        let axis = input.axis(call.or("dim", -1));
        if call.or("largest", true) {
            return by_rows(input, axis, |rows| match rows.kind() {
                Kind::Float => topk_with_indices(rows.ranked::<2, Float>(), count, 1).1.into(),
                _ => topk_with_indices(rows.ranked::<2, Int>(), count, 1).1.into(),
            });
        }
        sorted(input, axis, false).into_iter().map(|all| all.narrow(axis, 0, count)).collect()
    }),
    tensor("bucketize", "self boundaries out_int32 right", |call| {
        count_below(call.tensor("self"), call.tensor("boundaries"), call.or("right", false))
    }),
    tensor("searchsorted", "sorted_sequence self out_int32 right side", |call| {
        let mut bounds = call.tensor("sorted_sequence");
        if bounds.rank() > 1 {
            bounds = bounds.clone().unsqueeze(bounds.rank() - 1);
        }
        let is_right = call.optional::<String>("side").is_some_and(|side| side == "right");
        count_below(call.tensor("self"), bounds, is_right || call.or("right", false))
    }),
    tensors("median", "self dim keepdim", |call| {
        let (input, axis) = along_or_flat(call);
        // PyTorch gives NaN if there is one, and sorting puts those last.
        let has_nan = input.is_nan().any(&[axis]);
        let len = input.shape()[axis];
        let pick = |all: Value| {
            all.clone()
                .narrow(axis, (len - 1) / 2, 1)
                .replace(has_nan.clone(), all.narrow(axis, len - 1, 1))
        };
        sorted(input, axis, false)
            .into_iter()
            .map(|all| keep_or_squeeze(call, pick(all), &[axis]))
            .collect()
    }),
    tensors("kthvalue", "self k dim keepdim", |call| {
        let (axis, place) =
            (call.input().axis(call.or("dim", -1)), call.get::<usize>("k").saturating_sub(1));
        let pick = |all: Value| keep_or_squeeze(call, all.narrow(axis, place, 1), &[axis]);
        sorted(call.input(), axis, false).into_iter().map(pick).collect()
    }),
    tensor("isin", "elements test_elements test_element assume_unique invert", |call| {
        let (elements, name) =
            (call.input(), if call.has("test_element") { "test_element" } else { "test_elements" });
        let axis = elements.rank();
        let is_in = elements
            .unsqueeze(axis)
            .equal(call.tensor(name).flatten())
            .any(&[axis])
            .squeeze(&[axis]);
        if call.or("invert", false) { !is_in } else { is_in }
    }),
];

fn sort(call: &Call) -> Vec<Value> {
    let input = call.input();
    let axis = input.axis(call.or("dim", -1));
    sorted(input, axis, call.or("descending", false))
}

/// Gives the sorted values and the places that they came from.
pub fn sorted(input: Value, axis: usize, descending: bool) -> Vec<Value> {
    by_rows(input, axis, |rows| match rows.kind() {
        Kind::Float => sort_with_indices(rows.ranked::<2, Float>(), 1, descending).1.into(),
        _ => sort_with_indices(rows.ranked::<2, Int>(), 1, descending).1.into(),
    })
}

/// `choose` takes the input as a matrix with `axis` last, and gives places in each row.
fn by_rows(input: Value, axis: usize, choose: impl FnOnce(Value) -> Value) -> Vec<Value> {
    let (last, len) = (input.rank() - 1, input.shape()[axis]);
    let moved = input.clone().detach().numeric().transpose(axis, last);
    let places = choose(moved.clone().reshape(&[input.len() / len, len])).in_standard_type();
    let shape = moved.shape_with(last, places.shape()[1]);
    let places = places.reshape(&shape).transpose(axis, last);
    vec![input.gather(axis, places.clone()), places]
}

fn count_below(values: Value, bounds: Value, includes_equal: bool) -> Value {
    let axis = values.rank();
    let values = values.unsqueeze(axis);
    let is_above = if includes_equal { values.less(bounds) } else { values.less_or_equal(bounds) };
    (!is_above).sum(&[axis]).squeeze(&[axis])
}
