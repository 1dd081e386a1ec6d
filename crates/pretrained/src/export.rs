use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::module::Module;
use burn::tensor::TensorData;
use nilas_core::files::write_tensors;
use nilas_core::internal::{Convention, FileLayout, check_tied_adapters, guarded};
use nilas_core::{Error, Result};

use crate::Names;
use crate::slots::slots;

/// Writes `model` as safetensors with PyTorch's names and layouts, for `load_state_dict` or
/// `from_pretrained`. LoRA adapters are merged into their weights. The file is whole or absent.
///
/// In a program that trains, call it inside the trainer's `with_whole_model`, which is right on any
/// number of ranks, sharded or not.
pub fn export(model: &impl Module, names: &Names, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    if path.extension().is_none_or(|extension| extension != "safetensors") {
        return Err(Error::writing(path, "an export's name must end in .safetensors"));
    }
    let rules = names.compile()?;
    check_tied_adapters(model)?;
    let layout = FileLayout::of(Convention::PyTorch);
    let slots = guarded(|| slots(&model.clone().materialize(), &rules, &layout))?;
    let mut tensors = BTreeMap::new();
    let mut untransposed = BTreeSet::new();
    for slot in slots {
        if let Some(counter) = &slot.counter {
            let none = TensorData::new(vec![0_i64], Vec::<usize>::new());
            tensors.entry(counter.clone()).or_insert(none);
        }
        if slot.is_linear && !slot.is_transposed {
            untransposed.insert(slot.name.clone());
        }
        tensors.insert(slot.name.clone(), slot.transpose_if_needed(slot.data.clone()));
    }
    let record = FileLayout::metadata(Convention::PyTorch, untransposed)?;
    let metadata: Vec<_> = record.iter().map(|(key, value)| (*key, value.as_str())).collect();
    write_tensors(path, &Vec::from_iter(tensors), &metadata)
}
