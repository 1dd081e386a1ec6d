//! What mixed precision carries from one graph of a step to the next.
//!
//! A narrowed tensor is `f32` to Burn, but its memory holds a half type. Burn must never compute with
//! it. While the step is open, the compiler takes every operation. Whatever is left to Burn, during the
//! step or after it, gets a widened copy.

use std::collections::{HashMap, HashSet};

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::CubeFusionHandle;
use burn_fusion::custom::{HandleContainer, Operation};
use burn_fusion::stream::Context;
use burn_fusion::{ExecutionError, FusionBackend};
use burn_ir::{BackendIr, TensorHandle, TensorId, TensorStatus};
use nilas_compile::AutocastState;

use super::outline::Outline;
use crate::cuda::bridge::Fusion;

/// It names tensors by their own ids, where a segment has placeholders.
#[derive(Default)]
pub(super) struct Carried {
    pub autocast: AutocastState,
    pub narrowed: Narrowed,
    /// The live tensors that autodiff may have saved for a backward pass.
    saved: Vec<TensorId>,
}

/// The narrowed tensors with their shapes. As an operation, it widens them all.
#[derive(Debug, Default)]
pub(super) struct Narrowed(HashMap<TensorId, Shape>);

impl Carried {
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
                && self.narrowed.0.contains_key(&tensor.id)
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
                self.narrowed.0.insert(output.id, output.shape.clone());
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
        self.narrowed.0.retain(|id, _| is_alive(id));
        self.saved.retain(is_alive);
    }

    /// Whether a scope is open, or a backward pass may still come.
    pub fn is_unfinished(&self) -> bool {
        !self.autocast.is_outside_scopes() || !self.saved.is_empty() || !self.narrowed.is_empty()
    }
}

impl Narrowed {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn widen(handles: &mut HandleContainer<CubeFusionHandle>, id: TensorId, shape: &Shape) {
    let is_half = |handle: &&CubeFusionHandle| matches!(handle.dtype, DType::F16 | DType::BF16);
    if let Some(handle) = handles.get_handle_ref(&id).filter(is_half).cloned() {
        let tensor = CubeBackend::float_tensor(TensorHandle { handle, shape: shape.clone() });
        handles.register_handle(id, CubeBackend::cast_float(tensor, DType::F32));
    }
}

/// Widens the narrowed tensors of a segment that Burn is about to run.
pub(super) fn widen_inputs(context: &mut Context<CubeFusionHandle>) {
    for tensor in context.tensors.values().filter(|tensor| tensor.dtype == DType::F32) {
        widen(&mut context.handles, tensor.id, &tensor.shape);
    }
}

impl Operation<Fusion> for Narrowed {
    fn execute(
        &self,
        handles: &mut HandleContainer<CubeFusionHandle>,
    ) -> Result<(), ExecutionError> {
        self.0.iter().for_each(|(&id, shape)| widen(handles, id, shape));
        Ok(())
    }
}
