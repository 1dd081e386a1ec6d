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

/// Runs `work` with this crate's handwritten kernels replaced by plain Burn code, so that a drop-in
/// layer is the stock one. That is slow, but it rules a kernel out. It doesn't turn the compiler off.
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
