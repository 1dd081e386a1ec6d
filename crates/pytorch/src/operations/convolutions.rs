//! Convolutions and their transposes, in one to three dimensions.

use burn::backend::ops::ModuleOps;
use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions, UnfoldOptions};
use nilas_kernels::cpu;

use super::call::{FromItem, Item};
use super::rearranging::pad_with;
use super::{Call, Operation, on_cpu, tensor};
use crate::value::{Number, Value, require};

const PLAIN: &str = "input weight bias stride padding dilation groups";
const TRANSPOSED: &str = "input weight bias stride padding output_padding groups dilation";

pub const OPERATIONS: &[Operation] = &[
    tensor("conv1d", PLAIN, |call| convolve(call, Dispatch::conv1d, |_, _, _, _| None)),
    tensor("conv2d", PLAIN, |call| convolve(call, Dispatch::conv2d, cpu::convolution)),
    tensor("conv3d", PLAIN, |call| convolve(call, Dispatch::conv3d, cpu::convolution)),
    tensor("conv_transpose1d", TRANSPOSED, |call| transposed(call, Dispatch::conv_transpose1d)),
    tensor("conv_transpose2d", TRANSPOSED, |call| transposed(call, Dispatch::conv_transpose2d)),
    tensor("conv_transpose3d", TRANSPOSED, |call| transposed(call, Dispatch::conv_transpose3d)),
    tensor("im2col", "self kernel_size dilation padding stride", |call| {
        with_batch_axis(call.input(), 4, |input| {
            Value::new(Dispatch::unfold4d(
                input.raw(),
                call.per_axis("kernel_size", [1; 2]),
                windows(call),
            ))
        })
    }),
    tensor("col2im", "self output_size kernel_size dilation padding stride", |call| {
        let [size, kernel] = ["output_size", "kernel_size"].map(|name| call.per_axis(name, [1; 2]));
        with_batch_axis(call.input(), 3, |input| {
            Value::new(Dispatch::fold4d(input.raw(), size, kernel, windows(call)))
        })
    }),
];

type Convolution<Options> =
    fn(DispatchTensor, DispatchTensor, Option<DispatchTensor>, Options) -> DispatchTensor;
type CpuKernel<const N: usize> = fn(
    &nilas_kernels::AnyTensor,
    &nilas_kernels::AnyTensor,
    Option<&burn::tensor::Tensor<1>>,
    &ConvOptions<N>,
) -> cpu::Outcome;

/// PyTorch's layers also take a single sample, which has one axis fewer than `rank`.
pub fn with_batch_axis(input: Value, rank: usize, layer: impl FnOnce(Value) -> Value) -> Value {
    let shape = input.shape();
    require!((rank - 1..=rank).contains(&shape.len()), "it needs {rank} axes, and got {shape:?}");
    if input.rank() == rank { layer(input) } else { layer(input.unsqueeze(0)).squeeze(&[0]) }
}

/// It is a number for each axis, `"valid"` or `"same"`.
struct Padding(Option<String>);

impl FromItem for Padding {
    fn from_item(item: &Item) -> Option<Self> {
        Some(Self(String::from_item(item)))
    }
}

fn convolve<const N: usize>(
    call: &Call,
    stock: Convolution<ConvOptions<N>>,
    tuned: CpuKernel<N>,
) -> Value {
    let (weight, bias) = (call.tensor("weight"), call.optional::<Value>("bias"));
    let (dilation, groups) = (call.per_axis("dilation", [1; N]), call.or("groups", 1));
    with_batch_axis(call.input(), N + 2, |mut input| {
        check_channels(&input, &weight, weight.shape()[1] * groups);
        let padding = match call.or("padding", Padding(None)).0.as_deref() {
            None => call.per_axis("padding", [0; N]),
            Some("valid") => [0; N],
            Some(_) => std::array::from_fn(|axis| {
                let total = dilation[axis] * (weight.shape()[axis + 2] - 1);
                input = pad_with(input.clone(), axis + 2, (0, total % 2), Number::Int(0));
                total / 2
            }),
        };
        let options = ConvOptions::new(call.per_axis("stride", [1; N]), padding, dilation, groups);
        let row = bias.clone().map(Value::ranked);
        on_cpu(tuned(&input.any_tensor(), &weight.any_tensor(), row.as_ref(), &options))
            .unwrap_or_else(|| {
                Value::new(stock(input.raw(), weight.raw(), bias.map(Value::raw), options))
            })
    })
}

fn transposed<const N: usize>(call: &Call, stock: Convolution<ConvTransposeOptions<N>>) -> Value {
    let (weight, bias) = (call.tensor("weight"), call.optional::<Value>("bias"));
    let options = ConvTransposeOptions::new(
        call.per_axis("stride", [1; N]),
        call.per_axis("padding", [0; N]),
        call.per_axis("output_padding", [0; N]),
        call.per_axis("dilation", [1; N]),
        call.or("groups", 1),
    );
    with_batch_axis(call.input(), N + 2, |input| {
        check_channels(&input, &weight, weight.shape()[0]);
        Value::new(stock(input.raw(), weight.raw(), bias.map(Value::raw), options))
    })
}

fn check_channels(input: &Value, weight: &Value, channels: usize) {
    let (own, filters) = (input.shape(), weight.shape());
    require!(
        own.len() == filters.len() && own[1] == channels,
        "the weight {filters:?} doesn't fit {own:?}"
    );
}

fn windows(call: &Call) -> UnfoldOptions {
    let [stride, dilation] = ["stride", "dilation"].map(|name| call.per_axis(name, [1; 2]));
    UnfoldOptions::new(stride, call.per_axis("padding", [0; 2]), dilation)
}
