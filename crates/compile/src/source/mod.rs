//! Generates the CUDA source of kernels from a graph.

mod cache;
mod elementwise;
mod emitter;
mod expression;
mod geometry;
mod kernel;

use burn_std::{BoolStore, DType};
pub(crate) use cache::generate;
pub(crate) use geometry::has_thread_for_each_pack;

use crate::graph::{Class, Id};
use crate::plan::Argument;

/// Wraps the instructions that kernels use. It has all of their assembly.
pub const INTRINSICS: &str = include_str!("cuda/intrinsics.cu");
/// The functions that kernels share.
pub const PRELUDE: &str = include_str!("cuda/prelude.cu");

/// A launch whose memory is still named by nodes.
#[derive(Clone)]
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
    match dtype {
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::I8 => "signed char",
        DType::I16 => "short",
        DType::I32 => "int",
        DType::I64 => "long long",
        DType::U8 | DType::Bool(BoolStore::U8 | BoolStore::Native) => "unsigned char",
        DType::U16 => "unsigned short",
        DType::U32 | DType::Bool(BoolStore::U32) => "unsigned",
        DType::U64 => "unsigned long long",
        _ => "float",
    }
}

/// The C++ type that they are computed in.
fn computed_type(dtype: DType) -> &'static str {
    match Class::of(dtype) {
        Some(Class::Integer(dtype)) => stored_type(dtype),
        Some(Class::Bool) => "bool",
        Some(Class::Float) | None => "float",
    }
}

/// A constant of the type that `dtype` is computed in. An integer wraps around, and an infinity
/// stands for its type's limit.
pub(crate) fn literal(value: f64, dtype: DType) -> String {
    let kind = computed_type(dtype);
    match Class::of(dtype) {
        Some(Class::Integer(_)) if value == f64::INFINITY => format!("largest<{kind}>()"),
        Some(Class::Integer(_)) if value == f64::NEG_INFINITY => format!("smallest<{kind}>()"),
        Some(Class::Integer(_)) if value.abs() <= i32::MAX.into() => {
            format!("(({kind}){})", value as i32)
        }
        Some(Class::Integer(_)) => format!("(({kind}){}ull)", value as i128 as u64),
        Some(Class::Bool) => (value != 0.0).to_string(),
        Some(Class::Float) | None => float_literal(value as f32),
    }
}

/// Converts `x`, which has the type `from`, to the type that `to` is computed in.
fn converted(x: &str, from: DType, to: DType) -> String {
    match Class::of(to) {
        Some(Class::Integer(_)) if from.is_float() => {
            format!("saturated<{}>({x})", computed_type(to))
        }
        _ => format!("({}){x}", computed_type(to)),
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
