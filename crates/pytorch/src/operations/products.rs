//! Matrix products.

use burn::backend::Dispatch;
use burn::backend::ops::{FloatTensorOps, IntTensorOps, ModuleOps};
use nilas_core::internal::raise;
use nilas_kernels::cpu;

use super::arithmetic::times;
use super::{Call, Operation, on_cpu, tensor};
use crate::value::{Kind, Value, broadcast_shapes, require};

/// The name of an argument that Nilas adds to `linear`, if it holds that weight as Burn's `Linear` does.
pub const IS_TRANSPOSED: &str = "is transposed";

pub const OPERATIONS: &[Operation] = &[
    tensor("linear", "input weight bias", |call| {
        let mut weight = call.tensor("weight");
        if !call.has(IS_TRANSPOSED) && weight.rank() == 2 {
            weight = weight.transpose(0, 1);
        }
        linear(call.input(), weight, call.optional("bias"))
    }),
    tensor("matmul linalg_matmul", "self other", |call| matmul(call.input(), call.tensor("other"))),
    tensor("mm bmm", "self mat2", |call| matmul(call.input(), call.tensor("mat2"))),
    tensor("mv", "self vec", |call| matmul(call.input(), call.tensor("vec"))),
    tensor("dot", "self tensor", |call| (call.input() * call.tensor("tensor")).total()),
    tensor("vdot", "self other", |call| (call.input() * call.tensor("other")).total()),
    tensor("outer", "self vec2", |call| call.input().unsqueeze(1) * call.tensor("vec2")),
    tensor("addmm", "self mat1 mat2 beta alpha", |call| add_product(call, ["mat1", "mat2"])),
    tensor("baddbmm", "self batch1 batch2 beta alpha", |call| {
        add_product(call, ["batch1", "batch2"])
    }),
    tensor("cross linalg_cross", "self other dim", |call| {
        let (a, b) = (call.input(), call.tensor("other"));
        let ambiguous = a.shape().iter().filter(|&&len| len == 3).count() > 1;
        require!(call.has("dim") || !ambiguous, "give it a dim, since several axes have length 3");
        let first = a.shape().iter().position(|&len| len == 3).unwrap_or(0);
        let axis = a.axis(call.or("dim", first as i64));
        let turn = |own: &Value, by| {
            Value::cat(
                vec![own.clone().narrow(axis, by, 3 - by), own.clone().narrow(axis, 0, by)],
                axis,
            )
        };
        turn(&a, 1) * turn(&b, 2) - turn(&a, 2) * turn(&b, 1)
    }),
    tensor("addmv", "self mat vec beta alpha", |call| add_product(call, ["mat", "vec"])),
    tensor("inner", "self other", |call| contract(call, &[-1], &[-1])),
    tensor("tensordot", "self other dims_self dims_other", |call| {
        contract(call, &call.get::<Vec<_>>("dims_self"), &call.get::<Vec<_>>("dims_other"))
    }),
    tensor("kron", "self other", |call| {
        let rank = call.input().rank().max(call.tensor("other").rank());
        let [a, b] = ["self", "other"].map(|name| call.tensor(name).with_rank(rank));
        let shape: Vec<_> = a.shape().iter().zip(b.shape()).map(|(a, b)| a * b).collect();
        let spread = |own: Value, pair: fn(&usize) -> [usize; 2]| {
            own.clone().reshape(&Vec::from_iter(own.shape().iter().flat_map(pair)))
        };
        (spread(a, |&len| [len, 1]) * spread(b, |&len| [1, len])).reshape(&shape)
    }),
    tensor("bilinear", "input1 input2 weight bias", |call| {
        let [a, b, weight] = ["input1", "input2", "weight"].map(|name| call.tensor(name));
        let last = a.axis(-1);
        let shape = a.shape_with(last, a.shape()[last] * b.shape()[last]);
        let pairs = (a.unsqueeze(last + 1) * b.unsqueeze(last)).reshape(&shape);
        let weight = weight.clone().reshape(&[weight.shape()[0], shape[last]]);
        linear(pairs, weight.transpose(0, 1), call.optional("bias"))
    }),
    tensor(
        "_grouped_mm torch.ops.transformers.grouped_mm_fallback.default",
        "self mat2 input weight offs",
        grouped_product,
    ),
];

/// `weight` is inputs by outputs.
pub fn linear(input: Value, weight: Value, bias: Option<Value>) -> Value {
    let fits = weight.rank() == 2 && input.shape().last() == weight.shape().first();
    let has_plain_bias =
        bias.as_ref().is_none_or(|bias| Some(bias.shape()) == weight.shape().get(1..));
    if !fits || !has_plain_bias || input.rank() < 2 || input.kind() != Kind::Float {
        let product = batched_product(input, weight);
        return bias.into_iter().fold(product, |sum, bias| sum + bias);
    }
    let row = bias.clone().map(Value::ranked);
    on_cpu(cpu::linear(&input.any_tensor(), &weight.clone().ranked(), row.as_ref())).unwrap_or_else(
        || Value::new(Dispatch::linear(input.raw(), weight.raw(), bias.map(Value::raw))),
    )
}

pub fn matmul(left: Value, right: Value) -> Value {
    linear(left, right, None)
}

/// A vector counts as a matrix of one row on the left, or of one column on the right.
fn batched_product(left: Value, right: Value) -> Value {
    let shapes = [&left, &right].map(|factor| factor.shape().to_vec());
    let left = left.with_rank(2);
    let right = if right.rank() == 1 { right.unsqueeze(1) } else { right };
    let rank = left.rank().max(right.rank());
    let (left, right) = (left.with_rank(rank), right.with_rank(rank));
    require!(
        left.shape()[rank - 1] == right.shape()[rank - 2],
        "it can't multiply the shapes {shapes:?}"
    );
    let batch = broadcast_shapes(&left.shape()[..rank - 2], &right.shape()[..rank - 2]);
    let shape = [&batch[..], &[left.shape()[rank - 2], right.shape()[rank - 1]]].concat();
    let function =
        if left.kind() == Kind::Float { Dispatch::float_matmul } else { Dispatch::int_matmul };
    let product = Value::create(&shape, left.kind(), |_| function(left.raw(), right.raw()));
    let added = (0..2).filter(|&side| shapes[side].len() == 1).map(|side| rank - 2 + side);
    product.squeeze(&added.collect::<Vec<_>>())
}

fn add_product(call: &Call, factors: [&str; 2]) -> Value {
    let [left, right] = factors.map(|name| call.tensor(name));
    // With a beta of 0, PyTorch ignores even a NaN in the addend.
    let addend = (call.or("beta", 1.0) != 0.0).then(|| times(call.input(), call, "beta"));
    if call.or("alpha", 1.0) == 1.0 {
        return linear(left, right, addend);
    }
    let product = times(matmul(left, right), call, "alpha");
    addend.into_iter().fold(product, |sum, addend| sum + addend)
}

/// Sums the products of two tensors along pairs of their axes.
fn contract(call: &Call, own_axes: &[i64], other_axes: &[i64]) -> Value {
    let mut shape = Vec::new();
    let mut as_matrix = |value: Value, axes: &[i64]| {
        let summed: Vec<_> = axes.iter().map(|&axis| value.axis(axis)).collect();
        let kept: Vec<_> = (0..value.rank()).filter(|axis| !summed.contains(axis)).collect();
        shape.extend(kept.iter().map(|&axis| value.shape()[axis]));
        let lens = [value.count(&kept), value.count(&summed)];
        value.permute(&[kept, summed].concat()).reshape(&lens)
    };
    let (left, right) =
        (as_matrix(call.input(), own_axes), as_matrix(call.tensor("other"), other_axes));
    matmul(left, right.transpose(0, 1)).reshape(&shape)
}

/// Multiplies each expert's rows by its matrix. It waits for the device, to read where those rows end.
fn grouped_product(call: &Call) -> Value {
    let (rows, weights) =
        (call.input(), call.tensor(if call.has("mat2") { "mat2" } else { "weight" }));
    require!(
        (rows.rank(), weights.rank()) == (2, 3),
        "Nilas takes only rows, and a matrix for each group"
    );
    let ends = call.tensor("offs").into_data().unwrap_or_else(|error| raise(error));
    let (mut parts, mut start) = (Vec::new(), 0);
    for (group, end) in ends.iter::<i64>().enumerate() {
        let len = (end.max(0) as usize).saturating_sub(start);
        if len > 0 {
            parts.push(matmul(
                rows.clone().narrow(0, start, len),
                weights.clone().narrow(0, group, 1).squeeze(&[0]),
            ));
        }
        start += len;
    }
    parts.push(call.full(&[rows.shape()[0] - start, weights.shape()[2]], 0));
    Value::cat(parts, 0)
}
