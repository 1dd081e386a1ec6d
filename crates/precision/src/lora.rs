//! Makes LoRA follow autocast.
//!
//! A parameter has room for one reparameterization, so Burn's adapter gives way to one that also
//! casts. It has the same name and fields, and so the same paths in a checkpoint.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{
    LoraAdapter, Module, ModuleMapper, ModuleVisitor, Param, Reparameterization, Reparameterizer,
};
use burn::tensor::{DType, Device, FloatDType, Tensor};

use crate::cast;
use crate::cast::{RELEASING, cast_to};

pub(crate) const NAME: &str = LoraAdapter::NAME;

#[derive(Module, Debug)]
pub(crate) struct AutocastLora {
    a: Param<Tensor<2>>,
    b: Param<Tensor<2>>,
    scale: f64,
}

impl From<LoraAdapter> for AutocastLora {
    fn from(LoraAdapter { a, b, scale }: LoraAdapter) -> Self {
        Self { a, b, scale }
    }
}

impl Reparameterization for AutocastLora {
    const NAME: &'static str = NAME;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        // The sum is rounded once, as a weight is that trains in full.
        let dtype = if base.dtype() == DType::F64 { FloatDType::F64 } else { FloatDType::F32 };
        let delta = cast_to(self.a.val(), dtype).matmul(cast_to(self.b.val(), dtype)) * self.scale;
        let delta: Tensor<D> = delta.reshape(base.dims());
        let sum = cast_to(base, dtype) + delta;
        if RELEASING.get() { sum } else { cast(sum) }
    }
}

/// A model's adapters, by the path of the parameter that each is for.
pub(crate) type Adapters = HashMap<String, LoraAdapter>;

/// The model without its reparameterizations, and its adapters. Call it while releasing.
///
/// Burn shows a visitor an adapter's factors but not its scale, and detaches an adapter only by
/// merging it. So each is merged with a base of 0 and factors of 1, which gives its scale.
pub(crate) fn detach<M: Module>(model: &M) -> (M, Adapters) {
    let mut parts = Matrices::default();
    model.visit(&mut parts);
    let factor = |path: &str, name: &str| parts.found.get(&format!("{path}.{NAME}.{name}"));
    let mut stand_ins = HashMap::new();
    let mut factors = Vec::new();
    for path in parts.found.keys() {
        let (Some(a), Some(b)) = (factor(path, "a"), factor(path, "b")) else { continue };
        let own = [(path.clone(), 0.0)].into_iter();
        let own = own.chain(["a", "b"].map(|name| (format!("{path}.{NAME}.{name}"), 1.0)));
        stand_ins.extend(own.map(|(path, value)| (path, one_value(value))));
        factors.push((path, a.clone(), b.clone()));
    }
    let merged = model.clone().map(&mut Replace::with(stand_ins)).materialize();
    let mut scales = Matrices::default();
    merged.visit(&mut scales);
    let adapters: Adapters = factors
        .into_iter()
        .map(|(path, a, b)| {
            let scale = scales.found[path].val().into_scalar();
            (path.clone(), LoraAdapter { a, b, scale })
        })
        .collect();
    let bases = adapters.keys().map(|path| (path.clone(), parts.found[path].clone()));
    (merged.map(&mut Replace::with(bases.collect())), adapters)
}

/// Gives the model its adapters back, each as an `R`.
pub(crate) fn attach<R, M>(model: M, adapters: Adapters) -> M
where
    R: Reparameterization + From<LoraAdapter>,
    M: Module,
{
    struct Attach<R>(HashMap<String, R>);

    impl<R: Reparameterization> Reparameterizer for Attach<R> {
        type Reparam = R;

        fn reparameterize<const D: usize>(
            &mut self,
            path: &str,
            param: Param<Tensor<D>>,
        ) -> (Param<Tensor<D>>, Option<R>) {
            (param, self.0.remove(path))
        }
    }

    let adapters = adapters.into_iter().map(|(path, adapter)| (path, R::from(adapter)));
    model.apply_reparameterization(Attach(adapters.collect()))
}

fn one_value(value: f64) -> Param<Tensor<2>> {
    let tensor = Tensor::full([1, 1], value, (&Device::flex(), DType::F64));
    Param::initialized(Default::default(), tensor)
}

/// Finds the parameters with two axes.
#[derive(Default)]
struct Matrices {
    path: Vec<String>,
    found: HashMap<String, Param<Tensor<2>>>,
}

impl ModuleVisitor for Matrices {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(matrix) = (param as &dyn Any).downcast_ref::<Param<Tensor<2>>>() {
            self.found.insert(self.path.join("."), matrix.clone());
        }
    }
}

/// Puts other parameters at some paths.
struct Replace {
    path: Vec<String>,
    by: HashMap<String, Param<Tensor<2>>>,
}

impl Replace {
    fn with(by: HashMap<String, Param<Tensor<2>>>) -> Self {
        Self { path: Vec::new(), by }
    }
}

impl ModuleMapper for Replace {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let other = self.by.get(&self.path.join("."));
        other.and_then(|other| (other as &dyn Any).downcast_ref()).cloned().unwrap_or(param)
    }
}
