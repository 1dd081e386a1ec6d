//! Compiles a trace of Burn's operations into a plan of GPU kernels and library calls.
//!
//! It knows no device: `nilas-kernels` records the traces and runs the plans. It is no part of
//! Nilas's API, and may change in any release.

#![doc(hidden)]

mod calls;
mod debugging;
pub mod graph;
mod import;
mod index;
mod line;
mod passes;
pub mod plan;
#[cfg(test)]
mod snapshots;
mod source;

use std::borrow::Cow;

pub use calls::recurrence::{Cell, Recurrence};
pub use graph::{Convolution, Direction, Fp8, Graph};
pub use import::recomputation::marker;
pub use import::{
    AutocastState, Ending, Origin, SCOPE_EXIT, Trace, operation_name, scope_entry, take_parameters,
};
pub use import::{Binding, ScalarHistory, is_same_scalar};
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
    /// Whether products in `f32` may round their factors to TF32. Without that, attention in `f32` isn't fused.
    pub tf32: bool,
    /// If any `bf16` products are to run in FP8, the least that each of their three lengths must be.
    pub least_fp8_len: Option<usize>,
    /// Whether the GPU has convolutions that add a bias and a residual as they store.
    pub fuses_addends: bool,
}

/// Why a graph has no plan.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Generated kernels count elements in 32 bits.
    #[error(
        "{0} has a tensor of shape {1:?}, which is above the compiler's limit of 2^31 elements"
    )]
    TooLarge(String, Vec<usize>),
    /// The verifier found a bug in the compiler.
    #[error("the compiler's pass {pass:?} made an invalid graph: {problem}")]
    #[allow(missing_docs)]
    InvalidGraph { pass: &'static str, problem: String },
    /// `NILAS_DUMP` or `NILAS_SKIP_PASSES` has a value that can't be used.
    #[error("{0}")]
    Switch(String),
}

/// A pass has a name, for dumps and for `NILAS_SKIP_PASSES`.
type Pass = (&'static str, fn(&Graph, Options) -> Graph);

/// No plan can be made without these passes. The others only make it faster or more exact.
const REQUIRED: [&str; 3] = ["autocast", "anchors", "layout"];

/// The passes in their order.
const PASSES: &[Pass] = &[
    // Patterns come first, while the graph still has Burn's spelling.
    // GELU's slope is one function by the time that autocast judges its range.
    ("gelu", |graph, _| passes::raise_gelu(graph)),
    // Autocast then gives the new products' operands their types.
    ("low_rank", |graph, _| passes::reassociate_low_rank(graph)),
    // All later passes need to know the types.
    ("autocast", |graph, _| passes::choose_types(graph)),
    ("attention", passes::raise_attention),
    // It follows each pass that matches gradients by their forward operation, which may be dead.
    ("anchors", |graph, _| passes::drop_anchors(graph)),
    ("rectifiers", |graph, _| passes::reuse_rectified(graph)),
    ("windows", |graph, _| passes::fold_windows(graph)),
    // An upsampling is seen only once the padding is gone, and its gradient only before `unrolling`.
    ("padding", |graph, _| passes::fold_padding(graph)),
    ("upsampling", |graph, _| passes::fuse_upsampling(graph)),
    // These two make and remove matrix products, so they precede all that is done to products.
    ("sums", |graph, _| passes::simplify_sums(graph)),
    ("unrolling", |graph, _| passes::unroll_short_sums(graph)),
    // FP8 tells gradients by their transposed factors, which the epilogues would swap.
    ("fp8", passes::quantize_factors),
    ("epilogues", |graph, _| passes::fuse_epilogues(graph)),
    ("depthwise", |graph, _| calls::depthwise::choose_depthwise(graph)),
    // Padding hides patterns, and only the calls that are left by now need it.
    ("alignment", |graph, _| passes::align_calls(graph)),
    // The kernels that take addends need aligned channels.
    ("addends", passes::fuse_addends),
    // The passes above may match a sum or a concatenation, and only they decide which terms are stored.
    ("many_terms", calls::many_terms::gather_terms),
    // What is stored, and in which order, depends on what each call needs.
    ("layout", |graph, _| passes::lay_out(graph)),
];

/// Runs the passes and makes the plan.
pub fn compile(graph: &Graph, options: Options) -> Result<plan::Plan, Error> {
    compile_without(graph, options, &skipped_passes()?)
}

/// Checks that `NILAS_DUMP` and `NILAS_SKIP_PASSES` can be used.
pub fn check_switches() -> Result<(), Error> {
    debugging::dump_folder().and(skipped_passes()).map(drop)
}

fn skipped_passes() -> Result<Vec<&'static str>, Error> {
    let names = std::env::var("NILAS_SKIP_PASSES").unwrap_or_default();
    let optional = optional_passes();
    let find = |name: &str| {
        optional.iter().copied().find(|&pass| pass == name).ok_or_else(|| {
            let optional = optional.join(", ");
            Error::Switch(format!(
                "NILAS_SKIP_PASSES: {name:?} can't be skipped; these can: {optional}"
            ))
        })
    };
    names.split([',', ' ']).filter(|name| !name.is_empty()).map(find).collect()
}

/// The names of the passes that can be skipped.
pub fn optional_passes() -> Vec<&'static str> {
    PASSES.iter().map(|pass| pass.0).filter(|name| !REQUIRED.contains(name)).collect()
}

/// Compiles without the named passes. That gives the reference for their rewrites and kernels.
pub fn compile_without(
    graph: &Graph,
    options: Options,
    skipped: &[&str],
) -> Result<plan::Plan, Error> {
    let mut inspector = debugging::Inspector::new()?;
    inspector.graph("import", graph)?;
    let consumed_inputs = &graph.consumed_inputs;
    let mut graph = Cow::Borrowed(graph);
    for (name, pass) in PASSES.iter().filter(|pass| !skipped.contains(&pass.0)) {
        graph = Cow::Owned(pass(&graph, options));
        inspector.graph(name, &graph)?;
    }
    let plan = plan::build(&graph, consumed_inputs, options)?;
    inspector.plan(&plan)?;
    Ok(plan)
}
