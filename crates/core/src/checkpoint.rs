//! The checkpoint file, which `docs/formats.md` describes.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::module::Module;
use burn::tensor::TensorData;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Error, Progress, Result, Weights, files};

const FORMAT_VERSION: u64 = 1;
const MANIFEST_KEY: &str = "nilas";
const WEIGHTS: &str = "weights.";

/// A part of a run whose state checkpoints keep.
pub trait Stateful {
    /// The state, as JSON.
    fn state(&self) -> Result<Value>;

    /// Takes back what [`state`](Self::state) gave.
    fn restore(&mut self, state: Value) -> Result<()>;
}

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    format_version: u64,
    progress: Progress,
    hyperparameters: Value,
    states: BTreeMap<String, Value>,
    checksums: BTreeMap<String, String>,
}

/// A run as it stood at a step boundary.
#[derive(Debug)]
pub struct Checkpoint {
    manifest: Manifest,
    tensors: Vec<(String, TensorData)>,
}

fn checksums(tensors: &[(String, TensorData)]) -> BTreeMap<String, String> {
    tensors
        .iter()
        .map(|(name, data)| (name.clone(), format!("{:016x}", xxh3_64(data.as_bytes()))))
        .collect()
}

impl Checkpoint {
    pub(crate) fn new(
        progress: Progress,
        hyperparameters: Value,
        states: BTreeMap<String, Value>,
        weights: &Weights,
        mut tensors: Vec<(String, TensorData)>,
    ) -> Result<Self> {
        tensors.extend(
            weights.to_data()?.into_iter().map(|(path, data)| (format!("{WEIGHTS}{path}"), data)),
        );
        let checksums = checksums(&tensors);
        Ok(Self {
            manifest: Manifest {
                format_version: FORMAT_VERSION,
                progress,
                hyperparameters,
                states,
                checksums,
            },
            tensors,
        })
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        files::write_tensors(
            path,
            &self.tensors,
            (MANIFEST_KEY, &serde_json::to_string(&self.manifest)?),
        )
    }

    /// Reads a checkpoint, and checks its tensors against their checksums.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = files::read_tensors(path)?;
        let damaged = |cause| Error::reading(path, format!("its manifest is damaged ({cause})"));
        let manifest = file
            .metadata
            .get(MANIFEST_KEY)
            .ok_or_else(|| Error::reading(path, "it is no Nilas checkpoint"))?;
        let manifest: Value = serde_json::from_str(manifest).map_err(damaged)?;
        let version = &manifest["format_version"];
        if version != FORMAT_VERSION {
            return Err(Error::reading(
                path,
                format!("its format is version {version}, and this Nilas reads {FORMAT_VERSION}"),
            ));
        }
        let manifest: Manifest = serde_json::from_value(manifest).map_err(damaged)?;
        let tensors: Vec<_> = file.tensors.into_iter().collect();
        let found = checksums(&tensors);
        let differs = |name: &&String| found.get(*name) != manifest.checksums.get(*name);
        if let Some(name) = found.keys().chain(manifest.checksums.keys()).find(differs) {
            return Err(Error::reading(path, format!("the tensor {name} is damaged")));
        }
        Ok(Self { manifest, tensors })
    }

    /// How far the run had come.
    pub fn progress(&self) -> &Progress {
        &self.manifest.progress
    }

    /// What the task gave as its hyperparameters.
    pub fn hyperparameters(&self) -> &Value {
        &self.manifest.hyperparameters
    }

    /// Gives `task` the saved weights.
    pub fn load_weights(&self, task: &mut impl Module) -> Result<()> {
        let weight = |(name, data): &(String, TensorData)| {
            Some((name.strip_prefix(WEIGHTS)?.to_owned(), data.clone()))
        };
        Weights::load(task, self.tensors.iter().filter_map(weight).collect::<HashMap<_, _>>())
    }
}
