//! The checkpoint file, which `docs/checkpoints.md` describes.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::module::Module;
use burn::tensor::TensorData;
use nilas_kernels::AnyTensor;
use nilas_kernels::internal::HostCopy;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Error, Progress, Result, Weights, files};

const FORMAT_VERSION: u64 = 1;
const MANIFEST_KEY: &str = "nilas";
const CHECKSUM_KEY: &str = "nilas_checksum";
const WEIGHTS: &str = "weights.";

/// A part of a run whose state checkpoints keep.
#[allow(unused_variables)]
pub trait Stateful {
    /// The state, as JSON.
    fn state(&self) -> Result<Value> {
        Ok(Value::Null)
    }

    /// Takes back what [`state`](Self::state) gave.
    fn restore(&mut self, state: Value) -> Result<()> {
        Ok(())
    }

    /// The float tensors of the state, by name.
    fn tensors(&self) -> Result<Vec<(String, AnyTensor)>> {
        Ok(Vec::new())
    }

    /// Takes back what [`tensors`](Self::tensors) gave, after [`restore`](Self::restore).
    fn restore_tensors(&mut self, tensors: HashMap<String, TensorData>) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Contents {
    Everything,
    WeightsOnly,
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

fn checksum(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

/// Each covers a tensor's type and shape too.
fn checksums(tensors: &[(String, TensorData)]) -> BTreeMap<String, String> {
    let of_tensor = |(name, data): &(String, TensorData)| {
        let axes: String = data.shape().iter().map(|len| format!(" {len}")).collect();
        let seed = xxh3_64(format!("{}{axes}", files::type_name(data.dtype())).as_bytes());
        (name.clone(), format!("{:016x}", xxh3_64_with_seed(data.as_bytes(), seed)))
    };
    tensors.iter().map(of_tensor).collect()
}

/// A checkpoint whose tensors are on their way to the host.
pub(crate) struct Snapshot {
    manifest: Manifest,
    names: Vec<String>,
    copy: HostCopy,
}

impl Snapshot {
    pub fn start(
        progress: Progress,
        hyperparameters: Value,
        states: BTreeMap<String, Value>,
        weights: &Weights,
        mut tensors: Vec<(String, AnyTensor)>,
    ) -> Result<Self> {
        tensors.extend(
            weights.iter().map(|(path, weight)| (format!("{WEIGHTS}{path}"), weight.clone())),
        );
        let ((names, tensors), checksums) = (tensors.into_iter().unzip(), BTreeMap::new());
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            progress,
            hyperparameters,
            states,
            checksums,
        };
        Ok(Self { manifest, names, copy: HostCopy::start(tensors)? })
    }

    pub fn finish(self) -> Result<Checkpoint> {
        let tensors: Vec<_> = self.names.into_iter().zip(self.copy.finish()?).collect();
        Ok(Checkpoint {
            manifest: Manifest { checksums: checksums(&tensors), ..self.manifest },
            tensors,
        })
    }
}

impl Checkpoint {
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let manifest = serde_json::to_string(&self.manifest)?;
        files::write_tensors(
            path,
            &self.tensors,
            &[(MANIFEST_KEY, &manifest), (CHECKSUM_KEY, &checksum(&manifest))],
        )
    }

    /// Reads a checkpoint, and checks all of it against its checksums.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = files::read_tensors(path)?;
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::reading(path, format!("its manifest is damaged ({cause})"))
        };
        let text = file
            .metadata
            .get(MANIFEST_KEY)
            .ok_or_else(|| Error::reading(path, "it is no Nilas checkpoint"))?;
        if file.metadata.get(CHECKSUM_KEY) != Some(&checksum(text)) {
            return Err(damaged(&"its checksum differs"));
        }
        let manifest: Value = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        let version = &manifest["format_version"];
        if version != FORMAT_VERSION {
            return Err(Error::reading(
                path,
                format!("its format is version {version}, and this Nilas reads {FORMAT_VERSION}"),
            ));
        }
        let mut counters =
            manifest["progress"].as_object().into_iter().flat_map(|progress| progress.values());
        if counters.any(|count| count.as_u64() > Some(1 << 53)) {
            return Err(damaged(&"a counter is impossible"));
        }
        let manifest: Manifest =
            serde_json::from_value(manifest).map_err(|cause| damaged(&cause))?;
        let tensors: Vec<_> = file.tensors.into_iter().collect();
        let found = checksums(&tensors);
        let differs = |name: &&String| found.get(*name) != manifest.checksums.get(*name);
        if let Some(name) = found.keys().chain(manifest.checksums.keys()).find(differs) {
            return Err(Error::reading(path, format!("the tensor {name} is damaged")));
        }
        Ok(Self { manifest, tensors })
    }

    pub(crate) fn state(&self, name: &str) -> Option<&Value> {
        self.manifest.states.get(name)
    }

    /// How far the run had come.
    pub fn progress(&self) -> &Progress {
        &self.manifest.progress
    }

    /// What the task gave as its hyperparameters.
    pub fn hyperparameters(&self) -> &Value {
        &self.manifest.hyperparameters
    }

    /// Makes a task from the saved hyperparameters and gives it the saved weights: Lightning's
    /// `load_from_checkpoint`.
    pub fn load<H: DeserializeOwned, T: Module>(
        &self,
        make: impl FnOnce(H) -> Result<T>,
    ) -> Result<T> {
        let hyperparameters = H::deserialize(self.hyperparameters()).map_err(|cause| {
            Error::invalid(format!("the checkpoint's hyperparameters don't fit: {cause}"))
        })?;
        let mut task = make(hyperparameters)?;
        self.load_weights(&mut task)?;
        Ok(task)
    }

    /// Gives `task` the saved weights.
    pub fn load_weights(&self, task: &mut impl Module) -> Result<()> {
        Weights::load(task, self.under(WEIGHTS))
    }

    /// Gives `task` the averages that [`WeightAveraging`](crate::WeightAveraging) had formed.
    pub fn load_averaged_weights(&self, task: &mut impl Module) -> Result<()> {
        let averages = self.under("WeightAveraging.0.");
        crate::ensure!(!averages.is_empty(), "the checkpoint holds no averaged weights");
        Weights::load(task, averages)
    }

    pub(crate) fn under(&self, prefix: &str) -> HashMap<String, TensorData> {
        let part = |(name, data): &(String, TensorData)| {
            Some((name.strip_prefix(prefix)?.to_owned(), data.clone()))
        };
        self.tensors.iter().filter_map(part).collect()
    }
}
