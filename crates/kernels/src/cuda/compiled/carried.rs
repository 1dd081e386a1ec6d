//! What mixed precision carries from one graph of a step to the next.

use std::collections::HashSet;

use burn::tensor::DType;
use burn_cubecl::fusion::CubeFusionHandle;
use burn_fusion::stream::Context;
use burn_ir::{TensorId, TensorStatus};
use nilas_compile::AutocastState;

use super::narrowed::Narrowed;
use super::outline::Outline;
use crate::cuda::bridge::new_id;

/// It names tensors by their own ids, where a segment has placeholders.
#[derive(Default)]
pub(super) struct Carried {
    pub autocast: AutocastState,
    pub narrowed: Narrowed,
    /// The live tensors that autodiff may have saved for a backward pass.
    saved: Vec<TensorId>,
    /// An id that was taken at the latest graph break. It is `None` once another thread has made a tensor.
    latest_id: Option<TensorId>,
}

impl Carried {
    pub fn new(gpu: usize) -> Self {
        Self { latest_id: Some(new_id(gpu)), ..Self::default() }
    }

    /// Whether every tensor that was made during the step is in one of its segments. Any other may be
    /// another thread's name for a narrowed tensor, and Burn may be about to give it that memory.
    pub fn is_alone(&mut self, gpu: usize, context: &Context<CubeFusionHandle>) -> bool {
        let now = new_id(gpu);
        let has_all_since = |earlier: &TensorId| {
            let own = context.tensors.values().filter(|tensor| tensor.id > *earlier).count();
            earlier.value() + own as u64 + 1 == now.value()
        };
        self.latest_id = self.latest_id.filter(has_all_since).map(|_| now);
        self.latest_id.is_some()
    }

    /// What is known of the tensors of the segment that is about to run.
    pub fn for_segment(&self, context: &Context<CubeFusionHandle>) -> AutocastState {
        let mut state = self.autocast.without_tensors();
        if self.autocast.factors.is_empty() && self.narrowed.is_empty() {
            return state;
        }
        for (&placeholder, tensor) in &context.tensors {
            if let Some(factors) = self.autocast.factors.get(&tensor.id) {
                state.factors.insert(placeholder, factors.clone());
            }
            if let Some(handle) = context.handles.get_handle_ref(&tensor.id)
                && handle.dtype != tensor.dtype
                && self.narrowed.shapes.contains_key(&tensor.id)
            {
                state.narrowed.insert(placeholder, handle.dtype);
            }
        }
        state
    }

    /// Takes in what a segment has done, and forgets the tensors that are gone.
    pub fn update(
        &mut self,
        outline: &Outline,
        context: &Context<CubeFusionHandle>,
        is_implicit: bool,
    ) {
        let mut factors = std::mem::take(&mut self.autocast.factors);
        self.autocast = outline.autocast.without_tensors();
        // An implicit step lasts while saved tensors live, even in `f32`.
        if !self.autocast.is_mixed() && !is_implicit {
            return;
        }
        for (placeholder, own) in &outline.autocast.factors {
            factors.insert(context.tensors[placeholder].id, own.clone());
        }
        for output in outline.outputs.iter().map(|placeholder| &context.tensors[placeholder]) {
            let stored = context.handles.get_handle_ref(&output.id).map(|handle| handle.dtype);
            if output.dtype == DType::F32 && stored != Some(DType::F32) {
                self.narrowed.shapes.insert(output.id, output.shape.clone());
            }
            if output.status == TensorStatus::ReadOnly && output.shape.num_elements() > 1 {
                self.saved.push(output.id);
            }
        }

        // Burn frees the tensors that the segment has used up only once the segment has returned.
        let used_up: HashSet<_> = (context.tensors.values())
            .filter(|tensor| tensor.status == TensorStatus::ReadWrite)
            .map(|tensor| tensor.id)
            .collect();
        let is_alive = |id: &TensorId| context.handles.has_handle(id) && !used_up.contains(id);
        factors.retain(|id, _| is_alive(id));
        self.autocast.factors = factors;
        self.narrowed.shapes.retain(|id, _| is_alive(id));
        self.saved.retain(is_alive);
    }

    /// Whether a scope is open, or a backward pass may still come.
    pub fn is_unfinished(&self) -> bool {
        !self.autocast.is_outside_scopes() || !self.saved.is_empty() || !self.narrowed.is_empty()
    }
}
