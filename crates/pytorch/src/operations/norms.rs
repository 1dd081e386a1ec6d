//! Normalization layers.

use burn::backend::Dispatch;
use burn::backend::ops::ModuleOps;
use burn::module::ParamId;
use burn::tensor::FloatDType;
use nilas_core::internal::{pool_statistics, pools_statistics, raise};
use nilas_kernels::{compute_dtype, cpu};

use super::{Call, Operation, on_cpu, tensor, tensors};
use crate::value::{Kind, Value, require};

const BATCH: &str = "input weight bias running_mean running_var training momentum eps";

pub const OPERATIONS: &[Operation] = &[
    tensor("layer_norm", "input normalized_shape weight bias eps", layer_norm),
    tensor("rms_norm", "input normalized_shape weight eps", |call| {
        let input = call.input();
        let least =
            if compute_dtype() == FloatDType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let squares = input.clone().square().mean(&last_axes(call));
        let output = input / (squares + call.or("eps", least)).sqrt();
        call.optional::<Value>("weight").into_iter().fold(output, |output, weight| output * weight)
    }),
    tensor("group_norm", "input num_groups weight bias eps", |call| {
        group_norm(call, call.get("num_groups"))
    }),
    // These two give the output, and then the new running mean and variance if they update those.
    tensors("batch_norm _native_batch_norm_legit_no_training", BATCH, batch_norm),
    tensors(
        "instance_norm",
        "input weight bias running_mean running_var use_input_stats momentum eps",
        instance_norm,
    ),
    // It has the batch's statistics before the running ones, and only its backward pass uses them.
    tensors("_native_batch_norm_legit_functional", BATCH, |call| {
        let mut results = batch_norm(call);
        results.splice(1..1, [(); 2].map(|()| Value::empty(vec![0], Kind::Float)));
        results
    }),
    tensor("_weight_norm", "v g dim", |call| {
        let direction = call.tensor("v");
        let kept =
            Some(call.or("dim", 0)).filter(|&axis| axis != -1).map(|axis| direction.axis(axis));
        let axes: Vec<_> = (0..direction.rank()).filter(|&axis| Some(axis) != kept).collect();
        direction.clone() * (call.tensor("g") / direction.norm(&axes))
    }),
];

fn last_axes(call: &Call) -> Vec<usize> {
    let (input, lens) = (call.input(), call.get::<Vec<usize>>("normalized_shape"));
    require!(input.shape().ends_with(&lens), "{:?} doesn't end in {lens:?}", input.shape());
    (input.rank() - lens.len()..input.rank()).collect()
}

/// A layer's weight or bias as a row. One that it lacks is filled with `neutral`.
fn row(call: &Call, name: &str, len: usize, neutral: f64) -> Value {
    call.optional::<Value>(name).unwrap_or_else(|| call.full(&[len], neutral)).reshape(&[len])
}

fn layer_norm(call: &Call) -> Value {
    let (input, axes, epsilon) = (call.input(), last_axes(call), call.or("eps", 1e-5));
    let (shape, len) = (input.shape().to_vec(), input.count(&axes));
    let input = input.reshape(&[&shape[..shape.len() - axes.len()], &[len]].concat());
    let (weight, bias) = (row(call, "weight", len, 1.0), call.optional("bias").map(Value::flatten));
    let shift = bias.clone().map(Value::ranked);
    let tuned =
        cpu::layer_norm(&input.any_tensor(), &weight.clone().ranked(), shift.as_ref(), epsilon);
    let stock = || {
        Value::new(Dispatch::layer_norm(input.raw(), weight.raw(), bias.map(Value::raw), epsilon))
    };
    on_cpu(tuned).unwrap_or_else(stock).reshape(&shape)
}

/// Gives the normalized input, and the mean and the biased variance of each sample's groups.
fn normalize_groups(call: &Call, groups: usize) -> [Value; 3] {
    let input = call.input();
    let shape = input.shape().to_vec();
    let grouped = input.clone().reshape(&[shape[0], groups, input.len() / (shape[0] * groups)]);
    let mean = grouped.clone().mean(&[2]);
    let centred = grouped - &mean;
    let variance = centred.clone().square().mean(&[2]);
    let mut output = (centred / (variance.clone() + call.or("eps", 1e-5)).sqrt()).reshape(&shape);
    if let Some(weight) = call.optional::<Value>("weight") {
        output = output * weight.along_axis(1, shape.len());
    }
    if let Some(bias) = call.optional::<Value>("bias") {
        output = output + bias.along_axis(1, shape.len());
    }
    [output, mean, variance]
}

fn group_norm(call: &Call, groups: usize) -> Value {
    let input = call.input();
    let stock = || {
        let [output, ..] = normalize_groups(call, groups);
        output
    };
    let [weight, bias] = affine(call).map(Value::ranked);
    on_cpu(cpu::group_norm(&input.any_tensor(), [&weight, &bias], groups, call.or("eps", 1e-5)))
        .unwrap_or_else(stock)
}

/// The weight and the bias of each channel.
fn affine(call: &Call) -> [Value; 2] {
    [("weight", 1.0), ("bias", 0.0)]
        .map(|(name, neutral)| row(call, name, call.input().shape()[1], neutral))
}

fn batch_norm(call: &Call) -> Vec<Value> {
    let (input, epsilon) = (call.input(), call.get("eps"));
    let channels = input.shape()[1];
    let [weight, bias] = affine(call);
    if !call.or("training", false) {
        let [mean, variance] = ["running_mean", "running_var"].map(|name| call.tensor(name).raw());
        return vec![Value::new(Dispatch::batch_norm(
            input.raw(),
            weight.raw(),
            bias.raw(),
            mean,
            variance,
            epsilon,
        ))];
    }
    let count = input.len() / channels;
    if pools_statistics() {
        return over_all_ranks(call, [weight, bias], count);
    }
    require!(
        count > 1,
        "it needs more than one value for each channel in training, and got {:?}",
        input.shape()
    );
    let affine = [&weight.clone().ranked(), &bias.clone().ranked()];
    let (output, statistics) = match cpu::batch_norm(&input.any_tensor(), affine, epsilon) {
        Some(tuned) => {
            let (output, statistics) = tuned.unwrap_or_else(|error| raise(error.into()));
            (Value::from_any(output), statistics.map(|data| Value::from_data(data, call.device)))
        }
        None => {
            let stock = Dispatch::batch_norm_train(input.raw(), weight.raw(), bias.raw(), epsilon);
            (Value::new(stock.output), [stock.mean, stock.variance].map(Value::new))
        }
    };
    with_running_statistics(call, output, statistics, count)
}

/// BatchNorm under `sync_batchnorm`. Every rank runs the same graph, so the layer needs no identity.
fn over_all_ranks(call: &Call, [weight, bias]: [Value; 2], count: usize) -> Vec<Value> {
    let input = call.input();
    let (rank, axes) = (input.rank(), Vec::from_iter((0..input.rank()).filter(|&axis| axis != 1)));
    let mean = input.clone().mean(&axes);
    let variance = (input.clone() - &mean).square().mean(&axes);
    let pooled = pool_statistics(
        ParamId::from(0),
        count,
        [mean, variance].map(|own| own.flatten().ranked()),
    );
    let (statistics, count) = pooled.unwrap_or_else(|error| raise(error));
    require!(count > 1, "it needs more than one value for each channel in training");
    let [mean, variance] = statistics.map(Value::from);
    let gain = weight / (variance.clone() + call.get::<f64>("eps")).sqrt();
    let output = (input - mean.clone().along_axis(1, rank)) * gain.along_axis(1, rank)
        + bias.along_axis(1, rank);
    with_running_statistics(call, output, [mean, variance], count)
}

fn instance_norm(call: &Call) -> Vec<Value> {
    if !call.get::<bool>("use_input_stats") {
        return batch_norm(call);
    }
    let input = call.input();
    if !call.has("running_mean") {
        return vec![group_norm(call, input.shape()[1])];
    }
    let [output, mean, variance] = normalize_groups(call, input.shape()[1]);
    let count = input.len() / mean.len();
    with_running_statistics(
        call,
        output,
        [mean, variance].map(|own| own.detach().mean(&[0])),
        count,
    )
}

/// The running variance is unbiased, while the one that normalizes isn't.
fn with_running_statistics(
    call: &Call,
    output: Value,
    [mean, variance]: [Value; 2],
    count: usize,
) -> Vec<Value> {
    let momentum: f64 = call.get("momentum");
    let unbiased = count as f64 / (count as f64 - 1.0);
    let update = |(name, latest, factor): (&str, Value, f64)| {
        Some(
            call.optional::<Value>(name)? * (1.0 - momentum)
                + latest.detach().flatten() * (momentum * factor),
        )
    };
    let running = [("running_mean", mean, 1.0), ("running_var", variance, unbiased)];
    [output].into_iter().chain(running.into_iter().filter_map(update)).collect()
}
