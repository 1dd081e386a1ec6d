//! Replacements for Burn's functions that read a tensor on the host. Such a read waits for the GPU,
//! breaks a compiled step's graph, and prevents replay.

use burn::tensor::kind::{Autodiff, Ordered};
use burn::tensor::{Int, Tensor};
use nilas_kernels::device::runs_ahead;
use nilas_kernels::is_compiling;

/// Gives the one-hot encoding of the `labels` as floats, along a new last axis. Unlike Burn's
/// `one_hot`, it doesn't read them on the host.
///
/// A label that is negative, or not below `classes`, is an index out of range. It gives a row of NaNs in a
/// compiled step, and an error on a CPU.
pub fn one_hot<const D: usize, const D2: usize>(
    labels: Tensor<D, Int>,
    classes: usize,
) -> Tensor<D2> {
    const { assert!(D2 == D + 1, "the result of one_hot has one more axis than the labels") };
    let (device, dims, count) = (labels.device(), labels.dims(), labels.shape().num_elements());
    let positions = Tensor::<1, Int>::arange(0..classes as i64, &device);
    let labels = labels.reshape([count]).cast(positions.dtype());
    // These are zeros, but taking them checks the labels' range.
    let checked = Tensor::<2>::zeros([classes, 1], &device).select(0, labels.clone());
    let is_label = labels.reshape([count, 1]).equal(positions.reshape([1, classes]));
    let shape: [_; D2] = std::array::from_fn(|axis| dims.get(axis).copied().unwrap_or(classes));
    (is_label.float() + checked).reshape(shape)
}

/// As Burn's `topk_with_indices`, which sorts on the host if the tensor is on an autodiff device.
pub fn topk_with_indices<const D: usize, K: Ordered + Autodiff>(
    input: Tensor<D, K>,
    k: usize,
    dim: usize,
) -> (Tensor<D, K>, Tensor<D, Int>) {
    let indices = top_indices(input.clone(), k, dim);
    (input.gather(dim, indices.clone()), indices)
}

/// As Burn's `sort_with_indices` and `sort_descending_with_indices`, but a compiled step sorts on the GPU,
/// where equal values keep their order. Use it in place of `sort` and `argsort` too.
pub fn sort_with_indices<const D: usize, K: Ordered + Autodiff>(
    input: Tensor<D, K>,
    dim: usize,
    descending: bool,
) -> (Tensor<D, K>, Tensor<D, Int>) {
    let len = input.dims()[dim];
    if descending {
        return topk_with_indices(input, len, dim);
    }
    // Flipping twice keeps the order of equal values. Negating would overflow for the smallest integer.
    let from_end = top_indices(input.clone().flip([dim]), len, dim).flip([dim]);
    let indices = from_end.neg() + (len as i64 - 1);
    (input.gather(dim, indices.clone()), indices)
}

fn top_indices<const D: usize, K: Ordered + Autodiff>(
    input: Tensor<D, K>,
    k: usize,
    dim: usize,
) -> Tensor<D, Int> {
    let (device, dtype) = (input.device(), input.dtype());
    let input = input.without_autodiff();
    // Burn's own GPU kernel is made for a small `k`. And on a GPU, the indices of integers get the
    // integers' type, which must be able to hold them.
    let has_narrow_indices = !dtype.is_float() && (dtype.size() < 4 || dtype.is_uint());
    if runs_ahead(&device) && (has_narrow_indices || !is_compiling(&device)) {
        return input.argsort_descending(dim).narrow(dim, 0, k);
    }
    input.topk_with_indices(k, dim).1
}
