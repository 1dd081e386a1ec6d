//! A model's tensors, as a file has them.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, Int, Tensor, TensorData};
use nilas_core::internal::{Convention, FieldTracker, FileLayout, transposed};
use nilas_core::{Result, ensure};

use crate::names::Rules;

/// One place of a tensor in a model. Tied parameters have several.
pub(crate) struct Slot {
    pub id: ParamId,
    pub path: String,
    /// Its name in the file.
    pub name: String,
    /// Whether it is a `Linear`'s weight.
    pub is_linear: bool,
    /// Whether the file has it transposed.
    pub is_transposed: bool,
    /// Whether it is part of a reparameterization, such as a LoRA adapter.
    pub is_added: bool,
    /// PyTorch's count of batches beside it, which Burn's `BatchNorm` doesn't keep.
    pub counter: Option<String>,
    pub data: TensorData,
}

impl Slot {
    /// Converts from the model's layout to the file's, or back.
    pub fn transpose_if_needed(&self, data: TensorData) -> TensorData {
        if self.is_transposed { transposed(data) } else { data }
    }

    pub fn shape_in_file(&self) -> Vec<usize> {
        let mut shape = self.data.shape().to_vec();
        if self.is_transposed {
            shape.reverse();
        }
        shape
    }
}

pub(crate) fn slots(model: &impl Module, rules: &Rules, layout: &FileLayout) -> Result<Vec<Slot>> {
    // This brings running statistics up to date.
    nilas_core::Weights::of(model);
    let mut lister = Lister { rules, layout, fields: FieldTracker::default(), slots: Vec::new() };
    model.visit(&mut lister);
    let mut paths = HashMap::new();
    for slot in &lister.slots {
        let other = paths.insert(&slot.name, &slot.path).unwrap_or(&slot.path);
        ensure!(*other == slot.path, "{other} and {} are both named {}", slot.path, slot.name);
    }
    Ok(lister.slots)
}

struct Lister<'a> {
    rules: &'a Rules,
    layout: &'a FileLayout,
    fields: FieldTracker,
    slots: Vec<Slot>,
}

impl Lister<'_> {
    fn add(&mut self, id: ParamId, data: TensorData) {
        let convention = self.layout.convention;
        let name = self.rules.name_in_file(&self.fields.name(convention));
        let is_linear = self.fields.is_linear_weight() && data.shape().len() == 2;
        // A file that records its layout knows it better than the program does.
        let is_transposed = match &self.layout.untransposed {
            Some(names) => !names.contains(&name),
            None => self.rules.transposes(&name),
        };
        self.slots.push(Slot {
            id,
            path: self.fields.name(Convention::Nilas),
            name,
            is_linear,
            is_transposed: is_linear && convention == Convention::PyTorch && is_transposed,
            is_added: self.fields.is_in_adapter(),
            counter: self.fields.counter(convention).map(|name| self.rules.name_in_file(&name)),
            data,
        });
    }
}

impl ModuleVisitor for Lister<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.fields.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.fields.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param.id, param.val().into_data());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, param.val().into_data());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        // A GPU holds them as integers, and a file as bytes.
        self.add(param.id, param.val().into_data().convert::<bool>());
    }
}
