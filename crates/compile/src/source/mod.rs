//! Generates the CUDA source of kernels from a graph.

mod elementwise;
mod emitter;
mod expression;
mod geometry;
mod kernel;

use burn_std::DType;
pub(crate) use geometry::has_thread_for_each_pack;
pub(crate) use kernel::generate;

use crate::graph::{Class, Id};
use crate::plan::Argument;

/// Wraps the instructions that kernels use. It has all of their assembly.
pub const INTRINSICS: &str = include_str!("cuda/intrinsics.cu");
/// The functions that kernels share.
pub const PRELUDE: &str = include_str!("cuda/prelude.cu");

/// A launch whose memory is still named by nodes.
pub(crate) struct Invocation {
    pub label: String,
    pub source: String,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    pub operands: Vec<Parameter>,
}

#[derive(Clone, Copy)]
pub(crate) enum Parameter {
    /// The address of this element of the memory under a node.
    Node(Id, usize),
    /// Memory that only this call and its companions use.
    Temporary(usize),
    Value(Argument),
}

impl Parameter {
    pub(crate) fn int(value: usize) -> Self {
        Self::Value(Argument::Int(value as i32))
    }
}

/// The C++ type that elements are stored as.
pub(crate) fn stored_type(dtype: DType) -> &'static str {
    match (dtype, dtype.size()) {
        (DType::F32, _) => "float",
        (DType::F16, _) => "f16",
        (DType::BF16, _) => "bf16",
        (_, 1) => "unsigned char",
        (_, 4) => "int",
        _ => "long long",
    }
}

/// The C++ type that they are computed in.
fn computed_type(dtype: DType) -> &'static str {
    match Class::of(dtype) {
        Some(Class::Int) => "int",
        Some(Class::Long) => "long long",
        Some(Class::Bool) => "bool",
        Some(Class::Float) | None => "float",
    }
}

fn float_literal(value: f32) -> String {
    if value.is_finite() {
        format!("({value:e}f)")
    } else {
        format!("__uint_as_float({}u)", value.to_bits())
    }
}

/// A hand-written kernel with its settings.
pub(crate) fn with_defines(defines: &[(&str, String)], source: &str) -> String {
    let lines = defines.iter().map(|(name, value)| format!("#define {name} {value}\n"));
    lines.chain([source.to_owned()]).collect()
}
