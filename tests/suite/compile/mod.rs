//! The compiler: its passes and its kernels' source on the CPU, and all of it on a GPU.

mod case;
mod emulator;
mod host_kernels;
mod properties;
mod random_graphs;

pub fn register(suite: &mut nilas_tests::Suite) {
    properties::register(suite);
}
