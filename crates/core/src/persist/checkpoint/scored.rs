//! The weights that earned a checkpoint its score. Everything that uses a checkpoint as a model, and
//! not to resume training, gets them here.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use burn::module::Module;
use burn::tensor::TensorData;
use serde::de::DeserializeOwned;

use super::{Checkpoint, Manifest, WEIGHTS, is_checkpoint};
use crate::api::weights::{Convention, FileLayout, note_loaded};
use crate::files::tensor_reader::TensorReader;
use crate::files::tensors::write_tensors;
use crate::persist::checksum::tensor_checksum;
use crate::persist::frozen::Fingerprints;
use crate::sharding::Table;
use crate::{Error, Result, ensure};

/// The weights that validation saw, by path.
#[derive(Debug)]
pub struct ScoredWeights {
    /// Those that the checkpoint holds, as a module holds them.
    pub stored: HashMap<String, TensorData>,
    /// The frozen ones that it leaves to the program.
    pub left_out: Fingerprints,
}

impl ScoredWeights {
    /// Reads them from a checkpoint, sharded or not, and reads nothing else.
    pub fn read(path: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::read_scored(path, None, &[])?;
        let stored = checkpoint.scored_weights();
        let mut left_out = checkpoint.manifest.left_out;
        left_out.retain(|path, _| !stored.contains_key(path));
        Ok(Self { stored, left_out })
    }
}

impl Manifest {
    /// The prefix of the tensors that replaced the weights during validation, if any did.
    fn average_prefix(&self) -> Option<String> {
        self.averaged.as_ref().map(|name| format!("{name}."))
    }

    /// The names of the scored weights' tensors, and of those of the named `states`.
    fn scored_names(&self, states: &[&str]) -> BTreeSet<String> {
        let in_parts = self.parts.iter().flat_map(|parts| parts.shapes.keys());
        let all: BTreeSet<_> = self.checksums.keys().chain(in_parts).collect();
        let average = self.average_prefix();
        let states = states.iter().map(|name| format!("{name}."));
        let prefixes: Vec<_> = states.chain(average.clone()).collect();
        let is_averaged =
            |path| average.as_ref().is_some_and(|prefix| all.contains(&format!("{prefix}{path}")));
        let wanted = all.iter().filter(|name| match name.strip_prefix(WEIGHTS) {
            Some(path) => !is_averaged(path),
            None => prefixes.iter().any(|prefix| name.starts_with(prefix)),
        });
        wanted.map(|name| name.to_string()).collect()
    }
}

impl Checkpoint {
    /// Reads only the scored weights and the tensors of the named `states`, one tensor at a time. Of
    /// those that `table` shards, it keeps this rank's shard.
    pub(crate) fn read_scored(path: &Path, table: Option<&Table>, states: &[&str]) -> Result<Self> {
        let manifest = Manifest::read(path)?;
        let wanted = manifest.scored_names(states);
        let file = TensorReader::open(path)?;
        let mut tensors = Vec::new();
        for (name, checksum) in manifest.checksums.iter().filter(|(name, _)| wanted.contains(*name))
        {
            let data = file.read(name)?;
            if tensor_checksum(&data) != *checksum {
                return Err(Error::reading(path, format!("the tensor {name} is damaged")));
            }
            let shard = table.and_then(|table| table.shard_of_stored(name, &data));
            tensors.push((name.clone(), shard.unwrap_or(data)));
        }
        let mut checkpoint = Self { manifest, tensors, table: table.cloned() };
        checkpoint.read_parts(path, |name| wanted.contains(name))?;
        Ok(checkpoint)
    }

    fn averages(&self) -> HashMap<String, TensorData> {
        self.manifest.average_prefix().map(|prefix| self.under(&prefix)).unwrap_or_default()
    }

    /// Integers aren't averaged, nor are frozen weights under `skip_frozen`.
    fn scored_weights(&self) -> HashMap<String, TensorData> {
        let mut weights = self.under(WEIGHTS);
        weights.extend(self.averages());
        weights
    }

    /// Gives `task` the weights that validation saw: the averages if the run kept any, and otherwise
    /// the trained ones. If frozen ones were left out, it must have those already.
    ///
    /// To evaluate a task that has a state or a `setup`, or is sharded, use the trainer's
    /// `with_checkpoint` instead.
    pub fn load_weights(&self, task: &mut impl Module) -> Result<()> {
        self.give(task, self.scored_weights()).map(note_loaded)
    }

    /// As [`load_weights`](Self::load_weights), but it is an error if the checkpoint holds no averages
    /// from [`WeightAveraging`](crate::WeightAveraging).
    pub fn load_averaged_weights(&self, task: &mut impl Module) -> Result<()> {
        ensure!(!self.averages().is_empty(), "the checkpoint holds no averaged weights");
        self.load_weights(task)
    }

    /// Gives `task` the weights that the optimizer was updating, even if validation saw an average.
    pub fn load_unaveraged_weights(&self, task: &mut impl Module) -> Result<()> {
        self.give(task, self.under(WEIGHTS)).map(note_loaded)
    }

    /// Makes a task from the saved hyperparameters and [loads its weights](Self::load_weights):
    /// Lightning's `load_from_checkpoint`.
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

    /// Writes the weights that validation saw in the checkpoint at `path`, sharded or not, as one
    /// safetensors file. They are under their paths, and the file records that layout.
    pub fn join(path: impl AsRef<Path>, destination: impl AsRef<Path>) -> Result<()> {
        let (path, destination) = (path.as_ref(), destination.as_ref());
        ensure!(
            !is_checkpoint(destination),
            "{} is a checkpoint, and would be lost",
            destination.display()
        );
        let ScoredWeights { stored, left_out } = ScoredWeights::read(path)?;
        ensure!(
            left_out.is_empty(),
            "{} leaves out frozen weights, so only the program that has them can export it",
            path.display()
        );
        let layout = FileLayout::metadata(Convention::Nilas, BTreeSet::new())?;
        let metadata: Vec<_> = layout.iter().map(|(key, value)| (*key, value.as_str())).collect();
        write_tensors(destination, &Vec::from_iter(stored), &metadata)
    }
}
