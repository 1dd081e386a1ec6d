//! A listing that is quick enough for every step, since it builds no paths.

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;
use nilas_kernels::AnyTensor;

/// Every float parameter and buffer in the order of a visit, tied ones again.
pub(crate) struct FloatParams {
    pub ids: Vec<ParamId>,
    pub tensors: Vec<AnyTensor>,
}

impl FloatParams {
    /// With room for `count` of them from the start.
    pub fn of(module: &impl Module, count: usize) -> Self {
        let mut params =
            Self { ids: Vec::with_capacity(count), tensors: Vec::with_capacity(count) };
        module.visit(&mut params);
        params
    }
}

impl ModuleVisitor for FloatParams {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.ids.push(param.id);
        self.tensors.push(param.val().into());
    }
}
