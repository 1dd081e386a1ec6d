//! Functions that are one operation on the CPU in `f32`, and Burn's own code elsewhere.

use burn::tensor::ops::{AttentionModuleOptions, ConvOptions};
use burn::tensor::{Bool, Tensor, activation, module};
use nilas_core::internal::raise;
use nilas_kernels::AnyTensor;
use nilas_kernels::cpu::{self, Attention, Outcome};

/// The result of a CPU kernel, or where that doesn't apply, of the `stock` code.
pub(crate) fn or_stock<const D: usize>(
    tuned: Outcome,
    stock: impl FnOnce() -> Tensor<D>,
) -> Tensor<D> {
    or_none(tuned).unwrap_or_else(stock)
}

/// The result of a CPU kernel, if it applies.
pub(super) fn or_none<const D: usize>(tuned: Outcome) -> Option<Tensor<D>> {
    Some(tuned?.and_then(AnyTensor::into_tensor).unwrap_or_else(|error| raise(error.into())))
}

pub(super) fn any<const D: usize>(tensor: &Tensor<D>) -> AnyTensor {
    tensor.clone().into()
}

/// As Burn's `linear`, and faster on the CPU. `weight` is inputs by outputs.
pub fn linear<const D: usize>(
    input: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    or_stock(cpu::linear(&any(&input), &weight, bias.as_ref()), || {
        module::linear(input, weight, bias)
    })
}

/// As Burn's `conv3d`, and faster on the CPU. It also takes uneven padding, as a causal convolution has.
pub fn conv3d(
    mut input: Tensor<5>,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    mut options: ConvOptions<3>,
) -> Tensor<5> {
    let tuned = cpu::convolution(&any(&input), &any(&weight), bias.as_ref(), &options);
    if let Some(output) = or_none(tuned) {
        return output;
    }
    if options.is_asymmetric() {
        let mut uneven = [(0, 0); 5];
        for (axis, padding) in options.padding.iter_mut().enumerate() {
            if padding.0 != padding.1 {
                uneven[axis + 2] = std::mem::take(padding);
            }
        }
        input = zero_pad(input, uneven);
    }
    module::conv3d(input, weight, bias, options)
}

/// As Burn's `pad` with zeros, given the lengths before and after each axis, and far faster on a GPU.
///
/// Under autodiff, Burn's `pad` fills the padded tensor on the host and uploads it, in every step. The
/// compiler can't see that it holds zeros. These zeros it folds into a convolution that follows.
pub fn zero_pad<const D: usize>(input: Tensor<D>, padding: [(usize, usize); D]) -> Tensor<D> {
    let dims = input.dims();
    let inside: [_; D] = std::array::from_fn(|axis| padding[axis].0..padding[axis].0 + dims[axis]);
    let padded: [_; D] = std::array::from_fn(|axis| inside[axis].end + padding[axis].1);
    Tensor::zeros(padded, (&input.device(), input.dtype())).slice_assign(inside, input)
}

/// Burn's `RmsNorm` along any `axis`, and faster on the CPU: `input / √(mean(input²) + epsilon) · gamma`.
pub fn rms_norm<const D: usize>(
    input: Tensor<D>,
    gamma: Tensor<1>,
    axis: usize,
    epsilon: f64,
) -> Tensor<D> {
    or_stock(cpu::rms_norm(&any(&input), &gamma, axis, epsilon), || {
        let rms = (input.clone().square().mean_dim(axis) + epsilon).sqrt();
        let mut dims = [1; D];
        dims[axis] = input.dims()[axis];
        input / rms * gamma.reshape(dims)
    })
}

/// As Burn's `gelu`, and faster on the CPU.
pub fn gelu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    or_stock(cpu::gelu(&any(&input)), || activation::gelu(input))
}

/// As Burn's `relu`, and faster on the CPU.
pub fn relu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    or_stock(cpu::relu(&any(&input)), || activation::relu(input))
}

/// As Burn's `silu`, and faster on the CPU.
pub fn silu<const D: usize>(input: Tensor<D>) -> Tensor<D> {
    or_stock(cpu::silu(&any(&input)), || activation::silu(input))
}

/// As Burn's `attention`, and faster on the CPU unless it has a bias or a soft cap.
pub fn attention(
    query: Tensor<4>,
    key: Tensor<4>,
    value: Tensor<4>,
    mask: Option<Tensor<4, Bool>>,
    bias: Option<Tensor<4>>,
    options: AttentionModuleOptions,
) -> Tensor<4> {
    let settings = (bias.is_none() && options.softcap.is_none()).then(|| Attention {
        scale: options.scale.unwrap_or((query.dims()[3] as f64).sqrt().recip()),
        mask: mask.clone(),
        hidden_score: f32::NEG_INFINITY,
        is_causal: options.is_causal,
        dropout: 0.0,
    });
    let tuned = settings.and_then(|settings| cpu::attention([&query, &key, &value], settings));
    or_stock(tuned, || module::attention(query, key, value, mask, bias, options))
}
