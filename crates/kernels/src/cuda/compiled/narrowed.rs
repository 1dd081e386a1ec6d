//! Tensors that are `f32` to Burn, but whose memory holds a half type.
//!
//! Burn must never compute with one. The compiler takes every operation of the step's own thread. But
//! another thread gets its own name for a tensor, which Burn would then misread. So between a step's
//! graphs the memory is hidden from Burn. To read or share a tensor that has no memory, Burn first runs
//! the step's queue, and the step then widens them all. Burn leaves no trace if another thread drops a
//! hidden tensor's last clone, so that memory is never freed.

use std::collections::HashMap;

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeBackend;
use burn_cubecl::fusion::CubeFusionHandle;
use burn_fusion::FusionBackend;
use burn_ir::{BackendIr, Handle, TensorHandle, TensorId};

use crate::cuda::bridge::Handles;

#[derive(Default)]
pub(super) struct Narrowed {
    pub shapes: HashMap<TensorId, Shape>,
    hidden: Vec<(TensorId, CubeFusionHandle)>,
}

impl Narrowed {
    pub fn is_empty(&self) -> bool {
        self.shapes.is_empty()
    }

    pub fn hide(&mut self, handles: &mut Handles) {
        for &id in self.shapes.keys() {
            if let Some(Handle::Existing(handle)) = handles.remove_handle(id) {
                self.hidden.push((id, handle));
            }
        }
    }

    pub fn reveal(&mut self, handles: &mut Handles) {
        self.hidden.drain(..).for_each(|(id, handle)| handles.register_handle(id, handle));
    }

    /// Replaces each tensor by its copy in `f32`.
    pub fn widen(mut self, handles: &mut Handles) {
        self.reveal(handles);
        for (id, shape) in self.shapes {
            let Some(handle) = handles.get_handle_ref(&id).cloned() else { continue };
            let tensor = CubeBackend::float_tensor(TensorHandle { handle, shape });
            handles.register_handle(id, CubeBackend::cast_float(tensor, DType::F32));
        }
    }
}
