//! Which of a model's weights mixed precision may round.

use std::collections::HashSet;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

/// Burn's modules that do nothing with their matrices and filters but multiply by them.
const PRODUCT_LAYERS: [&str; 8] = [
    "Struct:Linear",
    "Struct:Conv1d",
    "Struct:Conv2d",
    "Struct:Conv3d",
    "Struct:ConvTranspose1d",
    "Struct:ConvTranspose2d",
    "Struct:ConvTranspose3d",
    "Struct:LoraAdapter",
];

/// A recurrent layer reads its gates' weights at each time step, and the backward pass would keep
/// a rounded copy for every read.
const RECURRENT_GATE: &str = "Struct:GateController";

/// The weights that are known to be only factors of matrix products or convolutions.
///
/// An uncompiled step rounds them to half precision, and sharding gathers them in it. Biases, norms,
/// embeddings and the parameters of a user's own layers aren't among them, nor is a weight that is
/// tied to one of those. A compiled step needs no such list, since the compiler sees each product.
pub fn product_weights(module: &impl Module) -> HashSet<ParamId> {
    let mut finder = Finder::default();
    module.visit(&mut finder);
    &finder.factors - &finder.others
}

#[derive(Default)]
struct Finder {
    /// The kinds of the modules around the current parameter, outermost first.
    containers: Vec<String>,
    factors: HashSet<ParamId>,
    others: HashSet<ParamId>,
}

impl ModuleVisitor for Finder {
    fn enter_module(&mut self, _: &str, container: &str) {
        self.containers.push(container.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.containers.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let layer = self.containers.last().map_or("", String::as_str);
        let is_recurrent = self.containers.iter().any(|container| container == RECURRENT_GATE);
        if D >= 2 && PRODUCT_LAYERS.contains(&layer) && !is_recurrent {
            self.factors.insert(param.id);
        } else {
            self.others.insert(param.id);
        }
    }
}
