//! Losses that take any float type and compute in `f32` or wider, as under PyTorch's autocast.
//! Each is the mean over the batch, and fails on an output and a target of different shapes.
//!
//! ```
//! use burn::tensor::{DType, Device, FloatDType, Tensor};
//!
//! let guess = Tensor::<1>::full([1000], 300.0, &Device::flex()).cast(FloatDType::F16);
//! let loss = nilas_precision::loss::mse(guess.clone(), guess.zeros_like());
//! assert_eq!((loss.dtype(), loss.into_scalar::<f32>()), (DType::F32, 90_000.0));
//! ```

mod cross_entropy;

use burn::tensor::activation::log_sigmoid;
use burn::tensor::{Int, Tensor};
use nilas_core::{Error, internal::raise};

pub use self::cross_entropy::CrossEntropy;
use crate::cast::cast_to;
use crate::widen;

fn both<const D: usize>(output: Tensor<D>, target: Tensor<D>) -> (Tensor<D>, Tensor<D>) {
    let (ours, theirs) = (output.dims(), target.dims());
    if ours != theirs {
        let shapes = format!("the output's shape is {ours:?}, but the target's is {theirs:?}");
        raise(Error::invalid(shapes));
    }
    let output = widen(output);
    (output.clone(), cast_to(target, output.dtype()))
}

/// The squared error.
pub fn mse<const D: usize>(output: Tensor<D>, target: Tensor<D>) -> Tensor<1> {
    let (output, target) = both(output, target);
    (output - target).square().mean()
}

/// The absolute error.
pub fn l1<const D: usize>(output: Tensor<D>, target: Tensor<D>) -> Tensor<1> {
    let (output, target) = both(output, target);
    (output - target).abs().mean()
}

/// The cross-entropy of `[batch, classes]` logits against each sample's class. Samples of class -100
/// are left out. [`CrossEntropy`] has the options.
pub fn cross_entropy(logits: Tensor<2>, classes: Tensor<1, Int>) -> Tensor<1> {
    CrossEntropy::new().forward(logits, classes).unwrap_or_else(|error| raise(error))
}

/// The binary cross-entropy of logits against probabilities.
pub fn binary_cross_entropy_with_logits<const D: usize>(
    logits: Tensor<D>,
    target: Tensor<D>,
) -> Tensor<1> {
    let (logits, target) = both(logits, target);
    (logits.clone() * (-target + 1.0) - log_sigmoid(logits)).mean()
}
