//! How a model's weights are stored and read in each precision.

use std::any::Any;
use std::collections::{HashMap, HashSet};

use burn::module::{
    LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization,
    Reparameterizer,
};
use burn::tensor::{DType, FloatDType, Tensor};
use nilas_core::Result;
use nilas_core::internal::product_weights;
use nilas_kernels::{Autocast, is_compiling};
use replace_with::replace_with_or_abort;

use crate::cast::cast_to;
use crate::{PrecisionMode, cast};

/// The kind of module that Burn tells a visitor when it enters a reparameterization.
pub(crate) const REPARAMETERIZATION: &str = "Reparameterization";

/// Readies a model's weights for a precision, in a loop of your own.
///
/// `bf16-true` and `64-true` need it, since it converts the weights. So does a model with frozen
/// `bf16` weights, which are then read as `f32`. Otherwise it is optional: it only makes a step on
/// a CPU round the weights of `Linear` and convolution layers, and their gradients.
pub fn prepare<M: Module>(model: &mut M, mode: PrecisionMode) -> Result<()> {
    if mode == PrecisionMode::F32 {
        return Ok(());
    }
    // Nothing can be released from a model with a custom reparameterization, so attach no more to
    // it than is needed.
    let skips_f32 = !mode.converts_weights() && !Survey::of(model).custom.is_empty();
    let attacher = Attacher { factors: product_weights(model), skips_f32 };
    replace_with_or_abort(model, |model| model.apply_reparameterization(attacher));
    if mode.converts_weights() {
        let survey = Survey::of(model);
        let mut converter =
            Converter { dtype: mode.compute_dtype(), survey, converted: HashMap::new() };
        *model = model.clone().map(&mut converter);
    }
    Ok(())
}

/// Whether a compiled step can read the model's weights as they are, with no [`prepare`].
pub fn has_only_f32_weights(model: &impl Module) -> bool {
    !Survey::of(model).may_need_casts
}

/// Rounds a factor of a product to autocast's half type, unless the compiler will.
///
/// The casts are differentiable, so the gradient is rounded too, and overflows as it would on a GPU.
pub fn round_factor<const D: usize>(factor: Tensor<D>) -> Tensor<D> {
    let autocast = Autocast::current();
    if autocast.is_mixed() && !is_compiling(&factor.device()) {
        cast(cast_to(factor, autocast.products))
    } else {
        cast(factor)
    }
}

/// Makes `Param::val` give the compute type, whatever type the weight is stored in.
#[derive(Module, Debug)]
struct ReadWeight {
    #[module(skip)]
    is_factor: bool,
}

impl Reparameterization for ReadWeight {
    const NAME: &'static str = "autocast";

    fn apply<const D: usize>(&self, stored: Tensor<D>) -> Tensor<D> {
        match stored.dtype() {
            DType::QFloat(_) => stored,
            _ if self.is_factor => round_factor(stored),
            _ => cast(stored),
        }
    }
}

/// Burn leaves an existing reparameterization in place. A LoRA adapter's factors get a
/// [`ReadWeight`] of their own, and the adapter then converts its weight to their type.
struct Attacher {
    factors: HashSet<ParamId>,
    skips_f32: bool,
}

impl Reparameterizer for Attacher {
    type Reparam = ReadWeight;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<ReadWeight>) {
        if self.skips_f32 && param.dtype() == DType::F32 {
            return (param, None);
        }
        let is_factor = self.factors.contains(&param.id);
        (param, Some(ReadWeight { is_factor }))
    }
}

/// Sorts a model's parameters by their reparameterizations.
#[derive(Default)]
pub(crate) struct Survey {
    /// Whether any parameter has a [`ReadWeight`].
    pub is_prepared: bool,
    /// The parameters with a [`ReadWeight`] or a LoRA adapter. A `RunningState` can have neither.
    pub follow_autocast: HashSet<ParamId>,
    /// The parameters with any other reparameterization.
    pub custom: HashSet<ParamId>,
    /// Whether any parameter is lazy, or has another type than `f32`.
    may_need_casts: bool,
    of_batch_norms: HashSet<ParamId>,
    is_in_batch_norm: bool,
    latest: Option<ParamId>,
}

impl Survey {
    pub fn of(model: &impl Module) -> Self {
        let mut survey = Self::default();
        model.visit(&mut survey);
        survey
    }
}

impl ModuleVisitor for Survey {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.is_in_batch_norm = container == "Struct:BatchNorm";
        if container != REPARAMETERIZATION {
            return;
        }
        self.is_prepared |= name == ReadWeight::NAME;
        // Burn visits a reparameterization right after its parameter.
        if [ReadWeight::NAME, LoraAdapter::NAME].contains(&name) {
            self.follow_autocast.extend(self.latest);
        } else {
            self.custom.extend(self.latest);
        }
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.latest = Some(param.id);
        self.may_need_casts |= !param.is_initialized() || param.dtype() != DType::F32;
        if self.is_in_batch_norm {
            self.of_batch_norms.insert(param.id);
        }
    }
}

/// Changes the type that the weights are stored in.
struct Converter {
    dtype: FloatDType,
    survey: Survey,
    /// Tied parameters must stay one node of the autodiff graph, so each is converted once.
    converted: HashMap<ParamId, Box<dyn Any>>,
}

impl ModuleMapper for Converter {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        // A step computes with `f32` tensors under `bf16-true`, so only what is read as `f32` may be
        // stored in `bf16`.
        let stays_f32 = self.dtype == FloatDType::BF16
            && (!self.survey.follow_autocast.contains(&param.id)
                || self.survey.of_batch_norms.contains(&param.id));
        if stays_f32 || !param.dtype().is_float() || param.dtype() == self.dtype.into() {
            return param;
        }
        let converted = self.converted.entry(param.id).or_insert_with(|| {
            let stored = param.base();
            let is_trainable = stored.is_require_grad();
            Box::new(stored.cast(self.dtype).detach().set_require_grad(is_trainable))
        });
        let converted: &Tensor<D> = converted.downcast_ref().expect("an id has one rank");
        param.map(|_| converted.clone())
    }
}
