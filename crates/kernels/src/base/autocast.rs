use std::cell::Cell;

use burn::tensor::FloatDType;

thread_local! {
    static COMPUTE_DTYPE: Cell<FloatDType> = const { Cell::new(FloatDType::F32) };
}

/// Runs `work` with `dtype` as this thread's [`compute_dtype`]. Calls nest.
pub fn autocast<T>(dtype: FloatDType, work: impl FnOnce() -> T) -> T {
    struct Restore(FloatDType);
    impl Drop for Restore {
        fn drop(&mut self) {
            COMPUTE_DTYPE.set(self.0);
        }
    }
    let _restore = Restore(COMPUTE_DTYPE.replace(dtype));
    work()
}

/// The type that products and convolutions should compute in: `f32` outside [`autocast`].
pub fn compute_dtype() -> FloatDType {
    COMPUTE_DTYPE.get()
}
