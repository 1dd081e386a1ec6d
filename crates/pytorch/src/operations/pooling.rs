//! Pooling in one to three dimensions.
//!
//! A maximum or a mean over a box can be taken one axis after another. So each case comes down to
//! Burn's pooling in two dimensions.

use burn::backend::Dispatch;
use burn::backend::ops::ModuleOps;
use burn::tensor::{IndexingUpdateOp, IntDType};
use nilas_kernels::cpu::{self, Window};

use super::{Call, Operation, on_cpu, tensor, tensors};
use crate::value::{Value, require};

const MAX: &str = "self kernel_size stride padding dilation ceil_mode";
const MEAN: &str = "self kernel_size stride padding ceil_mode count_include_pad";

pub const OPERATIONS: &[Operation] = &[
    tensor("max_pool1d", MAX, |call| pool::<1>(call, max_pool)),
    tensor("max_pool2d", MAX, |call| pool::<2>(call, max_pool)),
    tensor("max_pool3d", MAX, |call| pool::<3>(call, max_pool)),
    tensor("avg_pool1d", MEAN, |call| pool::<1>(call, mean_pool)),
    tensor("avg_pool2d", MEAN, |call| pool::<2>(call, mean_pool)),
    tensor("avg_pool3d", MEAN, |call| pool::<3>(call, mean_pool)),
    tensor("adaptive_avg_pool1d", "self output_size", adaptive_mean::<1>),
    tensor("adaptive_avg_pool2d _adaptive_avg_pool2d", "self output_size", adaptive_mean::<2>),
    tensor("adaptive_avg_pool3d _adaptive_avg_pool3d", "self output_size", adaptive_mean::<3>),
    // Their second result, the places of the maxima, isn't given.
    tensors("adaptive_max_pool1d", "self output_size", adaptive_max::<1>),
    tensors("adaptive_max_pool2d", "self output_size", adaptive_max::<2>),
    tensors("adaptive_max_pool3d", "self output_size", adaptive_max::<3>),
    tensors("max_pool2d_with_indices", MAX, |call| {
        let places = pool::<2>(call, |call, input, [kernel, stride, padding, dilation]| {
            let ceil_mode = call.or("ceil_mode", false);
            Value::new(
                Dispatch::max_pool2d_with_indices(
                    input.detach().raw(),
                    kernel,
                    stride,
                    padding,
                    dilation,
                    ceil_mode,
                    IntDType::I64,
                )
                .indices,
            )
        });
        vec![pool::<2>(call, max_pool), places]
    }),
    tensor("max_unpool2d", "self indices output_size", |call| {
        let (input, [rows, columns]) = (call.input(), call.per_axis("output_size", [1; 2]));
        let planes = &input.shape()[..input.axis(-2)];
        let count = planes.iter().product();
        let [values, places] = ["self", "indices"]
            .map(|name| call.tensor(name).reshape(&[count, input.len() / count]));
        let flat = call.full(&[count, rows.saturating_mul(columns)], 0).scatter(
            (1, places),
            values,
            IndexingUpdateOp::Assign,
        );
        flat.reshape(&[planes, &[rows, columns]].concat())
    }),
];

/// The kernel, the stride, the padding and the dilation, for the two last of four axes.
type Settings = [[usize; 2]; 4];

/// Calls `layer` on four axes, of which the last two are pooled. It is told which of the `N` spatial
/// axes those are, with `None` for one that it must leave alone.
fn by_planes<const N: usize>(
    input: Value,
    layer: impl Fn(Value, [Option<usize>; 2]) -> Value,
) -> Value {
    require!(input.rank() > N, "it can't pool {N} axes of {:?}", input.shape());
    let (leading, spatial) = input.shape().split_at(input.rank() - N);
    let (leading, channels) = (leading.to_vec(), leading[leading.len() - 1]);
    let samples = leading.iter().product::<usize>() / channels;
    let restore = |output: Value, spatial: &[usize]| output.reshape(&[&leading, spatial].concat());
    match *spatial {
        [len] => {
            let output = layer(input.reshape(&[samples, channels, 1, len]), [None, Some(0)]);
            restore(output.clone(), &output.shape()[3..])
        }
        [rows, columns] => {
            let output =
                layer(input.reshape(&[samples, channels, rows, columns]), [Some(0), Some(1)]);
            restore(output.clone(), &output.shape()[2..])
        }
        _ => {
            let (frames, rows, columns) = (spatial[0], spatial[1], spatial[2]);
            let planes = layer(
                input.reshape(&[samples, channels * frames, rows, columns]),
                [Some(1), Some(2)],
            );
            let (rows, columns) = (planes.shape()[2], planes.shape()[3]);
            let output = layer(
                planes.reshape(&[samples, channels, frames, rows * columns]),
                [Some(0), None],
            );
            restore(output.clone(), &[output.shape()[2], rows, columns])
        }
    }
}

fn pool<const N: usize>(call: &Call, layer: fn(&Call, Value, Settings) -> Value) -> Value {
    let kernel = call.per_axis("kernel_size", [1; N]);
    let settings = [
        (kernel, 1),
        (call.per_axis("stride", kernel), 1),
        (call.per_axis("padding", [0; N]), 0),
        (call.per_axis("dilation", [1; N]), 1),
    ];
    by_planes::<N>(call.input(), |input, axes| {
        let for_axes = |(each, neutral): ([usize; N], usize)| {
            axes.map(|axis| axis.map_or(neutral, |axis| each[axis]))
        };
        layer(call, input, settings.map(for_axes))
    })
}

fn max_pool(call: &Call, input: Value, [kernel, stride, padding, dilation]: Settings) -> Value {
    let ceil_mode = call.or("ceil_mode", false);
    let window = Window { stride, dilation, padding: padding.map(|each| (each, each)) };
    let tuned =
        (!ceil_mode).then(|| on_cpu(cpu::max_pool2d(&input.clone().ranked(), kernel, window)));
    tuned.flatten().unwrap_or_else(|| {
        Value::new(Dispatch::max_pool2d(input.raw(), kernel, stride, padding, dilation, ceil_mode))
    })
}

fn mean_pool(call: &Call, input: Value, [kernel, stride, padding, _]: Settings) -> Value {
    let (counts_padding, ceil_mode) =
        (call.or("count_include_pad", true), call.or("ceil_mode", false));
    Value::new(Dispatch::avg_pool2d(
        input.raw(),
        kernel,
        stride,
        padding,
        counts_padding,
        ceil_mode,
    ))
}

fn adaptive_mean<const N: usize>(call: &Call) -> Value {
    let (input, size) = (call.input(), call.per_axis("output_size", [1; N]));
    if size == [1; N] {
        let axes: Vec<_> = (-(N as i64)..0).map(|axis| input.axis(axis)).collect();
        return input.mean(&axes);
    }
    by_planes::<N>(input, |input, axes| {
        let size = [0, 1].map(|side| axes[side].map_or(input.shape()[2 + side], |axis| size[axis]));
        Value::new(Dispatch::adaptive_avg_pool2d(input.raw(), size))
    })
}

/// It starts with the last axis, so that the first of equal maxima gets the gradient, as in PyTorch.
fn adaptive_max<const N: usize>(call: &Call) -> Vec<Value> {
    let mut value = call.input();
    for (axis, count) in
        (0..value.rank()).rev().zip(call.per_axis("output_size", [1; N]).into_iter().rev())
    {
        let len = value.shape()[axis];
        let of_window = |place: usize| {
            let start = place * len / count;
            let window =
                value.clone().narrow(axis, start, ((place + 1) * len).div_ceil(count) - start);
            window.clone().gather(axis, window.argmax(axis))
        };
        value = Value::cat((0..count).map(of_window).collect(), axis);
    }
    vec![value]
}
