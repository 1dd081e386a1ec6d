use burn::tensor::{DType, FloatDType, Tensor};
use nilas_kernels::{autocast, compute_dtype};

pub(crate) fn cast_to<const D: usize>(tensor: Tensor<D>, dtype: impl Into<DType>) -> Tensor<D> {
    let dtype = dtype.into();
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}

/// The tensor in the [`compute_dtype`]. The cast is differentiable.
pub fn cast<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    cast_to(tensor, compute_dtype())
}

/// The tensor in `f32`, or in `f64` if it or the [`compute_dtype`] is that.
pub fn widen<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    if tensor.dtype() == DType::F64 { tensor } else { cast_to(tensor, wide_dtype()) }
}

/// Runs `work` with autocast off, so that layers compute in `f32` (under `64-true`, in `f64`).
/// [`widen`] what goes in, and [`cast`] what comes out.
pub fn full_precision<T>(work: impl FnOnce() -> T) -> T {
    autocast(wide_dtype(), work)
}

fn wide_dtype() -> FloatDType {
    if compute_dtype() == FloatDType::F64 { FloatDType::F64 } else { FloatDType::F32 }
}

thread_local! {
    /// Burn detaches a reparameterization only by applying it, which must then change nothing.
    pub(crate) static RELEASING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}
