use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::listing::for_training;

/// Which parameters are trainable, and which layers are in training mode, in the order of a visit.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Switches {
    trainable: Vec<bool>,
    flags: Vec<bool>,
}

impl Switches {
    pub fn of(module: &impl Module) -> Self {
        let mut switches = Self::default();
        module.visit(&mut switches);
        switches
    }

    /// How many float tensors a visit finds.
    pub fn floats(&self) -> usize {
        self.trainable.len()
    }

    /// Whether each layer that has a training mode is in it.
    pub fn flags(&self) -> &[bool] {
        &self.flags
    }

    pub fn apply(&self, module: &mut impl Module) {
        let mut setter = Setter { trainable: self.trainable.iter(), flags: self.flags.iter() };
        *module = for_training(module.clone().map(&mut setter));
    }
}

impl ModuleVisitor for Switches {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.trainable.push(param.is_require_grad());
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.flags.push(flag.is_enabled());
    }
}

struct Setter<'a> {
    trainable: std::slice::Iter<'a, bool>,
    flags: std::slice::Iter<'a, bool>,
}

impl ModuleMapper for Setter<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        match self.trainable.next() {
            Some(&trainable) => param.set_require_grad(trainable),
            None => param,
        }
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        match self.flags.next() {
            Some(&enabled) => flag.with_value(enabled),
            None => flag,
        }
    }
}
