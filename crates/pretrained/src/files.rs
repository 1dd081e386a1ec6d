//! Reads the tensors of weight files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn_store::burn_pack::Tensor as Stored;
use burn_store::pytorch_reader::PytorchReader;
use burn_store::{ModuleStore, SafetensorsStore, bridge};
use nilas_core::internal::{guarded, is_checkpoint};
use nilas_core::{Checkpoint, Error, Result, ensure};
use serde::Deserialize;

use crate::origin::Origin;
use crate::slots::Convention;

/// What transformers and timm call a model's weights, in the order that they prefer them.
const USUAL_FILES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const MAX_INDEX_BYTES: u64 = 100 << 20;

/// A file's tensors, each of which is read when it is needed.
pub(crate) struct Contents {
    pub tensors: BTreeMap<String, Stored>,
    pub convention: Convention,
}

pub(crate) fn read_usual(origin: &Origin) -> Result<Contents> {
    for name in USUAL_FILES {
        if let Some(path) = origin.find(name)? {
            return read(&path, origin);
        }
    }
    Err(Error::invalid(format!("{origin} has none of {}", USUAL_FILES.join(", "))))
}

pub(crate) fn read(path: &Path, origin: &Origin) -> Result<Contents> {
    if is_checkpoint(path) {
        let stored = Checkpoint::read(path)?.stored_weights().into_iter();
        let tensors =
            stored.map(|(name, data)| (name.clone(), bridge::from_data(data, name, None)));
        return Ok(Contents { tensors: tensors.collect(), convention: Convention::Nilas });
    }
    let is_index = path.extension().is_some_and(|extension| extension == "json");
    let tensors = if is_index { read_shards(path, origin)? } else { read_one(path)? };
    if tensors.is_empty() {
        return Err(Error::reading(path, "it holds no tensor"));
    }
    Ok(Contents { tensors, convention: Convention::PyTorch })
}

fn read_one(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let read = || match path.extension().and_then(|extension| extension.to_str()) {
        Some("safetensors") => {
            SafetensorsStore::from_file(path).get_all_tensors().cloned().map_err(Error::invalid)
        }
        Some("bin" | "pt" | "pth" | "ckpt") => {
            let tensors = PytorchReader::new(path).map_err(Error::invalid)?.into_tensors();
            Ok(tensors.into_iter().map(|(name, one)| (name, bridge::from_pytorch(one))).collect())
        }
        _ => Err(Error::invalid("weight files end in .safetensors, .bin, .pt, .pth or .ckpt")),
    };
    guarded(read).map_err(|cause| Error::reading(path, cause))
}

fn read_shards(path: &Path, origin: &Origin) -> Result<BTreeMap<String, Stored>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if path.metadata().is_ok_and(|file| file.len() > MAX_INDEX_BYTES) {
        return Err(Error::reading(path, "it is above the limit of 100 MiB for an index"));
    }
    let text = std::fs::read_to_string(path).map_err(|cause| Error::reading(path, cause))?;
    let Index { weight_map } = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| Error::reading(path, format!("it is no index of shards: {cause}")))?;
    let mut tensors = BTreeMap::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        if Path::new(shard).file_name().is_none_or(|name| name != shard.as_str()) {
            return Err(Error::reading(path, format!("the shard {shard:?} isn't beside it")));
        }
        let own = read_one(&origin.require(shard)?)?.into_iter();
        tensors.extend(own.filter(|(name, _)| weight_map.get(name) == Some(shard)));
    }
    for (name, shard) in &weight_map {
        ensure!(
            tensors.contains_key(name),
            "{} puts {name} in {shard}, which lacks it",
            path.display()
        );
    }
    Ok(tensors)
}
