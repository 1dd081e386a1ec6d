//! Replaces a module's shards by lazy whole parameters, and puts the shards back afterwards.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Gradients, Tensor};
use nilas_kernels::{AnyTensor, Autocast};

use super::exchange::Exchange;
use super::table::Table;
use crate::base::mutex::lock;
use crate::base::panic::raise;
use crate::{Error, Result};

/// The lazy whole parameters that a module holds in place of its shards.
pub(crate) struct GatheredParams {
    pub(super) table: Arc<Table>,
    /// Each parameter's shard and its lazy whole parameter, as a `[Param<Tensor<D>>; 2]`.
    pairs: HashMap<ParamId, Box<dyn Any + Send + Sync>>,
    pub(super) leaves: GatheredLeaves,
    /// The number of gathers that have begun and not ended. After one has failed, Burn panics at any
    /// use of its parameter.
    unfinished: Arc<AtomicUsize>,
}

/// The gathered weights that need a gradient, with their indices in the table.
#[derive(Clone, Default)]
pub(crate) struct GatheredLeaves(Arc<Mutex<Vec<(usize, AnyTensor)>>>);

impl GatheredLeaves {
    pub fn take_gradients(&self, gradients: &mut Gradients) -> BTreeMap<usize, AnyTensor> {
        let leaves = std::mem::take(&mut *lock(&self.0));
        leaves
            .into_iter()
            .filter_map(|(index, leaf)| Some((index, leaf.take_gradient(gradients)?)))
            .collect()
    }
}

/// Whether a parameter is trainable, without initializing a lazy one. Burn has no getter for that, but
/// it passes the setting on to a tensor that is loaded into the parameter.
fn is_trainable<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let probe = Tensor::zeros([1; D], &param.lazy_device());
    param.clone().load_mapper(|tensor| tensor).transform_for_load(probe, param.id).is_require_grad()
}

/// Maps the module without cloning it, since a clone would keep each lazy parameter's whole value.
pub(super) fn map_in_place<M: ModuleMapper>(module: &mut impl Module, mapper: &mut M) {
    replace_with::replace_with_or_abort(module, |module| module.map(mapper));
}

/// Replaces each shard by a lazy parameter that gathers it.
pub(super) struct Unsharder<'a> {
    pub exchange: &'a Arc<Mutex<Exchange>>,
    /// Whether the parameters outlast the stage. They are then sent in their stored type, and become
    /// ordinary parameters once they are gathered.
    pub permanent: bool,
    pub params: GatheredParams,
}

impl ModuleMapper for Unsharder<'_> {
    fn map_float<const D: usize>(&mut self, shard: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(index) = self.params.table.index_of(shard.id) else { return shard };
        if let Some([_, tied]) = self.params.pair::<D>(shard.id) {
            return tied.clone();
        }
        let table = Arc::clone(&self.params.table);
        let entry = &table.entries[index];
        let (id, values, mapper) = shard.clone().consume();
        let (exchange, leaves, permanent) =
            (Arc::clone(self.exchange), self.params.leaves.clone(), self.permanent);
        let (device, path) = (values.device(), entry.path.clone());
        let was_trainable = values.is_require_grad();
        let unfinished = Arc::clone(&self.params.unfinished);
        let gather = move |_: &_, is_trainable: bool| {
            unfinished.fetch_add(1, Relaxed);
            if is_trainable != was_trainable && !permanent {
                raise(changed(&path));
            }
            let dtype =
                if permanent { values.dtype().into() } else { Autocast::current().products };
            // The model sees the stored type. A compiled product reads the half-precision values
            // under this cast, so no `f32` copy is made.
            let whole = lock(&exchange).whole(index, dtype);
            let whole =
                whole.and_then(|whole| Ok(whole.cast(values.dtype().into()).into_tensor::<D>()?));
            let whole = whole.unwrap_or_else(|error| {
                raise(if permanent { used_by_one_rank(&path, error) } else { error })
            });
            let whole = tracked_like(&values, whole).set_require_grad(is_trainable);
            if is_trainable && !permanent {
                lock(&leaves.0).push((index, whole.clone().into()));
            }
            unfinished.fetch_sub(1, Relaxed);
            whole
        };
        let loader = mapper.clone();
        let lazy = Param::uninitialized(id, gather, device, was_trainable, entry.shape.clone())
            .load_mapper(move |tensor| loader.on_load(tensor))
            .save_mapper(move |tensor| mapper.on_save(tensor));
        self.params.pairs.insert(id, Box::new([shard, lazy.clone()]));
        lazy
    }
}

/// The gathered weight, tracked by autodiff if its shard is.
fn tracked_like<const D: usize>(shard: &Tensor<D>, whole: Tensor<D>) -> Tensor<D> {
    match shard.gradient_checkpointing_strategy() {
        Some(strategy) => whole.autodiff().with_gradient_checkpointing_strategy(strategy),
        None => whole,
    }
}

fn changed(path: &str) -> Error {
    Error::invalid(format!(
        "{path} is sharded, and a step has replaced or frozen it, or a clone of it; do that in a hook, \
         where the task has its shard"
    ))
}

fn used_by_one_rank(path: &str, error: Error) -> Error {
    error.followed_by(format!(
        ". {path} is sharded, so all ranks must use it together; to export or use the model on rank 0 \
         alone, call the trainer's with_whole_model"
    ))
}

/// Whether two lazy parameters are clones of one another. Burn has no test for that, but clones
/// share a change of trainability.
fn are_clones<const D: usize>(param: &Param<Tensor<D>>, other: &Param<Tensor<D>>) -> bool {
    let (own, others) = (is_trainable(param), is_trainable(other));
    drop(other.clone().set_require_grad(!own));
    let has_followed = is_trainable(param) != own;
    drop(other.clone().set_require_grad(others));
    has_followed
}

impl GatheredParams {
    pub(super) fn new(table: Arc<Table>) -> Self {
        Self {
            table,
            pairs: HashMap::new(),
            leaves: GatheredLeaves::default(),
            unfinished: Arc::default(),
        }
    }

    fn pair<const D: usize>(&self, id: ParamId) -> Option<&[Param<Tensor<D>>; 2]> {
        self.pairs.get(&id)?.downcast_ref()
    }

    /// The shard that `param` stands in for, unless the step has replaced or frozen `param`.
    fn shard_for<const D: usize>(&self, param: &Param<Tensor<D>>) -> Option<Param<Tensor<D>>> {
        let [shard, lazy] = self.pair::<D>(param.id)?;
        let is_unchanged = match (param.is_initialized(), lazy.is_initialized()) {
            (true, true) => std::ptr::eq::<Tensor<D>>(&**param, &**lazy),
            (false, false) => is_trainable(param) == shard.is_require_grad(),
            _ => false,
        };
        is_unchanged.then(|| shard.clone())
    }

    /// The shard of a permanent parameter that hasn't been gathered. It is frozen if `param` is.
    pub(super) fn unused_shard<const D: usize>(
        &self,
        param: &Param<Tensor<D>>,
    ) -> Option<Param<Tensor<D>>> {
        let [shard, lazy] = self.pair::<D>(param.id)?;
        // Another lazy parameter may have taken its place, as after `load_lazily`.
        let is_unused =
            !param.is_initialized() && !lazy.is_initialized() && are_clones(param, lazy);
        is_unused.then(|| shard.clone().set_require_grad(is_trainable(param)))
    }

    /// Puts the shards back into `module`. It is an error if a parameter was replaced or frozen.
    pub(super) fn reshard(&self, module: &mut impl Module) -> Result<()> {
        struct Resharder<'a>(&'a GatheredParams, &'a Table, Result<()>);
        impl ModuleMapper for Resharder<'_> {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                let (Some([shard, _]), Some(index)) =
                    (self.0.pair::<D>(param.id), self.1.index_of(param.id))
                else {
                    return param;
                };
                let is_checked = self.2.is_ok() && self.0.unfinished.load(Relaxed) == 0;
                if is_checked && self.0.shard_for(&param).is_none() {
                    self.2 = Err(changed(&self.1.entries[index].path));
                }
                shard.clone()
            }
        }
        let mut resharder = Resharder(self, &self.table, Ok(()));
        map_in_place(module, &mut resharder);
        resharder.2
    }
}
