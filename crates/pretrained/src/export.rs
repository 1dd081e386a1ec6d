use std::collections::BTreeMap;
use std::path::Path;

use burn::module::Module;
use burn::tensor::TensorData;
use nilas_core::files::write_tensors;
use nilas_core::internal::guarded;
use nilas_core::{Error, Result};

use crate::Names;
use crate::slots::{Convention, slots};

/// Writes `model` as safetensors with PyTorch's names and layouts, for `load_state_dict` or
/// `from_pretrained`. LoRA adapters are merged into their weights. The file is whole or absent.
pub fn export(model: &impl Module, names: &Names, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    if path.extension().is_none_or(|extension| extension != "safetensors") {
        return Err(Error::writing(path, "an export's name must end in .safetensors"));
    }
    let rules = names.compile()?;
    let slots = guarded(|| slots(&model.clone().materialize(), &rules, Convention::PyTorch))?;
    let mut tensors = BTreeMap::new();
    for slot in slots {
        if let Some(counter) = &slot.counter {
            let none = TensorData::new(vec![0_i64], Vec::<usize>::new());
            tensors.entry(counter.clone()).or_insert(none);
        }
        tensors.insert(slot.name.clone(), slot.turn(slot.data.clone()));
    }
    write_tensors(path, &Vec::from_iter(tensors), &[("format", "pt")])
}
