//! Detaches what `prepare` has attached, and leaves LoRA adapters in place.
//!
//! Burn detaches reparameterizations only by merging all of them into their weights, and never
//! shows a visitor an adapter's scale. So each weight is first swapped for a single 0, and each of
//! an adapter's factors for a single 1. Merging those costs nothing, and gives the scale. Then the
//! weights and the adapters are put back.

use std::any::Any;
use std::collections::{HashSet, VecDeque};

use burn::module::{
    LoraAdapter, Module, ModuleMapper, Param, ParamId, Reparameterization, Reparameterizer,
};
use burn::tensor::{DType, Device, FloatDType, Tensor};
use nilas_kernels::autocast;
use replace_with::replace_with_or_abort;

use crate::PrecisionMode;
use crate::weights::{REPARAMETERIZATION, Survey};

/// Undoes what [`prepare`](crate::prepare) attached for the same `mode`. Converted weights stay
/// converted, and LoRA adapters stay as they were.
pub fn release<M: Module>(model: &mut M, mode: PrecisionMode) {
    if mode == PrecisionMode::F32 {
        return;
    }
    let survey = Survey::of(model);
    // Merging would destroy a reparameterization of the user's own.
    if !survey.is_prepared || !survey.custom.is_empty() {
        return;
    }
    let mut swap =
        Swap { ids: survey.follow_autocast, originals: VecDeque::new(), is_in_adapter: false };
    replace_with_or_abort(model, |model| {
        let merged = autocast(FloatDType::F64, || model.map(&mut swap).materialize());
        merged.apply_reparameterization(swap)
    });
}

/// A parameter of any rank, and its adapter's factors if it has any.
type Original = (Box<dyn Any>, Vec<Param<Tensor<2>>>);

/// As a mapper, it takes the parameters out. As a reparameterizer, it puts them back.
struct Swap {
    ids: HashSet<ParamId>,
    /// The parameters that were taken out, in the order of the fields.
    originals: VecDeque<Original>,
    is_in_adapter: bool,
}

impl ModuleMapper for Swap {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.is_in_adapter |= (name, container) == (LoraAdapter::NAME, REPARAMETERIZATION);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.is_in_adapter &= (name, container) != (LoraAdapter::NAME, REPARAMETERIZATION);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        let value = if self.is_in_adapter {
            let (_, factors) = self.originals.back_mut().expect("an adapter follows its weight");
            factors.extend((&param as &dyn Any).downcast_ref().cloned());
            1.0
        } else if self.ids.contains(&id) {
            self.originals.push_back((Box::new(param), Vec::new()));
            0.0
        } else {
            return param;
        };
        Param::initialized(id, Tensor::full([1; D], value, (&Device::flex(), DType::F64)))
    }
}

impl Reparameterizer for Swap {
    type Reparam = LoraAdapter;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        merged: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<LoraAdapter>) {
        if !self.ids.contains(&merged.id) {
            return (merged, None);
        }
        let (original, factors) = self.originals.pop_front().expect("it was taken out");
        let adapter = <[_; 2]>::try_from(factors).ok().map(|[a, b]| {
            let scale = merged.val().into_scalar();
            LoraAdapter { a, b, scale }
        });
        (*original.downcast().expect("both visits have the same order"), adapter)
    }
}
