use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};
use foldhash::fast::FixedState;
use nilas_kernels::AnyTensor;
use nilas_kernels::device::{Layout, drop_all};
use xxhash_rust::xxh3::Xxh3;

use super::discrete::Discrete;
use super::paths::PathTracker;
use super::replacing::Replacements;
use crate::{Result, ensure};

/// A module's parameters and buffers, keyed by paths such as `encoder.blocks.0.weight`.
///
/// Burn's own identifiers are random, so only paths agree between ranks and runs. An enum's variant
/// is no part of a path, and a tied parameter is listed once, under its first. A `Tensor` that isn't
/// in a `Param` or a `RunningState` is hidden from it.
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
    floats: Vec<Entry<AnyTensor>>,
    discrete: Vec<Entry<Discrete>>,
}

#[derive(Clone)]
struct Entry<V> {
    path: String,
    id: ParamId,
    value: V,
    /// Gives the value after the layer's save mapper.
    saved: Arc<dyn Fn() -> V + Send + Sync>,
}

impl<V: fmt::Debug> fmt::Debug for Entry<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {:?}", self.path, self.value)
    }
}

impl Weights {
    /// Lists them in the order of the module's fields, which also initializes lazy ones in that order.
    pub fn of(module: &impl Module) -> Self {
        let weights = Self::listed(module);
        if weights.iter().all(|(_, tensor)| tensor.is_require_grad()) {
            return weights;
        }
        // Running statistics show their latest update only once something has asked for it.
        module.valid();
        Self::listed(module)
    }

    /// As [`of`](Self::of), but running statistics may be a step behind.
    pub(crate) fn listed(module: &impl Module) -> Self {
        let mut collector = Collector::default();
        module.visit(&mut collector);
        collector.weights
    }

    /// As [`listed`](Self::listed), without the trainable ones.
    pub(crate) fn untrainable(module: &impl Module) -> Self {
        let mut collector = Collector { skips_trainable: true, ..Collector::default() };
        module.visit(&mut collector);
        collector.weights
    }

    /// Those that a backward pass gives a gradient.
    pub fn trainable(self) -> Self {
        self.filter_floats(|_, tensor| tensor.is_require_grad())
    }

    /// The float tensors that are accepted, and no others.
    pub(crate) fn filter_floats(self, accept: impl Fn(&str, &AnyTensor) -> bool) -> Self {
        Self { discrete: Vec::new(), ..self }.without_floats(|path, tensor| !accept(path, tensor))
    }

    /// All but the float tensors that are rejected.
    pub(crate) fn without_floats(mut self, reject: impl Fn(&str, &AnyTensor) -> bool) -> Self {
        self.floats.retain(|entry| !reject(&entry.path, &entry.value));
        self
    }

    /// Each path with its tensor, as the module holds it. Integer and Boolean ones are left out.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &AnyTensor)> {
        self.floats.iter().map(|entry| (entry.path.as_str(), &entry.value))
    }

    pub(crate) fn discrete(&self) -> impl ExactSizeIterator<Item = (&str, &Discrete)> {
        self.discrete.iter().map(|entry| (entry.path.as_str(), &entry.value))
    }

    /// Copies them all to the host, in the form that each layer saves them in and that
    /// [`load`](Self::load) takes.
    pub fn to_data(&self) -> Result<Vec<(String, TensorData)>> {
        let mut all = Vec::new();
        for entry in &self.floats {
            all.push((entry.path.clone(), (entry.saved)().into_data()?));
        }
        for entry in &self.discrete {
            all.push((entry.path.clone(), (entry.saved)().to_data()?));
        }
        Ok(all)
    }

    /// A hash of the paths and of every bit of the values. It waits for the device.
    pub fn checksum(&self) -> Result<u64> {
        let mut hash = Xxh3::new();
        for (path, tensor) in self.iter() {
            hash.update(path.as_bytes());
            hash.update(tensor.clone().into_data()?.as_bytes());
        }
        for (path, tensor) in self.discrete() {
            hash.update(path.as_bytes());
            hash.update(tensor.to_data()?.as_bytes());
        }
        Ok(hash.digest())
    }

    /// Puts `tensors`, which have the order and shapes of [`iter`](Self::iter), in those places in
    /// `module`, without a copy through the host. Each takes the float type that was there.
    pub fn replace(self, module: &mut impl Module, tensors: Vec<AnyTensor>) -> Result<()> {
        let given = tensors.len();
        let expected = self.floats.len();
        ensure!(given == expected, "{given} tensors can't replace {expected} weights");
        for ((path, old), new) in self.iter().zip(&tensors) {
            ensure!(
                old.shape() == new.shape(),
                "{path} has the shape {:?}, and its replacement {:?}",
                old.shape().as_slice(),
                new.shape().as_slice()
            );
        }
        Replacements::floats(self.ids().zip(tensors)).apply(module);
        let old = self.tensors();
        drop(self);
        drop_all(old);
        Ok(())
    }

    /// Gives `module` these values again, at each path that it still has with the same shape.
    pub(crate) fn put_back(&self, module: &mut impl Module) {
        let now = Self::of(module);
        let floats: HashMap<_, _> = self.iter().collect();
        let discrete: HashMap<_, _> = self.discrete().collect();
        let floats = now.floats.iter().filter_map(|entry| {
            let earlier = *floats.get(entry.path.as_str())?;
            (earlier.shape() == entry.value.shape()).then(|| (entry.id, earlier.clone()))
        });
        let discrete = now.discrete.iter().filter_map(|entry| {
            Some((entry.id, Discrete::clone(discrete.get(entry.path.as_str())?)))
        });
        Replacements::floats(floats).and_discrete(discrete).apply(module);
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = ParamId> {
        self.floats.iter().map(|entry| entry.id)
    }

    pub(crate) fn discrete_ids(&self) -> impl Iterator<Item = ParamId> {
        self.discrete.iter().map(|entry| entry.id)
    }

    pub(crate) fn tensors(&self) -> Vec<AnyTensor> {
        self.floats.iter().map(|entry| entry.value.clone()).collect()
    }

    pub(crate) fn layout(&self) -> Layout {
        let layout = Layout::new(self.iter().map(|(_, tensor)| tensor.shape()));
        let wide = self.iter().any(|(_, tensor)| tensor.dtype() == DType::F64);
        if wide { layout.in_f64() } else { layout }
    }
}

/// The module in training mode. Burn's `train` alone would make a tied parameter two nodes of the
/// autodiff graph.
pub(crate) fn for_training<M: Module>(module: M) -> M {
    let mut module = module.train();
    let trainable = Weights::listed(&module).trainable().floats.into_iter();
    Replacements::floats(trainable.map(|entry| (entry.id, entry.value))).apply(&mut module);
    module
}

#[derive(Default)]
struct Collector {
    path: PathTracker,
    seen: HashSet<ParamId, FixedState>,
    weights: Weights,
    skips_trainable: bool,
}

/// The entry of `$param`, unless it is tied to an earlier one.
macro_rules! entry {
    ($collector:ident, $param:ident) => {
        $collector.seen.insert($param.id).then(|| {
            let param = $param.clone();
            Entry {
                path: $collector.path.current().to_owned(),
                id: param.id,
                value: param.val().into(),
                saved: Arc::new(move || param.transform_for_save().val().into()),
            }
        })
    };
}

impl ModuleVisitor for Collector {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.path.enter(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.path.exit(name, container);
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !(self.skips_trainable && param.is_require_grad()) {
            self.weights.floats.extend(entry!(self, param));
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.weights.discrete.extend(entry!(self, param));
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.weights.discrete.extend(entry!(self, param));
    }
}
