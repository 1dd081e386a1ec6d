//! The CPU engine.
//!
//! Buffers hold `f32` whatever their type, rounded to it after each operation. That gives half
//! precision's results, overflow included, at the speed of `f32`. Work is divided by shape alone,
//! so the number of threads never changes a result.

mod conv;
mod copy;
mod engine;
pub(crate) mod gemm;
mod matmul;
pub(crate) mod parallel;
pub(crate) mod rows;
mod tile;
pub(crate) mod transpose;
mod update;

pub(crate) use engine::{Buffer, Cpu};
pub(crate) use update::{accumulate, adamw, squared_norm};
