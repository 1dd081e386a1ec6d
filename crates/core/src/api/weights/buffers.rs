//! The tensors that a forward pass may change: all that aren't trainable.

use std::any::Any;

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Bool, Int, Tensor};
use nilas_kernels::device::squared_norms;

use super::listing::Weights;
use crate::Result;

/// A module's buffers at one moment. It holds their tensors, and copies none.
#[derive(Default)]
pub(crate) struct Buffers {
    values: Option<Weights>,
    addresses: Addresses,
    has_running_state: bool,
}

impl Buffers {
    pub fn of(module: &impl Module) -> Self {
        let addresses = Addresses::of(module);
        if addresses.each.is_empty() {
            return Self::default();
        }
        let has_running_state = addresses.each != Addresses::of(module).each;
        let mut buffers = Self { values: None, addresses, has_running_state };
        buffers.bring_up_to_date(module);
        buffers.values = Some(Weights::untrainable(module));
        buffers
    }

    /// Whether `module` may have other buffers by now. With running statistics it always may.
    pub fn may_have_changed(&self, module: &impl Module) -> bool {
        self.values.is_some() && self.addresses.each != Addresses::of(module).each
    }

    /// Has running statistics show their latest update. That queues an operation for each, which is
    /// cheapest as part of a compiled step.
    pub fn bring_up_to_date(&self, module: &impl Module) {
        if self.has_running_state {
            module.valid();
        }
    }

    /// How many of them hold a NaN or an infinity. It waits for the device.
    pub fn count_non_finite(&self) -> Result<usize> {
        let tensors = self.values.iter().flat_map(Weights::iter).map(|(_, tensor)| tensor);
        Ok(squared_norms(tensors)?.iter().filter(|norm| !norm.is_finite()).count())
    }

    /// Leaves out the weights that an optimizer `trains`, which a step may freeze for a while.
    pub fn put_back(&self, module: &mut impl Module, trains: impl Fn(&str) -> bool) {
        if let Some(values) = self.values.as_ref().filter(|_| self.may_have_changed(module)) {
            values.clone().without_floats(|path, _| trains(path)).put_back(module);
        }
    }
}

/// Burn has no way to ask whether two tensors are the same one. But a `Param` keeps its tensor at
/// one address until it is replaced, while a `RunningState` shows a new `Param` to each visit.
#[derive(Default)]
struct Addresses {
    each: Vec<usize>,
    /// Keeps the addresses from being used again.
    params: Vec<Box<dyn Any>>,
}

impl Addresses {
    fn of(module: &impl Module) -> Self {
        let mut addresses = Self::default();
        module.visit(&mut addresses);
        addresses
    }

    fn add<P: std::ops::Deref<Target: Sized> + Clone + 'static>(&mut self, param: &P) {
        self.each.push(std::ptr::from_ref(&**param).addr());
        self.params.push(Box::new(param.clone()));
    }
}

impl ModuleVisitor for Addresses {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !param.is_require_grad() {
            self.add(param);
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param);
    }
}
