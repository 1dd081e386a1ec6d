use std::collections::{HashMap, HashSet};

use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{DType, Tensor, TensorData};
use foldhash::fast::FixedState;
use nilas_kernels::AnyTensor;
use nilas_kernels::internal::{Layout, drop_all};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::{Result, ensure};

/// A module's float parameters and buffers, keyed by paths such as `encoder.blocks.0.weight`.
///
/// Burn's own identifiers are random, so only paths agree between ranks and runs. An enum's variant
/// is no part of a path, and a tied parameter is listed once, under its first.
///
/// ```
/// use burn::{nn::LinearConfig, tensor::Device};
/// use nilas_core::Weights;
///
/// let layers = vec![LinearConfig::new(2, 3).init(&Device::flex())];
/// let weights = Weights::of(&layers);
/// assert!(weights.iter().map(|(path, _)| path).eq(["0.weight", "0.bias"]));
/// ```
#[derive(Clone, Debug, Default)]
pub struct Weights {
    entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
struct Entry {
    path: String,
    id: ParamId,
    tensor: AnyTensor,
}

impl Weights {
    /// Lists them in the order of the module's fields, which also initializes lazy ones in that order.
    pub fn of(module: &impl Module) -> Self {
        let weights = Self::listed(module);
        if weights.entries.iter().all(|entry| entry.tensor.is_require_grad()) {
            return weights;
        }
        // Running statistics show their latest update only once something has asked for it.
        module.valid();
        Self::listed(module)
    }

    /// As [`of`](Self::of), but running statistics may be a step behind.
    pub(crate) fn listed(module: &impl Module) -> Self {
        let mut collector = Collector::new();
        module.visit(&mut collector);
        collector.weights
    }

    /// Those that a backward pass gives a gradient.
    pub fn trainable(self) -> Self {
        self.filter_by(|_, tensor| tensor.is_require_grad())
    }

    pub(crate) fn filter(self, accept: impl Fn(&str) -> bool) -> Self {
        self.filter_by(|path, _| accept(path))
    }

    pub(crate) fn filter_by(mut self, accept: impl Fn(&str, &AnyTensor) -> bool) -> Self {
        self.entries.retain(|entry| accept(&entry.path, &entry.tensor));
        self
    }

    /// Each path with its tensor.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &AnyTensor)> {
        self.entries.iter().map(|entry| (entry.path.as_str(), &entry.tensor))
    }

    /// Copies them to the host.
    pub fn to_data(&self) -> Result<Vec<(String, TensorData)>> {
        self.iter()
            .map(|(path, tensor)| Ok((path.to_owned(), tensor.clone().into_data()?)))
            .collect()
    }

    /// A hash of the paths and of every bit of the values. It waits for the device.
    pub fn checksum(&self) -> Result<u64> {
        let mut hash = Xxh3::new();
        for (path, tensor) in self.iter() {
            hash.update(path.as_bytes());
            hash.update(tensor.clone().into_data()?.as_bytes());
        }
        Ok(hash.digest())
    }

    /// Gives `module` the stored values. Paths and shapes must match exactly; float types are
    /// converted. After an error the module is unchanged.
    pub fn load(module: &mut impl Module, mut stored: HashMap<String, TensorData>) -> Result<()> {
        let weights = Self::of(module);
        let mut tensors = Vec::new();
        for (path, current) in weights.iter() {
            let Some(data) = stored.remove(path) else {
                return Err(crate::Error::invalid(format!(
                    "the model has {path}, and the stored weights don't"
                )));
            };
            ensure!(
                *data.shape() == current.shape(),
                "{path} has the shape {:?} in the model and {:?} in the stored weights",
                current.shape().as_slice(),
                data.shape().as_slice()
            );
            let device = current.device().without_autodiff();
            tensors.push(AnyTensor::from_data(data.convert_dtype(current.dtype()), &device)?);
        }
        if let Some(path) = stored.keys().min() {
            return Err(crate::Error::invalid(format!(
                "the stored weights have {path}, and the model doesn't"
            )));
        }
        weights.replace(module, tensors);
        Ok(())
    }

    /// Those with these paths, which are in the same order. Another that is trainable is an error.
    pub(crate) fn select(self, paths: &[String]) -> Result<Self> {
        let mut entries = Vec::with_capacity(paths.len());
        for entry in self.entries {
            if paths.get(entries.len()) == Some(&entry.path) {
                entries.push(entry);
            } else {
                let path = entry.path;
                ensure!(
                    !entry.tensor.is_require_grad(),
                    "{path} was unfrozen during an epoch; do that in on_train_epoch_start"
                );
            }
        }
        ensure!(
            entries.len() == paths.len(),
            "the task has lost its parameter {}",
            paths[entries.len()]
        );
        Ok(Self { entries })
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = ParamId> {
        self.entries.iter().map(|entry| entry.id)
    }

    pub(crate) fn tensors(&self) -> Vec<AnyTensor> {
        self.entries.iter().map(|entry| entry.tensor.clone()).collect()
    }

    pub(crate) fn layout(&self) -> Layout {
        let layout = Layout::new(self.entries.iter().map(|entry| entry.tensor.shape()));
        let wide = self.entries.iter().any(|entry| entry.tensor.dtype() == DType::F64);
        if wide { layout.in_f64() } else { layout }
    }

    /// Puts `tensors`, which have these weights' order and shapes, in their places in `module`.
    pub(crate) fn replace(self, module: &mut impl Module, tensors: Vec<AnyTensor>) {
        let replacements = self.ids().zip(tensors.into_iter().map(Replacement::New));
        *module = module.clone().map(&mut Replacer(replacements.collect()));
        drop_all(self.entries.into_iter().map(|entry| entry.tensor).collect());
    }
}

/// The module in training mode. Burn's `train` alone would make a tied parameter two nodes of the
/// autodiff graph.
pub(crate) fn for_training<M: Module>(module: M) -> M {
    let mut module = module.train();
    let weights = Weights::listed(&module).trainable();
    let tensors = weights.tensors();
    weights.replace(&mut module, tensors);
    module
}

/// Which parameters are trainable, and which layers are in training mode, in the order of a visit.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Switches {
    trainable: Vec<bool>,
    flags: Vec<bool>,
}

impl Switches {
    pub fn of(module: &impl Module) -> Self {
        let mut switches = Self::default();
        module.visit(&mut switches);
        switches
    }

    pub fn apply(&self, module: &mut impl Module) {
        let reversed = |all: &[bool]| all.iter().rev().copied().collect();
        let mut pending =
            Self { trainable: reversed(&self.trainable), flags: reversed(&self.flags) };
        *module = for_training(module.clone().map(&mut pending));
    }
}

impl ModuleVisitor for Switches {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.trainable.push(param.is_require_grad());
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.flags.push(flag.is_enabled());
    }
}

impl ModuleMapper for Switches {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.trainable.pop().into_iter().fold(param, Param::set_require_grad)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.flags.pop().into_iter().fold(flag, Param::with_value)
    }
}

struct Collector {
    /// Each name is followed by a dot.
    path: String,
    seen: HashSet<ParamId, FixedState>,
    weights: Weights,
}

impl Collector {
    /// It runs twice a step, so it starts with room enough for a small model.
    fn new() -> Self {
        Self {
            path: String::with_capacity(128),
            seen: HashSet::with_capacity_and_hasher(16, FixedState::default()),
            weights: Weights { entries: Vec::with_capacity(4) },
        }
    }
}

fn names_a_variant(container: &str) -> bool {
    container.starts_with("Enum:")
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        if !names_a_variant(container) {
            self.path.push_str(name);
            self.path.push('.');
        }
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        if !names_a_variant(container) {
            self.path.truncate(self.path.len().saturating_sub(name.len() + 1));
        }
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.seen.insert(param.id) {
            let path = self.path.strip_suffix('.').unwrap_or_default().to_owned();
            let entry = Entry { path, id: param.id, tensor: param.val().into() };
            self.weights.entries.push(entry);
        }
    }
}

struct Replacer(HashMap<ParamId, Replacement, FixedState>);

enum Replacement {
    New(AnyTensor),
    /// Tied parameters must stay one node of the autodiff graph.
    Placed(AnyTensor),
}

impl ModuleMapper for Replacer {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let ranked = |tensor: AnyTensor| {
            tensor.into_tensor::<D>().expect("a replacement has its parameter's shape")
        };
        let id = param.id;
        let Some(replacement) = self.0.remove(&id) else { return param };
        param.map(|old| {
            let new = match replacement {
                Replacement::New(new) => in_place_of(&old, ranked(new.without_autodiff())),
                Replacement::Placed(new) => ranked(new),
            };
            self.0.insert(id, Replacement::Placed(new.clone().into()));
            new
        })
    }
}

/// `new` with the type of `old`, and its part in autodiff.
fn in_place_of<const D: usize>(old: &Tensor<D>, new: Tensor<D>) -> Tensor<D> {
    let new = if new.dtype() == old.dtype() { new } else { new.cast(old.dtype()) };
    let Some(strategy) = old.gradient_checkpointing_strategy() else { return new };
    let new = new.autodiff().with_gradient_checkpointing_strategy(strategy);
    new.set_require_grad(old.is_require_grad())
}
