//! The compiler: its passes and its kernels' source on the CPU, and all of it on a GPU.

mod case;
mod emulator;
mod host_kernels;
mod layers;
mod models;
mod properties;
mod random_graphs;
mod traces;

pub fn register(suite: &mut nilas_tests::Suite) {
    layers::register(suite);
    properties::register(suite);
    traces::register(suite);
}
