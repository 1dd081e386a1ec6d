//! Compiles a trace of Burn's operations into a plan of GPU kernels and library calls.
//!
//! It knows no device: `nilas-kernels` records the traces and runs the plans. It is no part of
//! Nilas's API, and may change in any release.

#![doc(hidden)]

pub mod graph;
mod import;
mod index;
mod line;
mod passes;
pub mod plan;
mod source;

pub use graph::{Convolution, Direction, Fp8, Graph};
pub use import::{Origin, Trace, operation_name};
pub use line::points_between;
pub use source::{INTRINSICS, PRELUDE};

type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
type HashSet<K> = std::collections::HashSet<K, foldhash::fast::FixedState>;

/// What a plan depends on beside its graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    /// Whether every sum must be formed in a fixed order.
    pub deterministic: bool,
    /// Whether sizes are kernels' arguments, so that other sizes need no new kernels.
    pub dynamic_sizes: bool,
    /// The shared memory that a block may have, if the GPU has Ampere's matrix instructions.
    /// Without them attention isn't fused.
    pub attention_shared_bytes: Option<usize>,
    /// If any `bf16` products are to run in FP8, the least that each of their three lengths must be.
    pub least_fp8_len: Option<usize>,
}

/// Why a graph has no plan.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Generated kernels count elements in 32 bits.
    #[error("a tensor of shape {0:?} is above the compiler's limit of 2^31 elements")]
    TooLarge(Vec<usize>),
}

/// Runs all the passes.
pub fn compile(graph: &Graph, options: Options) -> Result<plan::Plan, Error> {
    let graph = passes::raise_attention(graph, options);
    let graph = passes::raise_gelu(&graph);
    let graph = passes::reuse_rectified(&graph);
    let graph = passes::simplify_sums(&graph);
    let graph = passes::unroll_short_sums(&graph);
    let graph = passes::quantize_factors(graph, options);
    let graph = passes::fuse_epilogues(&graph);
    let graph = passes::keep_addends_wide(&graph);
    let graph = passes::choose_depthwise(&graph);
    let graph = passes::align_calls(&graph);
    let graph = passes::lay_out(&graph);
    plan::build(&graph, options)
}
