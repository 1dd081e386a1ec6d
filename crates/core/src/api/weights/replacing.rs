//! Puts new tensors in the places of a module's own.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Bool, Int, Tensor};
use foldhash::fast::FixedState;
use nilas_kernels::AnyTensor;

use super::discrete::Discrete;

/// New values, by the parameter that each is for.
#[derive(Default)]
pub(crate) struct Replacements {
    floats: HashMap<ParamId, Replacement, FixedState>,
    discrete: HashMap<ParamId, Discrete, FixedState>,
}

enum Replacement {
    New(AnyTensor),
    /// Tied parameters must stay one node of the autodiff graph.
    Placed(AnyTensor),
}

impl Replacements {
    pub fn floats(tensors: impl IntoIterator<Item = (ParamId, AnyTensor)>) -> Self {
        let floats = tensors.into_iter().map(|(id, tensor)| (id, Replacement::New(tensor)));
        Self { floats: floats.collect(), ..Self::default() }
    }

    pub fn and_discrete(self, tensors: impl IntoIterator<Item = (ParamId, Discrete)>) -> Self {
        Self { discrete: tensors.into_iter().collect(), ..self }
    }

    pub fn apply(mut self, module: &mut impl Module) {
        // Burn maps a module by value, and a clone would copy each skipped field at every step.
        replace_with::replace_with_or_abort(module, |module| module.map(&mut self));
    }
}

impl ModuleMapper for Replacements {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let Some(replacement) = self.floats.remove(&id) else { return param };
        param.map(|old| {
            let new = match replacement {
                Replacement::New(new) => {
                    new.without_autodiff().into_tensor().map(|new| in_place_of(&old, new))
                }
                Replacement::Placed(new) => new.into_tensor(),
            };
            let new = new.expect("a parameter's id stands for one number of axes");
            self.floats.insert(id, Replacement::Placed(new.clone().into()));
            new
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        match self.discrete.get(&param.id).cloned().and_then(Discrete::into_int) {
            Some(new) => param.map(|old| new.to_device(&old.device())),
            None => param,
        }
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        match self.discrete.get(&param.id).cloned().and_then(Discrete::into_bool) {
            Some(new) => param.map(|old| new.to_device(&old.device())),
            None => param,
        }
    }
}

/// `new` with the type of `old`, and its part in autodiff.
pub(crate) fn in_place_of<const D: usize>(old: &Tensor<D>, new: Tensor<D>) -> Tensor<D> {
    let new = if new.dtype() == old.dtype() { new } else { new.cast(old.dtype()) };
    let Some(strategy) = old.gradient_checkpointing_strategy() else { return new };
    let mut new = new.autodiff();
    if new.gradient_checkpointing_strategy() != Some(strategy) {
        new = new.with_gradient_checkpointing_strategy(strategy);
    }
    new.set_require_grad(old.is_require_grad())
}
