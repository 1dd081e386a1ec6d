//! The float types that this thread computes in.

use std::cell::Cell;

use burn::tensor::FloatDType;

thread_local! {
    static CURRENT: Cell<Autocast> = const { Cell::new(Autocast::OFF) };
}

/// The types that a piece of code runs with. It is no part of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub struct Autocast {
    /// The type of the tensors that Burn and the user's code see.
    pub tensors: FloatDType,
    /// The type that matrix products, convolutions and attention take their inputs in.
    pub products: FloatDType,
}

impl Autocast {
    /// Everything is `f32`, as it is outside any scope.
    pub const OFF: Self = Self { tensors: FloatDType::F32, products: FloatDType::F32 };

    /// The types that are in force on this thread.
    pub fn current() -> Self {
        CURRENT.get()
    }

    /// Whether products compute in a narrower type than the tensors have.
    pub fn is_mixed(self) -> bool {
        self.tensors != self.products
    }

    /// Runs `work` with these types. Calls nest.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Autocast);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _restore = Restore(CURRENT.replace(self));
        work()
    }
}

/// Runs `work` in mixed precision, if `dtype` is `F16` or `BF16`. Calls nest.
///
/// Every tensor stays `f32`. On a CUDA GPU, the compiler gives matrix products, convolutions and
/// attention their inputs in `dtype`, and stores activations in it. It does the same for their
/// backward pass, wherever that is called. With `F32`, this turns mixed precision off for `work`.
pub fn autocast<T>(dtype: FloatDType, work: impl FnOnce() -> T) -> T {
    let is_half = matches!(dtype, FloatDType::F16 | FloatDType::BF16);
    let tensors = if is_half { FloatDType::F32 } else { dtype };
    Autocast { tensors, products: dtype }.run(work)
}

/// The type of a model's float tensors. It is `f32`, except in the modes that convert the whole
/// model, which are `bf16-true` and `64-true`.
pub fn compute_dtype() -> FloatDType {
    Autocast::current().tensors
}
