//! The wrapper around a stock layer. Visitors and records see only the layer inside it.

use std::any::type_name;

use burn::module::{
    Content, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::nn::BatchNorm;
use burn::tensor::{Device, FloatDType, Tensor};

use crate::{autocast, cast, compute_dtype};

/// A visitor meets an empty module of the first kind before a wrapped `BatchNorm`, and one of the
/// second kind after it. That tells it from Burn's own, and changes no path.
pub(crate) const SYNCHRONIZED: (&str, &str) = ("Nilas:synchronized", "Nilas:end");

/// A drop-in replacement for the stock layer `M`. The aliases of [this module](super) list them.
#[derive(Clone, Debug)]
pub struct Tuned<M>(pub(super) M);

impl<M> Tuned<M> {
    /// The stock layer.
    pub fn into_inner(self) -> M {
        self.0
    }

    /// Calls a stock layer that makes `f32` tensors of its own, and so can't compute in `64-true`.
    /// There it computes in `f32`. In every other mode this only calls `forward`.
    pub fn in_f32<const I: usize, const O: usize>(
        &self,
        input: Tensor<I>,
        forward: impl FnOnce(&M, Tensor<I>) -> Tensor<O>,
    ) -> Tensor<O> {
        cast(without_f64(|| forward(&self.0, cast(input))))
    }
}

/// Runs `work` in `f32` under `64-true`, and as it is in any other mode.
pub(super) fn without_f64<T>(work: impl FnOnce() -> T) -> T {
    if compute_dtype() == FloatDType::F64 { autocast(FloatDType::F32, work) } else { work() }
}

impl<M> From<M> for Tuned<M> {
    fn from(layer: M) -> Self {
        Self(layer)
    }
}

impl<M> std::ops::Deref for Tuned<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.0
    }
}

impl<M: Module> Module for Tuned<M> {
    fn collect_devices(&self, devices: Vec<Device>) -> Vec<Device> {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(self.0.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(self.0.to_device(device))
    }

    fn train(self) -> Self {
        Self(self.0.train())
    }

    fn valid(&self) -> Self {
        Self(self.0.valid())
    }

    fn materialize(self) -> Self {
        Self(self.0.materialize())
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let mark = |visitor: &mut V, kind| {
            if type_name::<M>() == type_name::<BatchNorm>() {
                visitor.enter_module("", kind);
                visitor.exit_module("", kind);
            }
        };
        mark(visitor, SYNCHRONIZED.0);
        self.0.visit(visitor);
        mark(visitor, SYNCHRONIZED.1);
    }

    fn map<V: ModuleMapper>(self, mapper: &mut V) -> Self {
        Self(self.0.map(mapper))
    }
}

impl<M: ModuleDisplayDefault> ModuleDisplayDefault for Tuned<M> {
    fn content(&self, content: Content) -> Option<Content> {
        self.0.content(content)
    }
}

impl<M: ModuleDisplay> ModuleDisplay for Tuned<M> {}
