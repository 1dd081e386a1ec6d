use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::tensor::TensorData;
use burn_store::bridge;
use nilas_core::internal::{Convention, guarded, load_held};
use nilas_core::{Error, Result, ensure};

use crate::Names;
use crate::files::{self, Contents};
use crate::origin::Origin;
use crate::slots::{Slot, slots};

/// Someone's weights: safetensors, PyTorch's files, shards of either, or a Nilas checkpoint.
///
/// A checkpoint gives the weights that its validation saw, which are the averages if it kept any.
pub struct Pretrained {
    source: PathBuf,
    origin: Origin,
    contents: Contents,
}

/// The names that a model and a file don't share, as the file would have them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// The model has them, and keeps its own values.
    pub missing: Vec<String>,
    /// Only the file has them.
    pub unexpected: Vec<String>,
}

impl Mismatch {
    /// Whether the model and the file have the same names.
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.unexpected.is_empty()
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |names: &[String]| if names.is_empty() { "none".into() } else { names.join(", ") };
        write!(
            f,
            "missing keys: {}; unexpected keys: {}",
            list(&self.missing),
            list(&self.unexpected)
        )
    }
}

impl Pretrained {
    /// Opens a file, an index of shards or a model's folder. If there is no such path, `source` is
    /// a Hugging Face name, `owner/model` or `owner/model@revision`, whose files go to the usual
    /// cache. `HF_HOME`, `HF_TOKEN`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` apply.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        let source = source.as_ref();
        let (origin, file) = match source.metadata() {
            Ok(facts) if facts.is_dir() => (Origin::Folder(source.to_owned()), None),
            Ok(_) => (Origin::Folder(source.with_file_name("")), Some(source)),
            Err(cause) => (Origin::on_hub(source, cause)?, None),
        };
        let contents = match file {
            Some(file) => files::read(file, &origin)?,
            None => files::read_usual(&origin)?,
        };
        Ok(Self { source: source.to_owned(), origin, contents })
    }

    /// Another of the model's files, such as `tokenizer.json`.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        Ok(self.origin.require(&[name])?.link)
    }

    /// Each tensor's name and shape.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.contents.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor.shape.as_slice()))
    }

    /// Gives `model` its weights, in the types and on the device that it has. Any missing or
    /// unexpected key is an error, which lists them all. After an error the model is unchanged.
    pub fn load(&self, model: &mut impl Module, names: &Names) -> Result<()> {
        self.give(model, names, true).map(drop)
    }

    /// As [`load`](Self::load), for the keys that both have: PyTorch's `strict=False`. It is still
    /// an error if a shape differs, or if no key is shared.
    pub fn load_partly(&self, model: &mut impl Module, names: &Names) -> Result<Mismatch> {
        self.give(model, names, false)
    }

    fn give(&self, model: &mut impl Module, names: &Names, is_strict: bool) -> Result<Mismatch> {
        let give = || {
            let rules = names.compile()?;
            let slots = slots(model, &rules, &self.contents.layout)?;
            let is_stored = |slot: &&Slot| self.contents.tensors.contains_key(&slot.name);
            let wanted = || slots.iter().filter(|slot| rules.loads(&slot.name));
            let found: Vec<_> = wanted().filter(is_stored).collect();

            let (kept, changed): (Vec<_>, Vec<_>) = wanted()
                .filter(|slot| self.contents.left_out.contains_key(&slot.name))
                .partition(|slot| self.contents.left_out[&slot.name].matches(slot.data.clone()));

            // A file may have a tied parameter under just one of its names.
            let found_ids: BTreeSet<_> = found.iter().chain(&kept).map(|slot| slot.id).collect();
            // PyTorch's files are of models without adapters.
            let is_optional = |slot: &Slot| {
                slot.is_added && self.contents.layout.convention == Convention::PyTorch
            };
            let missing =
                wanted().filter(|slot| !found_ids.contains(&slot.id) && !is_optional(slot));
            let known = slots.iter().flat_map(|slot| slot.counter.iter().chain([&slot.name]));
            let known: BTreeSet<_> = known.collect();
            let stored = self.contents.tensors.keys();
            let unexpected = stored.filter(|name| rules.loads(name) && !known.contains(name));
            let mismatch = Mismatch {
                missing: missing.map(|slot| slot.name.clone()).collect(),
                unexpected: unexpected.cloned().collect(),
            };

            let mut problems: Vec<_> = found.iter().filter_map(|slot| self.misfit(slot)).collect();
            if found.is_empty() {
                let example = self.contents.tensors.keys().next().map_or("", String::as_str);
                problems.push(format!("no key is shared; the file has names such as {example}"));
            }
            if !mismatch.is_empty() && (is_strict || found.is_empty()) {
                problems.push(mismatch.to_string());
            }
            if is_strict && !changed.is_empty() {
                problems.push(format!(
                    "the checkpoint leaves out frozen weights such as {}, so give the model the ones \
                     that the run began with first",
                    changed[0].name
                ));
            }
            ensure!(problems.is_empty(), "{}", problems.join("; "));
            let transposed = found.iter().filter(|slot| slot.is_transposed);
            self.contents
                .layout
                .check_is_certain(transposed.map(|slot| slot.data.shape().as_slice()))?;
            load_held(model, self.all_weights(&slots, &found)?, found.iter().map(|slot| slot.id))?;
            Ok(mismatch)
        };
        guarded(give)
            .map_err(|error| error.context(format!("can't load {}", self.source.display())))
    }

    fn misfit(&self, slot: &Slot) -> Option<String> {
        let (name, stored) = (&slot.name, &self.contents.tensors[&slot.name]);
        let (shape, wanted) = (stored.shape.as_slice(), slot.shape_in_file());
        // Burn has no tensor without axes.
        if shape != wanted && !(shape.is_empty() && wanted == [1]) {
            return Some(format!("{name} has the shape {shape:?}, and the model needs {wanted:?}"));
        }
        let (dtype, wanted) = (stored.dtype, slot.data.dtype());
        (dtype.is_float() != wanted.is_float())
            .then(|| format!("{name} has the type {dtype:?}, and the model needs {wanted:?}"))
    }

    /// By path: the file's where they were `found`, and otherwise the model's own.
    fn all_weights(&self, slots: &[Slot], found: &[&Slot]) -> Result<HashMap<String, TensorData>> {
        let mut loaded: HashMap<_, (&str, TensorData)> = HashMap::new();
        for slot in found {
            let data = bridge::to_data(&self.contents.tensors[&slot.name])
                .map_err(|cause| Error::invalid(format!("{} is damaged: {cause}", slot.name)))?;
            let data = TensorData::from_bytes_vec(
                data.as_bytes().to_vec(),
                slot.shape_in_file(),
                data.dtype(),
            );
            let data = slot.transpose_if_needed(data);
            if let Some((other, tied)) = loaded.get(&slot.id) {
                ensure!(
                    tied.as_bytes() == data.as_bytes(),
                    "{other} and {} are one parameter in the model, and differ in the file",
                    slot.name
                );
            }
            loaded.insert(slot.id, (&slot.name, data));
        }
        let mut seen = BTreeSet::new();
        let firsts = slots.iter().filter(|slot| seen.insert(slot.id));
        let weights = firsts.map(|slot| {
            let data = loaded.remove(&slot.id).map_or_else(|| slot.data.clone(), |(_, data)| data);
            (slot.path.clone(), data)
        });
        Ok(weights.collect())
    }
}

impl fmt::Debug for Pretrained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pretrained").field("source", &self.source).finish_non_exhaustive()
    }
}
