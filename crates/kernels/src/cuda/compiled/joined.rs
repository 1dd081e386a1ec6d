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
    /// Joins the plan's outputs at these `places`. It gives `None` unless the plan computes each of them,
    /// with the length that `layout` has for it, and none of them is also another output.
    pub fn new(plan: &Plan, places: &[usize], layout: &Layout) -> Option<Self> {
        let mut joined = Self { len: layout.len, starts: HashMap::new(), copies: Vec::new() };
        let mut is_joined = vec![false; plan.outputs.len()];
        for (&place, range) in places.iter().zip(&layout.ranges) {
            is_joined[place] = true;
            let id = plan.outputs[place];
            let buffer = &plan.buffers[id];
            let fits = (buffer.place, buffer.dtype, buffer.len)
                == (Place::Tensor, DType::F32, range.len());
            (fits && layout.dtype == DType::F32).then_some(())?;
            if *joined.starts.entry(id).or_insert(range.start) != range.start {
                joined.copies.push((id, range.start));
            }
        }
        let is_apart = |(id, is_joined)| is_joined || !joined.starts.contains_key(id);
        plan.outputs.iter().zip(is_joined).all(is_apart).then_some(joined)
    }
}
