//! Operations whose results share their argument's memory in PyTorch.
//!
//! Each gives a description, which tells both how to read the view and how to write through it.

use burn::tensor::IndexingUpdateOp;

use super::{Body, Call, Operation};
use crate::value::{Value, require};

const fn views(
    names: &'static str,
    arguments: &'static str,
    body: fn(&Call) -> Vec<View>,
) -> Operation {
    Operation { names, arguments, body: Body::Views(body) }
}

pub const OPERATIONS: &[Operation] = &[
    views("alias", "self", |call| vec![View::Reshape(call.input().shape().to_vec())]),
    views("detach", "self", |_| vec![View::Detach]),
    views("view _unsafe_view", "self size", |call| {
        vec![reshape(call, &call.get::<Vec<_>>("size"))]
    }),
    views("reshape", "self shape", |call| vec![reshape(call, &call.get::<Vec<_>>("shape"))]),
    views("view_as reshape_as", "self other", |call| {
        vec![View::Reshape(call.tensor("other").shape().to_vec())]
    }),
    views("flatten ravel", "self start_dim end_dim", |call| {
        let input = call.input().with_rank(1);
        let (start, end) =
            (input.axis(call.or("start_dim", 0)), input.axis(call.or("end_dim", -1)));
        let shape = input.shape();
        let joined = shape[start..=end].iter().product();
        vec![View::Reshape([&shape[..start], &[joined], &shape[end + 1..]].concat())]
    }),
    views("unflatten", "self dim sizes", |call| {
        let input = call.input();
        let (axis, shape) = (input.axis(call.get("dim")), input.shape());
        let parts = infer(&call.get::<Vec<_>>("sizes"), shape[axis]);
        vec![View::Reshape([&shape[..axis], &parts, &shape[axis + 1..]].concat())]
    }),
    views("unsqueeze", "self dim", |call| {
        let mut shape = call.input().shape().to_vec();
        shape.insert(Value::axis_among(call.get("dim"), shape.len() + 1), 1);
        vec![View::Reshape(shape)]
    }),
    views("squeeze", "self dim", |call| {
        let input = call.input();
        let (axes, shape) = (call.axes("dim", &input), input.shape());
        let kept = (0..shape.len()).filter(|axis| shape[*axis] != 1 || !axes.contains(axis));
        vec![View::Reshape(kept.map(|axis| shape[axis]).collect())]
    }),
    views("permute", "self dims", |call| vec![View::Permute(call.axes("dims", &call.input()))]),
    views("transpose swapdims", "self dim0 dim1", |call| {
        vec![transpose(call, call.get("dim0"), call.get("dim1"))]
    }),
    views("swapaxes", "self axis0 axis1", |call| {
        vec![transpose(call, call.get("axis0"), call.get("axis1"))]
    }),
    views("mT mH adjoint", "self", |call| vec![transpose(call, -2, -1)]),
    views("t numpy_T matrix_H", "self", |call| {
        vec![View::Permute((0..call.input().rank()).rev().collect())]
    }),
    views("movedim moveaxis", "self source destination", move_axes),
    views("expand broadcast_to", "self size", expand),
    views("expand_as", "self other", |call| {
        vec![View::Expand(call.tensor("other").shape().to_vec())]
    }),
    views("slice", "self dim start end step", |call| vec![slice(call)]),
    views("narrow", "self dim start length", |call| {
        let (axis, len) = axis_and_len(call);
        vec![part(axis, position(call.get("start"), len), call.get("length"))]
    }),
    views("select", "self dim index", |call| vec![select(call)]),
    views("unbind", "self dim", |call| {
        let (axis, len) = axis_and_len(call);
        (0..len).map(|index| View::Select { axis, index }).collect()
    }),
    views("split split_with_sizes unsafe_split", "self split_size split_sizes dim", |call| {
        match call.optional::<Vec<usize>>("split_sizes") {
            Some(lens) => split(call, lens),
            None => split_evenly(call, call.get("split_size")),
        }
    }),
    views("chunk unsafe_chunk", "self chunks dim", |call| {
        split_evenly(call, axis_and_len(call).1.div_ceil(call.get("chunks")))
    }),
    views("tensor_split", "self sections indices dim", tensor_split),
    views("unfold", "self dimension size step", |call| {
        let axis = call.input().axis(call.get("dimension"));
        vec![View::Unfold { axis, size: call.get("size"), step: call.get("step") }]
    }),
    views("diagonal", "self offset dim1 dim2", |call| {
        let axes = [call.or("dim1", 0), call.or("dim2", 1)].map(|axis| call.input().axis(axis));
        vec![View::Diagonal { axes, offset: call.or("offset", 0) }]
    }),
    super::tensor("slice_scatter", "self src dim start end step", |call| {
        slice(call).write(call.input(), call.tensor("src"))
    }),
    super::tensor("select_scatter", "self src dim index", |call| {
        select(call).write(call.input(), call.tensor("src"))
    }),
    super::tensor("diag", "self diagonal", |call| match (call.input(), call.or("diagonal", 0)) {
        (row, offset) if row.rank() == 1 => on_diagonal(row, [0, 1], offset),
        (matrix, offset) => diagonal(matrix, [0, 1], offset),
    }),
    super::tensor("diag_embed", "self offset dim1 dim2", |call| {
        let axes = [call.or("dim1", -2), call.or("dim2", -1)]
            .map(|axis| Value::axis_among(axis, call.input().rank() + 1));
        on_diagonal(call.input(), axes, call.or("offset", 0))
    }),
    super::tensor("trace", "self", |call| diagonal(call.input(), [0, 1], 0).total()),
    super::tensor("fill_diagonal", "self fill_value", |call| {
        require!(call.input().rank() == 2, "Nilas takes only a matrix");
        View::Diagonal { axes: [0, 1], offset: 0 }.write(call.input(), call.tensor("fill_value"))
    }),
];

#[derive(Clone, Debug)]
pub enum View {
    Detach,
    Reshape(Vec<usize>),
    Permute(Vec<usize>),
    Expand(Vec<usize>),
    Slice { axis: usize, start: usize, len: usize, step: usize },
    Select { axis: usize, index: usize },
    Unfold { axis: usize, size: usize, step: usize },
    Diagonal { axes: [usize; 2], offset: i64 },
}

impl View {
    pub fn read(&self, base: Value) -> Value {
        match *self {
            Self::Detach => base.detach(),
            Self::Reshape(ref shape) => base.reshape(shape),
            Self::Permute(ref axes) => base.permute(axes),
            Self::Expand(ref shape) => base.expand(shape),
            Self::Slice { axis, start, len, step } => base.slice(axis, start, len, step),
            Self::Select { axis, index } => base.narrow(axis, index, 1).squeeze(&[axis]),
            Self::Unfold { axis, size, step } => unfold(base, axis, size, step),
            Self::Diagonal { axes, offset } => diagonal(base, axes, offset),
        }
    }

    /// Gives `base` as it is once the view has been set to `value`.
    pub fn write(&self, base: Value, value: Value) -> Value {
        match *self {
            Self::Detach => base.overwritten_without_autodiff(value),
            Self::Reshape(_) | Self::Expand(_) => value.reshape(base.shape()),
            Self::Permute(ref axes) => value.unpermute(axes),
            Self::Slice { axis, start, step, .. } => base.assign_slice(axis, start, step, value),
            Self::Select { axis, index } => {
                base.assign_slice(axis, index, 1, value.unsqueeze(axis))
            }
            Self::Unfold { .. } | Self::Diagonal { .. } => {
                let shape = base.shape().to_vec();
                let places = self.read(Value::arange(base.len(), &base.device()).reshape(&shape));
                base.flatten()
                    .update_selected((0, places), value, IndexingUpdateOp::Assign)
                    .reshape(&shape)
            }
        }
    }
}

impl Value {
    /// Takes the new values, and passes the gradient on as if nothing had been written.
    fn overwritten_without_autodiff(self, new: Self) -> Self {
        if !self.is_tracked() {
            return new.detach();
        }
        let finite = self.clone().replace(!self.abs().less(f64::INFINITY), 0.0);
        new.detach() + (finite.clone() - finite.detach())
    }
}

/// Replaces a length of -1 with the one that gives `total` elements.
fn infer(lens: &[i64], total: usize) -> Vec<usize> {
    let known = lens
        .iter()
        .filter(|&&len| len >= 0)
        .fold(1_usize, |all, &len| all.saturating_mul(len as usize));
    let rest = total.checked_div(known).unwrap_or(0);
    lens.iter().map(|&len| usize::try_from(len).unwrap_or(rest)).collect()
}

fn reshape(call: &Call, lens: &[i64]) -> View {
    View::Reshape(infer(lens, call.input().len()))
}

fn transpose(call: &Call, a: i64, b: i64) -> View {
    let input = call.input();
    let mut axes: Vec<_> = (0..input.rank()).collect();
    if !axes.is_empty() {
        axes.swap(input.axis(a), input.axis(b));
    }
    View::Permute(axes)
}

fn move_axes(call: &Call) -> Vec<View> {
    let input = call.input();
    let (sources, destinations) = (call.axes("source", &input), call.axes("destination", &input));
    let mut others = (0..input.rank()).filter(|axis| !sources.contains(axis));
    let source_of = |axis| match destinations.iter().position(|&own| own == axis) {
        Some(place) => sources.get(place).copied(),
        None => others.next(),
    };
    vec![View::Permute((0..input.rank()).filter_map(source_of).collect())]
}

fn expand(call: &Call) -> Vec<View> {
    let lens: Vec<i64> = call.get("size");
    let input = call.input().with_rank(lens.len());
    let len_or_own = |(&len, &own): (&i64, &usize)| usize::try_from(len).unwrap_or(own);
    vec![View::Expand(lens.iter().zip(input.shape()).map(len_or_own).collect())]
}

fn axis_and_len(call: &Call) -> (usize, usize) {
    let input = call.input();
    let axis = input.axis(call.or("dim", 0));
    (axis, input.shape()[axis])
}

/// A bound of a slice, which counts from the end if it is negative, and stops at either end.
fn position(bound: i64, len: usize) -> usize {
    let from_start = if bound < 0 { bound.saturating_add(len as i64) } else { bound };
    from_start.clamp(0, len as i64) as usize
}

fn part(axis: usize, start: usize, len: usize) -> View {
    View::Slice { axis, start, len, step: 1 }
}

fn slice(call: &Call) -> View {
    let (axis, len) = axis_and_len(call);
    let [start, end] =
        [call.or("start", 0), call.or("end", i64::MAX)].map(|bound| position(bound, len));
    let step = call.or("step", 1);
    View::Slice { axis, start, len: end.saturating_sub(start).div_ceil(step), step }
}

fn select(call: &Call) -> View {
    let ((axis, len), index) = (axis_and_len(call), call.get::<i64>("index"));
    require!(
        (-(len as i64)..len as i64).contains(&index),
        "index {index} is out of range for {len}"
    );
    View::Select { axis, index: position(index, len) }
}

fn split(call: &Call, lens: impl IntoIterator<Item = usize>) -> Vec<View> {
    let (axis, mut end) = (axis_and_len(call).0, 0);
    let next = |len| {
        end += len;
        part(axis, end - len, len)
    };
    lens.into_iter().map(next).collect()
}

fn split_evenly(call: &Call, each: usize) -> Vec<View> {
    let len = axis_and_len(call).1;
    split(call, (0..len).step_by(each).map(|start| each.min(len - start)))
}

fn tensor_split(call: &Call) -> Vec<View> {
    let (axis, len) = axis_and_len(call);
    if let Some(sections) = call.optional::<usize>("sections") {
        require!(sections <= len, "an axis of length {len} has no {sections} sections");
        return split(
            call,
            (0..sections).map(|place| len / sections + usize::from(place < len % sections)),
        );
    }
    let cuts = call.get::<Vec<i64>>("indices").into_iter().map(|cut| position(cut, len));
    let bounds: Vec<_> = [0].into_iter().chain(cuts).chain([len]).collect();
    bounds
        .array_windows()
        .map(|&[start, end]| part(axis, start, end.saturating_sub(start)))
        .collect()
}

fn unfold(base: Value, axis: usize, size: usize, step: usize) -> Value {
    let len = base.shape()[axis];
    require!(size <= len, "a window of {size} doesn't fit in {len}");
    let (count, device) = ((len - size) / step + 1, base.device());
    let windows = if size == step {
        let shape = [&base.shape()[..axis], &[count, size], &base.shape()[axis + 1..]].concat();
        base.narrow(axis, 0, count * size).reshape(&shape)
    } else {
        let starts = Value::arange(count, &device).unsqueeze(1) * step as i64;
        base.select(axis, starts + Value::arange(size, &device))
    };
    let axes = (0..windows.rank()).filter(|&own| own != axis + 1).chain([axis + 1]);
    windows.permute(&axes.collect::<Vec<_>>())
}

fn diagonal(base: Value, axes: [usize; 2], offset: i64) -> Value {
    let [rows, columns] = axes.map(|axis| base.shape()[axis]);
    let [row, column] = [offset.saturating_neg(), offset].map(|first| first.max(0) as usize);
    let len = rows.saturating_sub(row).min(columns.saturating_sub(column));
    let order: Vec<_> = (0..base.rank()).filter(|axis| !axes.contains(axis)).chain(axes).collect();
    let (last, matrices) = (order.len() - 2, base.permute(&order));
    let shape = [&matrices.shape()[..last], &[rows * columns]].concat();
    let start = if len == 0 { 0 } else { row * columns + column };
    matrices.reshape(&shape).slice(last, start, len, columns + 1)
}

/// Puts the last axis on a diagonal of matrices of zeros, which have these axes.
fn on_diagonal(values: Value, axes: [usize; 2], offset: i64) -> Value {
    let mut lens = values.shape().iter().copied();
    let side = lens.next_back().unwrap_or(1).saturating_add(offset.unsigned_abs() as usize);
    let len = |axis| if axes.contains(&axis) { side } else { lens.next().unwrap_or(1) };
    let shape: Vec<_> = (0..=values.rank()).map(len).collect();
    View::Diagonal { axes, offset }
        .write(Value::full(&shape, 0.into(), values.kind(), &values.device()), values)
}
