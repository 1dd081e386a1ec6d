//! The checkpoint file, which `docs/checkpoints.md` describes.

mod scored;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use burn::module::{Module, ParamId};
use burn::tensor::TensorData;
use nilas_kernels::AnyTensor;
use nilas_kernels::device::HostCopy;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::scored::ScoredWeights;
use super::checksum::{checksum, checksums};
use super::frozen::{self, Fingerprints};
use super::parts::{self, Parts};
use crate::api::weights::Form;
use crate::base::json::check_depth;
use crate::files::tensors::{read_metadata, read_tensors, write_tensors};
use crate::sharding::Table;
use crate::{Error, Progress, Result, Weights};

/// Of checkpoints and of `run.json`.
pub(crate) const FORMAT_VERSION: u64 = 2;
/// Of checkpoints that have parts.
const SHARDED_VERSION: u64 = 3;
const MANIFEST_KEY: &str = "nilas";
const CHECKSUM_KEY: &str = "nilas_checksum";
/// A safetensors header holds 100 MB, and escapes the manifest's quotes.
const MAX_MANIFEST_BYTES: usize = 48 << 20;
pub(crate) const WEIGHTS: &str = "weights.";
/// The name of the task's own state.
pub(crate) const TASK: &str = "task.0";
/// Before the names of what a run had when it was stopped within an epoch, before it ended that epoch.
pub(crate) const BEFORE_STOP: &str = "before_stop.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Contents {
    Everything,
    WeightsOnly,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub format_version: u64,
    /// Empty in format 1, in a file of weights only.
    #[serde(default)]
    pub run_id: String,
    pub progress: Progress,
    #[serde(default)]
    pub progress_before_stop: Option<Progress>,
    pub hyperparameters: Value,
    /// The program's settings that the task's hyperparameters of the same names replace there.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replaced_settings: BTreeMap<String, Value>,
    pub states: BTreeMap<String, Value>,
    /// The state whose tensors are the weights that validation saw, if those are others.
    #[serde(default)]
    pub averaged: Option<String>,
    pub checksums: BTreeMap<String, String>,
    /// The frozen weights that the file doesn't hold. In a snapshot, those that it needn't.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub left_out: Fingerprints,
    /// Where its sharded tensors are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parts: Option<Parts>,
    /// Of its own text.
    #[serde(skip)]
    pub checksum: String,
}

impl Manifest {
    /// Reads and checks a checkpoint's manifest, and none of its tensors.
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_metadata(path)?)
    }

    fn parse(path: &Path, metadata: &HashMap<String, String>) -> Result<Self> {
        let damaged = |cause: &dyn std::fmt::Display| {
            Error::reading(path, format!("its manifest is damaged ({cause})"))
        };
        let text = metadata.get(MANIFEST_KEY);
        let text = text.ok_or_else(|| Error::reading(path, "it is no Nilas checkpoint"))?;
        let checksum = checksum(text);
        if metadata.get(CHECKSUM_KEY) != Some(&checksum) {
            return Err(damaged(&"its checksum differs"));
        }
        let json: Value = serde_json::from_str(text).map_err(|cause| damaged(&cause))?;
        let version = &json["format_version"];
        if !version.as_u64().is_some_and(|version| (1..=SHARDED_VERSION).contains(&version)) {
            let problem = format!(
                "its format is version {version}, and this Nilas reads 1 to {SHARDED_VERSION}"
            );
            return Err(Error::reading(path, problem));
        }
        let progresses = ["progress", "progress_before_stop"].map(|name| json[name].as_object());
        let mut counters = progresses.into_iter().flatten().flat_map(|progress| progress.values());
        if counters.any(|count| count.as_u64() > Some(1 << 53)) {
            return Err(damaged(&"a counter is impossible"));
        }
        let mut manifest = Self::deserialize(&json).map_err(|cause| damaged(&cause))?;
        manifest.checksum = checksum;
        if manifest.format_version == 1 {
            manifest.upgrade();
        }
        if let Some(parts) = &mut manifest.parts {
            super::upgrade::forget_incomplete_tensors(parts, &manifest.states);
        }
        Ok(manifest)
    }

    /// Moves what format 1 had elsewhere to where format 2 has it.
    fn upgrade(&mut self) {
        let id = self.states.get("loop").and_then(|state| state["run_id"].as_str());
        self.run_id = id.unwrap_or_default().to_owned();
        self.averaged = Some("WeightAveraging.0".into());
        for index in 0.. {
            let Some(optimizer) = self.states.get(&format!("optimizer.{index}")) else { break };
            if !optimizer["schedule"].is_null() {
                self.states.insert(format!("schedule.{index}"), optimizer["schedule"].clone());
            }
        }
    }
}

/// Whether the file at `path` says that it is a checkpoint.
pub fn is_checkpoint(path: &Path) -> bool {
    read_metadata(path).is_ok_and(|metadata| metadata.contains_key(MANIFEST_KEY))
}

/// The hyperparameters of the checkpoint at `path`, with the program's settings as the user gave
/// them. It reads no tensors.
pub fn hyperparameters_of(path: &Path) -> Result<Value> {
    let Manifest { mut hyperparameters, replaced_settings, .. } = Manifest::read(path)?;
    if let Some(fields) = hyperparameters.as_object_mut() {
        fields.extend(replaced_settings);
    }
    Ok(hyperparameters)
}

/// A run as it stood at a step boundary.
#[derive(Debug)]
pub struct Checkpoint {
    pub(crate) manifest: Manifest,
    tensors: Vec<(String, TensorData)>,
    /// How its tensors are sharded, once this rank has taken its share of them.
    table: Option<Table>,
}

/// States and tensors by name, on their way into a checkpoint. It holds tensors, and copies none.
#[derive(Clone, Default)]
pub(crate) struct Entries {
    pub states: BTreeMap<String, Value>,
    pub tensors: Vec<(String, AnyTensor)>,
    /// Integer and Boolean tensors, which are already on the host.
    pub discrete: Vec<(String, TensorData)>,
}

impl Entries {
    pub fn add(&mut self, name: String, state: Value, tensors: Vec<(String, AnyTensor)>) {
        self.tensors
            .extend(tensors.into_iter().map(|(key, tensor)| (format!("{name}.{key}"), tensor)));
        self.states.insert(name, state);
    }

    pub fn add_weights(&mut self, weights: &Weights) -> Result<()> {
        for (path, tensor) in weights.iter() {
            self.tensors.push((format!("{WEIGHTS}{path}"), tensor.clone()));
        }
        for (path, tensor) in weights.discrete() {
            self.discrete.push((format!("{WEIGHTS}{path}"), tensor.to_data()?));
        }
        Ok(())
    }

    /// Adds those of `parts` that a score depends on: the task's state, and the `averaged` weights.
    pub fn add_scored_parts(&mut self, parts: &Self, averaged: Option<&str>) {
        self.states.extend(parts.states.get(TASK).map(|state| (TASK.to_owned(), state.clone())));
        let owners = averaged.into_iter().chain([TASK]);
        let prefixes: Vec<_> = owners.map(|name| format!("{name}.")).collect();
        let is_scored = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
        self.tensors.extend(parts.tensors.iter().filter(|(name, _)| is_scored(name)).cloned());
    }

    /// Adds all of `other`, with `prefix` before its names.
    pub fn extend(&mut self, prefix: &str, other: Self) {
        fn rename<V>(prefix: &str, (name, value): (String, V)) -> (String, V) {
            (format!("{prefix}{name}"), value)
        }
        self.states.extend(other.states.into_iter().map(|entry| rename(prefix, entry)));
        self.tensors.extend(other.tensors.into_iter().map(|entry| rename(prefix, entry)));
        self.discrete.extend(other.discrete.into_iter().map(|entry| rename(prefix, entry)));
    }
}

/// A checkpoint whose tensors are on their way to the host.
pub(crate) struct Snapshot {
    manifest: Manifest,
    names: Vec<String>,
    copy: HostCopy,
    discrete: Vec<(String, TensorData)>,
}

impl Snapshot {
    /// `manifest` gets its states from `entries`.
    pub fn start(manifest: Manifest, entries: Entries) -> Result<Self> {
        check_depth(&manifest.hyperparameters, "the task's hyperparameters")?;
        let format_version =
            if manifest.parts.is_some() { SHARDED_VERSION } else { FORMAT_VERSION };
        let manifest = Manifest { format_version, states: entries.states, ..manifest };
        let (names, tensors) = entries.tensors.into_iter().unzip();
        Ok(Self { manifest, names, copy: HostCopy::start(tensors)?, discrete: entries.discrete })
    }

    /// Once the ranks have written them.
    pub fn set_checksums_of_parts(&mut self, checksums: Vec<String>) {
        self.manifest.parts.iter_mut().for_each(|parts| parts.checksums.clone_from(&checksums));
    }

    pub fn finish(mut self) -> Result<Checkpoint> {
        let mut tensors: Vec<_> = self.names.into_iter().zip(self.copy.finish()?).collect();
        tensors.extend(self.discrete);
        let mut checksums = checksums(&tensors);
        // What the end of a stopped epoch left as it was is stored once.
        tensors.retain(|(name, _)| {
            let twin = name.strip_prefix(BEFORE_STOP).and_then(|name| checksums.get(name));
            let is_twin = twin.is_some() && twin == checksums.get(name);
            if is_twin {
                checksums.remove(name);
            }
            !is_twin
        });
        self.manifest.left_out.retain(|path, first| {
            let name = format!("{WEIGHTS}{path}");
            checksums.get(&name) == Some(&first.checksum) && checksums.remove(&name).is_some()
        });
        tensors.retain(|(name, _)| checksums.contains_key(name));
        Ok(Checkpoint { manifest: Manifest { checksums, ..self.manifest }, tensors, table: None })
    }
}

impl Checkpoint {
    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        let manifest = serde_json::to_string(&self.manifest)?;
        if manifest.len() > MAX_MANIFEST_BYTES {
            let largest =
                self.manifest.states.iter().max_by_key(|(_, state)| state.to_string().len());
            let name = largest.map_or("", |(name, _)| name);
            let problem =
                format!("its states are above the limit of 48 MiB, and {name} is the largest");
            return Err(Error::writing(path, problem));
        }
        let metadata = [(MANIFEST_KEY, manifest.as_str()), (CHECKSUM_KEY, &checksum(&manifest))];
        write_tensors(path, &self.tensors, &metadata)
    }

    /// Reads a checkpoint, and checks all of it against its checksums. A sharded one's tensors are joined.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let mut checkpoint = Self::without_parts(path.as_ref())?;
        checkpoint.take_share(path.as_ref(), None, "")?;
        Ok(checkpoint)
    }

    /// As [`read`](Self::read), but the parts are only checked.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let checkpoint = Self::without_parts(path)?;
        if let Some(parts) = &checkpoint.manifest.parts {
            parts::Reader::new(path, parts)?.check()?;
        }
        Ok(checkpoint)
    }

    /// Reads the parts' tensors whose names have this `prefix`. Of all that `table` shards, it keeps
    /// only this rank's shard.
    pub(crate) fn take_share(
        &mut self,
        path: &Path,
        table: Option<&Table>,
        prefix: &str,
    ) -> Result<()> {
        for (name, data) in &mut self.tensors {
            if let Some(shard) = table.and_then(|table| table.shard_of_stored(name, data)) {
                *data = shard;
            }
        }
        self.table = table.cloned();
        self.read_parts(path, |name| name.starts_with(prefix))
    }

    /// Adds the `wanted` tensors of the parts, or this rank's shards of them.
    fn read_parts(&mut self, path: &Path, wanted: impl Fn(&str) -> bool) -> Result<()> {
        let Some(parts) = &self.manifest.parts else { return Ok(()) };
        let mut reader = parts::Reader::new(path, parts)?;
        for (name, shape) in parts.shapes.iter().filter(|(name, _)| wanted(name)) {
            let cut = self.table.as_ref().and_then(|table| table.cut_of_stored(name, shape));
            self.tensors.push((name.clone(), reader.read(name, cut)?));
        }
        Ok(())
    }

    pub(crate) fn without_parts(path: &Path) -> Result<Self> {
        let file = read_tensors(path)?;
        let manifest = Manifest::parse(path, &file.metadata)?;
        let tensors: Vec<_> = file.tensors.into_iter().collect();
        let found = checksums(&tensors);
        let differs = |name: &&String| found.get(*name) != manifest.checksums.get(*name);
        if let Some(name) = found.keys().chain(manifest.checksums.keys()).find(differs) {
            return Err(Error::reading(path, format!("the tensor {name} is damaged")));
        }
        Ok(Self { manifest, tensors, table: None })
    }

    /// How far the run had come.
    pub fn progress(&self) -> &Progress {
        &self.manifest.progress
    }

    /// What the task gave as its hyperparameters.
    pub fn hyperparameters(&self) -> &Value {
        &self.manifest.hyperparameters
    }

    /// Gives `task` some of this checkpoint's `weights`. If they are sharded, every rank calls it.
    /// Returns the ids of the float parameters that got values.
    pub(crate) fn give(
        &self,
        task: &mut impl Module,
        mut weights: HashMap<String, TensorData>,
    ) -> Result<Vec<ParamId>> {
        frozen::fill_in(&mut weights, &self.manifest.left_out, task, self.table.as_ref())?;
        Weights::give(Form::Held, task, weights)
    }

    pub(crate) fn under(&self, prefix: &str) -> HashMap<String, TensorData> {
        let part = |(name, data): &(String, TensorData)| {
            Some((name.strip_prefix(prefix)?.to_owned(), data.clone()))
        };
        self.tensors.iter().filter_map(part).collect()
    }
}
