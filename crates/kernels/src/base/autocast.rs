//! The autocast scopes that are open on this thread.

use std::cell::RefCell;

use burn::tensor::FloatDType;

thread_local! {
    static SCOPES: RefCell<Vec<OpenScope>> = const { RefCell::new(Vec::new()) };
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

#[derive(Clone, Copy)]
pub(crate) struct OpenScope {
    pub types: Autocast,
    /// Whether a trainer opened it. The trainer then decides what is compiled.
    pub is_managed: bool,
}

impl Autocast {
    /// Everything is `f32`, as it is outside any scope.
    pub const OFF: Self = Self { tensors: FloatDType::F32, products: FloatDType::F32 };

    /// Mixed precision for a half type. Any other type is that of the tensors too.
    pub fn of(dtype: FloatDType) -> Self {
        let is_half = matches!(dtype, FloatDType::F16 | FloatDType::BF16);
        Self { tensors: if is_half { FloatDType::F32 } else { dtype }, products: dtype }
    }

    /// The types that are in force on this thread.
    pub fn current() -> Self {
        with_scopes(|scopes| scopes.last().map_or(Self::OFF, |scope| scope.types))
    }

    /// Whether products compute in a narrower type than the tensors have.
    pub fn is_mixed(self) -> bool {
        self.tensors != self.products
    }
}

/// Gives access to the open scopes, from the outermost.
pub(crate) fn with_scopes<T>(access: impl FnOnce(&mut Vec<OpenScope>) -> T) -> T {
    SCOPES.with_borrow_mut(access)
}

/// Whether mixed precision is in use without a trainer, so that it has to start the compiler itself.
pub(crate) fn is_mixed_alone() -> bool {
    with_scopes(|scopes| {
        scopes.iter().any(|scope| scope.types.is_mixed())
            && !scopes.iter().any(|scope| scope.is_managed)
    })
}

/// The type of the float tensors in a step. It is `f32` in every precision but `64-true`.
pub fn compute_dtype() -> FloatDType {
    Autocast::current().tensors
}
