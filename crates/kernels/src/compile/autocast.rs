//! Opens autocast's scopes, and tells the compiler of them.

use burn::tensor::FloatDType;

use crate::base::autocast::{Autocast, OpenScope, is_mixed_alone, with_scopes};
use crate::cuda::Session;

/// Runs `work` in mixed precision, if `dtype` is `F16` or `BF16`. Calls nest, and `F32` turns mixed
/// precision off for `work`.
///
/// Every tensor stays `f32`. On a CUDA GPU, the compiler gives matrix products, convolutions and
/// attention their inputs in `dtype`, and stores activations in it. It does the same for their
/// gradients, even if `backward` is called after `work` has returned.
///
/// Outside a trainer, this compiles `work` and what follows it, up to the end of the backward pass. Each
/// outermost call starts a new graph, so it is best to enclose a whole forward pass in one.
pub fn autocast<T>(dtype: FloatDType, work: impl FnOnce() -> T) -> T {
    run_in(OpenScope { types: Autocast::of(dtype), is_managed: false }, work)
}

impl Autocast {
    /// Runs `work` with these types. Unlike [`autocast`], it leaves it to the caller to compile `work`,
    /// and so do the scopes inside it.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        run_in(OpenScope { types: self, is_managed: true }, work)
    }
}

fn run_in<T>(scope: OpenScope, work: impl FnOnce() -> T) -> T {
    struct Exit;
    impl Drop for Exit {
        fn drop(&mut self) {
            with_scopes(Vec::pop);
            Session::mark_scope(None);
        }
    }
    let was_alone = is_mixed_alone();
    with_scopes(|scopes| scopes.push(scope));
    let _exit = Exit;
    Session::mark_scope(Some(scope.types));
    if !was_alone && is_mixed_alone() {
        Session::begin_implicit();
    }
    work()
}
