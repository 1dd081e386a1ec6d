//! Functions from graph to graph, in the order that they run.

mod alignment;
mod attention;
mod epilogues;
mod layout;
mod memory_order;
mod rectifiers;
mod row_probe;
mod storage;
mod sums;

pub(crate) use alignment::align_calls;
pub(crate) use attention::raise_attention;
pub(crate) use epilogues::fuse_epilogues;
pub(crate) use layout::{lay_out, strided};
pub(crate) use rectifiers::reuse_rectified;
pub(crate) use sums::simplify_sums;
