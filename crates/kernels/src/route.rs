//! Chooses the code that serves a device.

use std::cell::Cell;

use burn::backend::DispatchDevice;
use burn::tensor::Device;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    Cpu,
    #[cfg(feature = "cuda")]
    Cuda,
    Plain,
}

thread_local! {
    static PLAIN_ONLY: Cell<bool> = const { Cell::new(false) };
}

impl Route {
    pub fn of(device: &Device) -> Self {
        if PLAIN_ONLY.get() {
            return Self::Plain;
        }
        Self::of_backend(device)
    }

    fn of_backend(device: &Device) -> Self {
        #[cfg(feature = "cuda")]
        if crate::cuda::index_of(device).is_some() {
            return Self::Cuda;
        }
        match device.clone().without_autodiff().as_dispatch() {
            DispatchDevice::Flex(_) => Self::Cpu,
            _ => Self::Plain,
        }
    }
}

/// Whether `device` is the CPU or a CUDA GPU.
pub(crate) fn is_known_backend(device: &Device) -> bool {
    Route::of_backend(device) != Route::Plain
}

/// Runs `work` with every operation of this crate replaced by its twin in plain Burn.
///
/// The twins are slow. They are the oracle for tests, and a way to rule out a tuned kernel.
pub fn plain<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            PLAIN_ONLY.set(self.0);
        }
    }
    let _restore = Restore(PLAIN_ONLY.replace(true));
    work()
}

/// Whether the host can go on while `device` works, and fetch results later: whether it is a CUDA GPU.
pub fn runs_ahead(device: &Device) -> bool {
    #[cfg(feature = "cuda")]
    return crate::cuda::index_of(device).is_some();
    #[cfg(not(feature = "cuda"))]
    {
        let _ = device;
        false
    }
}
