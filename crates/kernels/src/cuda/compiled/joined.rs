//! Outputs that are written side by side in one tensor. Burn spends microseconds on making, finding
//! and freeing each tensor, which for a small model's gradients is longer than the GPU's whole step.

use std::collections::HashMap;

use burn::tensor::DType;
use nilas_compile::plan::{BufferId, Place, Plan};

use crate::base::layout::Layout;

pub(super) struct Joined {
    /// Of the tensor, which is `f32`.
    pub len: usize,
    /// The element at which each buffer starts.
    pub starts: HashMap<BufferId, usize>,
    /// Further places of buffers that are several outputs. They are copied there.
    pub copies: Vec<(BufferId, usize)>,
}

impl Joined {
    /// `None` unless the plan computes each of the `buffers`, with the length that `layout` has for it.
    pub fn new(plan: &Plan, buffers: &[BufferId], layout: &Layout) -> Option<Self> {
        let mut joined = Self { len: layout.len, starts: HashMap::new(), copies: Vec::new() };
        for (&id, range) in buffers.iter().zip(&layout.ranges) {
            let buffer = &plan.buffers[id];
            let fits = (buffer.place, buffer.dtype, buffer.len)
                == (Place::Tensor, DType::F32, range.len());
            (fits && layout.dtype == DType::F32).then_some(())?;
            if *joined.starts.entry(id).or_insert(range.start) != range.start {
                joined.copies.push((id, range.start));
            }
        }
        Some(joined)
    }
}
