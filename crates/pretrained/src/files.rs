//! Reads the tensors of weight files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use burn_store::burn_pack::Tensor as Stored;
use burn_store::pytorch_reader::PytorchReader;
use burn_store::{ModuleStore, SafetensorsStore, bridge};
use nilas_core::internal::{
    Convention, FileLayout, Fingerprint, ScoredWeights, guarded, is_checkpoint,
};
use nilas_core::{Error, Result, ensure};
use serde::Deserialize;

use crate::origin::Origin;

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
    pub layout: FileLayout,
    /// The frozen weights that a Nilas checkpoint expects the model to have already.
    pub left_out: BTreeMap<String, Fingerprint>,
}

/// A kind of file. Its first bytes tell, since names such as `model_best.pth.tar` don't.
enum Format {
    Safetensors,
    Index,
    PyTorch,
}

fn format_of(path: &Path) -> Result<Format> {
    const MAX_HEADER_BYTES: u64 = 100_000_000;
    if !path.is_file() {
        return Err(Error::reading(path, "it isn't a file"));
    }
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(512).read_to_end(&mut start));
    read.map_err(|cause| Error::reading(path, cause))?;
    if let Some((len, [b'{', ..])) = start.split_first_chunk()
        && u64::from_le_bytes(*len) <= MAX_HEADER_BYTES
    {
        return Ok(Format::Safetensors);
    }
    let problem =
        match start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start() {
            [b'{', ..] => return Ok(Format::Index),
            [] => "it is empty",
            [b'<', ..] => "it is a web page, so its download has failed",
            [0x1f, 0x8b, ..] => "it is compressed with gzip; unpack it first",
            text if text.starts_with(b"version https://git-lfs") => {
                "it is a Git LFS pointer; fetch the weights with git lfs pull"
            }
            _ => return Ok(Format::PyTorch),
        };
    Err(Error::reading(path, problem))
}

pub(crate) fn read_usual(origin: &Origin) -> Result<Contents> {
    read(&origin.require(&USUAL_FILES)?.contents, origin)
}

pub(crate) fn read(path: &Path, origin: &Origin) -> Result<Contents> {
    if is_checkpoint(path) {
        let ScoredWeights { stored, left_out } = ScoredWeights::read(path)?;
        let tensors = stored
            .into_iter()
            .map(|(name, data)| (name.clone(), bridge::from_data(data, name, None)));
        let layout = FileLayout::of(Convention::Nilas);
        return Ok(Contents { tensors: tensors.collect(), layout, left_out });
    }
    let (tensors, layout) = match format_of(path)? {
        Format::Safetensors => (read_one(path)?, FileLayout::read(path, Convention::PyTorch)?),
        Format::Index => (read_shards(path, origin)?, FileLayout::of(Convention::PyTorch)),
        Format::PyTorch => (read_one(path)?, FileLayout::of(Convention::PyTorch)),
    };
    if tensors.is_empty() {
        return Err(Error::reading(path, "it holds no tensor"));
    }
    Ok(Contents { tensors, layout, left_out: BTreeMap::new() })
}

fn read_one(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let format = format_of(path)?;
    let read = || match format {
        Format::Safetensors => {
            SafetensorsStore::from_file(path).get_all_tensors().cloned().map_err(Error::invalid)
        }
        Format::PyTorch => {
            let reader = PytorchReader::new(path).map_err(|cause| {
                Error::invalid(format!(
                    "it is no safetensors file, nor a sound one of PyTorch's: {cause}"
                ))
            })?;
            let tensors = reader.into_tensors().into_iter();
            Ok(tensors.map(|(name, one)| (name, bridge::from_pytorch(one))).collect())
        }
        Format::Index => Err(Error::invalid("it is JSON, where a shard of weights should be")),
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
        let own = read_one(&origin.require(&[shard])?.contents)?.into_iter();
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
