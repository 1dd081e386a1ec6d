//! The compiler: its passes and its kernels' source on the CPU, and all of it on a GPU.

mod architectures;
mod attention;
mod autocast;
mod autocast_steps;
mod autoencoder;
mod case;
mod debugging;
mod emulator;
mod fp8;
mod host_kernels;
mod layers;
mod models;
mod near_misses;
mod operations;
mod patterns;
mod properties;
mod random_convolutions;
mod random_graphs;
mod random_networks;
mod recomputation;
#[cfg(feature = "cuda")]
mod recorder;
mod recurrence;
mod replay;
mod rewrites;
mod rounding;
mod script;
mod shared_kernels;
mod stock_layers;
mod traces;
mod training;
mod without_reads;
mod zoo;

pub fn register(suite: &mut nilas_tests::Suite) {
    architectures::register(suite);
    attention::register(suite);
    autocast::register(suite);
    autocast_steps::register(suite);
    debugging::register(suite);
    autoencoder::register(suite);
    fp8::register(suite);
    layers::register(suite);
    near_misses::register(suite);
    operations::register(suite);
    properties::register(suite);
    random_convolutions::register(suite);
    recomputation::register(suite);
    random_networks::register(suite);
    recurrence::register(suite);
    replay::register(suite);
    rewrites::register(suite);
    rounding::register(suite);
    shared_kernels::register(suite);
    stock_layers::register(suite);
    traces::register(suite);
    training::register(suite);
    without_reads::register(suite);
    zoo::register(suite);
}
