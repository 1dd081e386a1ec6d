//! Reading and writing elements at indices that tensors hold.

use burn::tensor::{Bool, IndexingUpdateOp};

use super::arithmetic::{floor_divide, times};
use super::rearranging::{along_or_flat, broadcast};
use super::{Call, Operation, tensor, tensors};
use crate::value::{Kind, Value, broadcast_shapes, require};

use IndexingUpdateOp::{Add, Assign};

pub const OPERATIONS: &[Operation] = &[
    tensor("embedding", "weight indices padding_idx sparse", embedding),
    tensor("index _unsafe_index", "self indices", |call| {
        let indexed = Indexed::of(call);
        indexed.flattened(call.input()).select(indexed.axis, indexed.places)
    }),
    tensor("index_put _unsafe_index_put", "self indices values accumulate", index_put),
    tensor("index_select", "self dim index", |call| {
        let (input, axis) = along_or_flat(call);
        input.select(axis, call.tensor("index").flatten())
    }),
    tensor("index_add", "self dim index source alpha", |call| {
        update_rows(call, times(call.tensor("source"), call, "alpha"), Add)
    }),
    tensor("index_copy", "self dim index source", |call| {
        update_rows(call, call.tensor("source"), Assign)
    }),
    tensor("index_fill", "self dim index value", |call| {
        update_rows(call, call.tensor("value"), Assign)
    }),
    tensor("gather", "self dim index", |call| {
        let ((input, axis), index) = (along_or_flat(call), call.tensor("index"));
        cropped(input, index.shape(), Some(axis)).gather(axis, index)
    }),
    tensor("take_along_dim", "self indices dim", |call| {
        let ((input, axis), mut index) = (along_or_flat(call), call.tensor("indices"));
        if !call.has("dim") {
            index = index.flatten();
        }
        let mut shape = broadcast_shapes(&input.shape_with(axis, 1), index.shape());
        let index = from_start(index, input.shape()[axis]).expand(&shape);
        shape[axis] = input.shape()[axis];
        input.expand(&shape).gather(axis, index)
    }),
    tensor("scatter", "self dim index src value", |call| {
        scatter(call, call.input(), source(call), Assign)
    }),
    tensor("scatter_add", "self dim index src", |call| {
        scatter(call, call.input(), source(call), Add)
    }),
    tensor("scatter_reduce", "self dim index src reduce include_self", scatter_reduce),
    tensor("one_hot", "self num_classes", |call| {
        let (labels, classes) = (call.input(), Value::arange(call.get("num_classes"), call.device));
        // Taking each label's class checks that there is one.
        let labels = classes.clone().select(0, labels);
        labels.clone().unsqueeze(labels.rank()).equal(classes)
    }),
    tensor("masked_scatter", "self mask source", |call| {
        let mask = broadcast(vec![call.tensor("mask"), call.input()]).remove(0);
        let places = (mask.clone().flatten().cumsum(0) - 1).at_least(0).reshape(mask.shape());
        call.input().replace(mask, call.tensor("source").flatten().select(0, places))
    }),
    tensor("masked_select", "self mask", |call| {
        let mut pair = broadcast(vec![call.input(), call.tensor("mask")]);
        let places = nonzero(pair.remove(1).flatten()).remove(0);
        pair.remove(0).flatten().select(0, places)
    }),
    tensor("nonzero argwhere", "self", |call| {
        let columns = nonzero(call.input());
        match columns[0].is_empty() {
            true => Value::empty(vec![0, columns.len()], Kind::Int),
            false => Value::stack(columns, 1),
        }
    }),
    tensors("nonzero_numpy", "self condition", |call| nonzero(call.input())),
    tensor("take", "self index", |call| {
        call.input().flatten().select(0, from_start(call.tensor("index"), call.input().len()))
    }),
    // Its other results are only for its backward pass.
    tensors(
        "embedding_bag",
        "weight indices offsets scale_grad_by_freq mode sparse per_sample_weights include_last_offset",
        |call| vec![embedding_bag(call)],
    ),
];

fn embedding(call: &Call) -> Value {
    let indices = call.tensor("indices");
    let rows = call.tensor("weight").select(0, indices.clone());
    match call.or("padding_idx", -1) {
        padding @ 0.. if rows.is_tracked() => {
            let is_padding = indices.equal(padding).unsqueeze(indices.rank());
            rows.clone().replace(is_padding, rows.detach())
        }
        _ => rows,
    }
}

/// The places of the true elements along each axis. It waits for the device.
fn nonzero(mask: Value) -> Vec<Value> {
    let shape = mask.shape().to_vec();
    let mut places = Value::from(mask.cast(Kind::Bool).flatten().ranked::<1, Bool>().argwhere());
    places = places.in_standard_type().flatten();
    let mut columns = Vec::new();
    for &len in shape.iter().rev() {
        columns.insert(0, places.clone().remainder(len as i64));
        places = places.quotient(len as i64);
    }
    columns
}

/// A negative index counts from the end.
fn from_start(index: Value, len: usize) -> Value {
    index.clone().replace(index.less(0), index + len as i64)
}

/// NumPy's advanced indexing, as one index into the indexed axes once those are joined.
struct Indexed {
    /// The order that puts the indexed axes side by side.
    order: Vec<usize>,
    /// Where the joined axis is, and how many it joins.
    axis: usize,
    count: usize,
    places: Value,
}

impl Indexed {
    fn of(call: &Call) -> Self {
        let mut indices = Vec::new();
        for index in call.get::<Vec<Option<Value>>>("indices") {
            match index {
                Some(mask) if mask.kind() == Kind::Bool => {
                    indices.extend(nonzero(mask).into_iter().map(Some))
                }
                index => indices.push(index),
            }
        }
        let input = call.input();
        let shape = input.shape();
        let (axes, indices): (Vec<usize>, Vec<_>) =
            (0..).zip(indices).filter_map(|(axis, index)| Some((axis, index?))).unzip();
        require!(
            axes.last().is_some_and(|&last| last < shape.len()),
            "its indices don't fit {shape:?}"
        );
        // The result has the indices' axes first, unless the indexed axes are neighbours.
        let axis = if axes[axes.len() - 1] - axes[0] < axes.len() { axes[0] } else { 0 };
        let mut order: Vec<_> = (0..shape.len()).filter(|own| !axes.contains(own)).collect();
        order.splice(axis..axis, axes.iter().copied());

        let mut indices = axes.iter().zip(indices).map(|(&own, index)| (shape[own], index));
        let (len, first) = indices.next().expect("an axis is indexed");
        let mut places = if first.is_empty() { first } else { from_start(first, len) };
        for (len, index) in indices {
            if index.is_empty() || places.is_empty() {
                places = places + index;
                continue;
            }
            // An index beyond its own axis must not land in the next row, so it is moved beyond all.
            let index = from_start(index, len);
            let is_outside = index.less(0).or(index.greater_or_equal(len as i64));
            places = (places * len as i64 + index).replace(is_outside, input.len() as i64);
        }
        Self { order, axis, count: axes.len(), places }
    }

    fn flattened(&self, input: Value) -> Value {
        let moved = input.permute(&self.order);
        let mut shape = moved.shape().to_vec();
        let joined = shape.drain(self.axis..self.axis + self.count).product();
        shape.insert(self.axis, joined);
        moved.reshape(&shape)
    }
}

fn index_put(call: &Call) -> Value {
    let (input, values, accumulates) =
        (call.input(), call.tensor("values"), call.or("accumulate", false));
    // `x[mask] = number` needs no list of places, which would have to be read on the host.
    if let [skipped @ .., Some(mask)] = &call.get::<Vec<Option<Value>>>("indices")[..]
        && skipped.iter().all(Option::is_none)
        && (mask.kind(), values.len(), accumulates) == (Kind::Bool, 1, false)
    {
        let after = vec![1; input.rank().saturating_sub(skipped.len() + mask.rank())];
        let mask = mask.clone().reshape(&[mask.shape(), &after].concat());
        return input.replace(mask, values.reshape(&[]));
    }
    let indexed = Indexed::of(call);
    let moved: Vec<_> = indexed.order.iter().map(|&axis| input.shape()[axis]).collect();
    let rank = input.rank() - indexed.count + indexed.places.rank();
    let values = values.clone().squeeze(&Vec::from_iter(0..values.rank().saturating_sub(rank)));
    let update = if accumulates { Add } else { Assign };
    let updated =
        indexed.flattened(input).update_selected((indexed.axis, indexed.places), values, update);
    updated.reshape(&moved).unpermute(&indexed.order)
}

fn update_rows(call: &Call, values: Value, update: IndexingUpdateOp) -> Value {
    let (input, axis) = along_or_flat(call);
    let index = from_start(call.tensor("index").flatten(), input.shape()[axis]);
    input.update_selected((axis, index), values, update)
}

/// PyTorch lets an index be shorter than the tensors beside it, along any axis.
fn cropped(mut value: Value, shape: &[usize], except: Option<usize>) -> Value {
    for axis in (0..value.rank()).filter(|&axis| Some(axis) != except) {
        value = value.narrow(axis, 0, shape[axis]);
    }
    value
}

fn source(call: &Call) -> Value {
    match call.optional("src") {
        Some(source) => cropped(source, call.tensor("index").shape(), None),
        None => call.tensor("value"),
    }
}

fn scatter(call: &Call, target: Value, source: Value, update: IndexingUpdateOp) -> Value {
    let (index, axis) = (call.tensor("index"), target.axis(call.get("dim")));
    let shorter =
        (0..target.rank()).find(|&own| own != axis && index.shape()[own] < target.shape()[own]);
    match shorter {
        _ if index.is_empty() => target,
        None => target.scatter((axis, index), source, update),
        Some(own) => {
            let part = target.clone().narrow(own, 0, index.shape()[own]);
            target.assign_slice(own, 0, 1, scatter(call, part, source, update))
        }
    }
}

fn scatter_reduce(call: &Call) -> Value {
    let (input, source, reduction) = (call.input(), source(call), call.get::<String>("reduce"));
    let includes_self = call.or("include_self", true);
    let count = |source: Value| scatter(call, input.full_like(0), source, Add);
    let counts = count(call.full(&[], 1));
    let starting_from = |neutral: f64| match includes_self {
        true => input.clone(),
        false => input.clone().replace(counts.greater(0), call.full(&[], neutral)),
    };
    let (neutral, update) = match reduction.as_str() {
        "sum" => return scatter(call, starting_from(0.0), source, Add),
        "mean" => {
            let sums = scatter(call, starting_from(0.0), source, Add);
            let counts = (counts + i64::from(includes_self)).at_least(1);
            return match call.kind {
                Kind::Float => sums / counts,
                _ => floor_divide(sums, counts.into()),
            };
        }
        "prod" => return scatter(call, starting_from(1.0), source, IndexingUpdateOp::Mul),
        "amax" => (f64::NEG_INFINITY, IndexingUpdateOp::Max),
        _ => (f64::INFINITY, IndexingUpdateOp::Min),
    };
    let start = starting_from(neutral);
    let extremes = scatter(call, start.clone().detach(), source.clone().detach(), update);
    if !start.is_tracked() && !source.is_tracked() {
        return extremes;
    }
    // The values that equal an extreme share its gradient, so it is taken again as their mean.
    let (index, axis) = (call.tensor("index"), start.axis(call.get("dim")));
    let hits =
        source.equal(cropped(extremes.clone(), index.shape(), Some(axis)).gather(axis, index));
    let stays = start.equal(extremes);
    let sums =
        scatter(call, start.replace(!stays.clone(), 0.0), source.replace(!hits.clone(), 0.0), Add);
    sums / scatter(call, stays.float(), hits.float(), Add)
}

fn embedding_bag(call: &Call) -> Value {
    let (mode, indices, offsets) =
        (call.or("mode", 0_i64), call.tensor("indices"), call.tensor("offsets"));
    require!(
        mode < 2 && !call.or("scale_grad_by_freq", false),
        "Nilas has only the plain modes sum and mean"
    );
    let mut rows = call.tensor("weight").select(0, indices.clone());
    if let Some(weights) = call.optional::<Value>("per_sample_weights") {
        rows = rows * weights.unsqueeze(1);
    }
    // Counting the bags that have started by each place gives the place's bag.
    let starts = Value::full(&[indices.len() + 1], 0.into(), Kind::Int, call.device);
    let starts = starts.update_selected((0, offsets.clone()), offsets.full_like(1), Add);
    let bags = starts.cumsum(0).narrow(0, 0, indices.len()) - 1;
    let sum = |rows: Value| {
        let sums = call.full(&rows.shape_with(0, offsets.len()), 0).update_selected(
            (0, bags.clone()),
            rows,
            Add,
        );
        sums.narrow(0, 0, offsets.len() - usize::from(call.or("include_last_offset", false)))
    };
    if mode == 0 {
        sum(rows)
    } else {
        sum(rows) / sum(call.full(&[indices.len(), 1], 1)).at_least(1.0)
    }
}
