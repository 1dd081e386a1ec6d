//! A model's tensors, as a file has them.

use std::collections::HashMap;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, Int, Tensor, TensorData};
use nilas_core::{Result, ensure};

use crate::names::Rules;

const NORMALIZATIONS: [&str; 5] =
    ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RmsNorm"];

/// Whose names and layouts a file has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Convention {
    PyTorch,
    Nilas,
}

/// One place of a tensor in a model. Tied parameters have several.
pub(crate) struct Slot {
    pub id: ParamId,
    pub path: String,
    /// In the file.
    pub name: String,
    /// Whether the file has it transposed.
    pub is_transposed: bool,
    /// Whether it is part of a reparameterization, such as a LoRA adapter.
    pub is_added: bool,
    /// PyTorch's count of batches beside it, which Burn's `BatchNorm` doesn't keep.
    pub counter: Option<String>,
    pub data: TensorData,
}

impl Slot {
    /// From the model's layout to the file's, or back.
    pub fn turn(&self, data: TensorData) -> TensorData {
        let (true, &[rows, columns]) = (self.is_transposed, data.shape().as_slice()) else {
            return data;
        };
        let (size, bytes) = (data.dtype().size(), data.as_bytes());
        let mut turned = Vec::with_capacity(bytes.len());
        for column in 0..columns {
            for row in 0..rows {
                turned.extend_from_slice(&bytes[(row * columns + column) * size..][..size]);
            }
        }
        TensorData::from_bytes_vec(turned, [columns, rows], data.dtype())
    }

    pub fn shape_in_file(&self) -> Vec<usize> {
        let mut shape = self.data.shape().to_vec();
        if self.is_transposed {
            shape.reverse();
        }
        shape
    }
}

pub(crate) fn slots(
    model: &impl Module,
    rules: &Rules,
    convention: Convention,
) -> Result<Vec<Slot>> {
    // This brings running statistics up to date.
    nilas_core::Weights::of(model);
    let mut lister = Lister { rules, convention, fields: Vec::new(), slots: Vec::new() };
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
    convention: Convention,
    /// Each with the kind of module that it is a field of.
    fields: Vec<(String, String)>,
    slots: Vec<Slot>,
}

impl Lister<'_> {
    fn add(&mut self, id: ParamId, data: TensorData) {
        let named = self.fields.iter().filter(|(_, container)| !container.starts_with("Enum:"));
        let mut parts: Vec<&str> = named.map(|(name, _)| name.as_str()).collect();
        let path = parts.join(".");
        let (field, layer) = match self.fields.last() {
            Some((field, container)) if self.convention == Convention::PyTorch => {
                (field.as_str(), container.strip_prefix("Struct:").unwrap_or_default())
            }
            _ => ("", ""),
        };
        let mut named = |field: Option<&'static str>| {
            if let (Some(last), Some(field)) = (parts.last_mut(), field) {
                *last = field;
            }
            self.rules.name_in_file(&parts.join("."))
        };
        let name = named(match (layer, field) {
            (_, "gamma") if NORMALIZATIONS.contains(&layer) => Some("weight"),
            (_, "beta") if NORMALIZATIONS.contains(&layer) => Some("bias"),
            ("PRelu", "alpha") => Some("weight"),
            _ => None,
        });
        let has_counter = (layer, field) == ("BatchNorm", "running_mean");
        let counter = has_counter.then(|| named(Some("num_batches_tracked")));
        let is_linear = (layer, field) == ("Linear", "weight") && data.shape().len() == 2;
        self.slots.push(Slot {
            id,
            path,
            is_transposed: is_linear && self.rules.transposes(&name),
            name,
            is_added: self.fields.iter().any(|(_, container)| container == "Reparameterization"),
            counter,
            data,
        });
    }
}

impl ModuleVisitor for Lister<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.fields.push((name.to_owned(), container.to_owned()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.fields.pop();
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
