use burn::tensor::{DType, Tensor};
use nilas_kernels::{autocast, compute_dtype};

pub(crate) fn cast_to<const D: usize>(tensor: Tensor<D>, dtype: impl Into<DType>) -> Tensor<D> {
    let dtype = dtype.into();
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}

/// Converts a tensor to the [`compute_dtype`]. The cast is differentiable.
///
/// Only `64-true` needs it, for the tensors that a step makes itself. In every other precision a
/// step's tensors are `f32`.
pub fn cast<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    cast_to(tensor, compute_dtype())
}

/// It works like [`cast`], except that an `f64` tensor stays `f64`.
pub fn widen<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    if tensor.dtype() == DType::F64 { tensor } else { cast(tensor) }
}

/// Runs `work` with mixed precision off, so that its matrix products and convolutions are as
/// precise as in `32-true`. So are their backward passes. In `64-true` it changes nothing.
pub fn full_precision<T>(work: impl FnOnce() -> T) -> T {
    autocast(compute_dtype(), work)
}
