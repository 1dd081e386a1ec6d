//! Lazy parameters in the places of shards, and the way back.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Gradients, Tensor};
use nilas_kernels::{AnyTensor, compute_dtype};

use super::exchange::Exchange;
use super::table::Table;
use crate::base::mutex::lock;
use crate::base::panic::raise;
use crate::{Error, Result};

/// What a module was given for its shards.
pub(crate) struct Loan {
    pub(super) table: Arc<Table>,
    /// For each parameter, its shard and what stands in for it: a `[Param<Tensor<D>>; 2]`.
    pairs: HashMap<ParamId, Box<dyn Any + Send + Sync>>,
    pub(super) leaves: Leaves,
    /// The gatherings that have begun and not ended. Burn panics at any use of a parameter whose own has failed.
    unfinished: Arc<AtomicUsize>,
}

/// The whole parameters that need a gradient, with their places in the table.
#[derive(Clone, Default)]
pub(crate) struct Leaves(Arc<Mutex<Vec<(usize, AnyTensor)>>>);

impl Leaves {
    pub fn take_gradients(&self, gradients: &mut Gradients) -> BTreeMap<usize, AnyTensor> {
        let leaves = std::mem::take(&mut *lock(&self.0));
        leaves
            .into_iter()
            .filter_map(|(index, leaf)| Some((index, leaf.take_gradient(gradients)?)))
            .collect()
    }
}

/// Whether a parameter is trainable, without making a lazy one's value. Burn tells that only to what
/// is loaded into it.
pub(super) fn is_trainable<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let probe = Tensor::zeros([1; D], &param.lazy_device());
    param.clone().load_mapper(|tensor| tensor).transform_for_load(probe, param.id).is_require_grad()
}

/// A clone would keep each lazy parameter's whole value.
pub(super) fn map_in_place<M: ModuleMapper>(module: &mut impl Module, mapper: &mut M) {
    replace_with::replace_with_or_abort(module, |module| module.map(mapper));
}

pub(super) struct Lender<'a> {
    pub exchange: &'a Arc<Mutex<Exchange>>,
    /// Whether the parameters outlast the stage. They are then gathered as they are stored, and are
    /// ordinary ones from there on.
    pub is_for_good: bool,
    pub loan: Loan,
}

impl ModuleMapper for Lender<'_> {
    fn map_float<const D: usize>(&mut self, shard: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(index) = self.loan.table.index_of(shard.id) else { return shard };
        if let Some([_, tied]) = self.loan.pair::<D>(shard.id) {
            return tied.clone();
        }
        let table = Arc::clone(&self.loan.table);
        let entry = &table.entries[index];
        let (id, values, mapper) = shard.clone().consume();
        let (exchange, leaves, is_for_good) =
            (Arc::clone(self.exchange), self.loan.leaves.clone(), self.is_for_good);
        let (device, path) = (values.device(), entry.path.clone());
        let was_trainable = values.is_require_grad();
        let unfinished = Arc::clone(&self.loan.unfinished);
        let gather = move |_: &_, is_trainable: bool| {
            unfinished.fetch_add(1, Relaxed);
            if is_trainable != was_trainable && !is_for_good {
                raise(changed(&path));
            }
            let dtype = if is_for_good { values.dtype().into() } else { compute_dtype() };
            let whole =
                lock(&exchange).whole(index, dtype).and_then(|whole| Ok(whole.into_tensor::<D>()?));
            let whole = whole.unwrap_or_else(|error| {
                raise(if is_for_good { used_by_one_rank(&path, error) } else { error })
            });
            let whole = in_part_of(&values, whole).set_require_grad(is_trainable);
            if is_trainable && !is_for_good {
                lock(&leaves.0).push((index, whole.clone().into()));
            }
            unfinished.fetch_sub(1, Relaxed);
            whole
        };
        let loader = mapper.clone();
        let lazy = Param::uninitialized(id, gather, device, was_trainable, entry.shape.clone())
            .load_mapper(move |tensor| loader.on_load(tensor))
            .save_mapper(move |tensor| mapper.on_save(tensor));
        self.loan.pairs.insert(id, Box::new([shard, lazy.clone()]));
        lazy
    }
}

/// `whole` with the part in autodiff that `shard` has, in its own type.
fn in_part_of<const D: usize>(shard: &Tensor<D>, whole: Tensor<D>) -> Tensor<D> {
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

/// Whether two lazy parameters are clones of one another. Burn shows that only by sharing a change of
/// trainability between them.
fn are_clones<const D: usize>(param: &Param<Tensor<D>>, other: &Param<Tensor<D>>) -> bool {
    let (own, others) = (is_trainable(param), is_trainable(other));
    drop(other.clone().set_require_grad(!own));
    let has_followed = is_trainable(param) != own;
    drop(other.clone().set_require_grad(others));
    has_followed
}

impl Loan {
    pub(super) fn new(table: Arc<Table>) -> Self {
        Self { table, pairs: HashMap::new(), leaves: Leaves::default(), unfinished: Arc::default() }
    }

    fn pair<const D: usize>(&self, id: ParamId) -> Option<&[Param<Tensor<D>>; 2]> {
        self.pairs.get(&id)?.downcast_ref()
    }

    /// The shard that `param` stands in for, if it is still what was lent.
    pub(super) fn shard_for<const D: usize>(
        &self,
        param: &Param<Tensor<D>>,
    ) -> Option<Param<Tensor<D>>> {
        let [shard, lent] = self.pair::<D>(param.id)?;
        let is_lent = match (param.is_initialized(), lent.is_initialized()) {
            (true, true) => std::ptr::eq::<Tensor<D>>(&**param, &**lent),
            (false, false) => is_trainable(param) == shard.is_require_grad(),
            _ => false,
        };
        is_lent.then(|| shard.clone())
    }

    /// The shard of a parameter that was lent for good and hasn't been used, frozen or not as that is now.
    pub(super) fn unused_shard<const D: usize>(
        &self,
        param: &Param<Tensor<D>>,
    ) -> Option<Param<Tensor<D>>> {
        let [shard, lent] = self.pair::<D>(param.id)?;
        // Another lazy parameter may have taken its place, as after `load_lazily`.
        let is_unused =
            !param.is_initialized() && !lent.is_initialized() && are_clones(param, lent);
        is_unused.then(|| shard.clone().set_require_grad(is_trainable(param)))
    }

    /// Gives `module` the shards back. A parameter that is no longer the lent one is an error.
    pub(super) fn take_back(&self, module: &mut impl Module) -> Result<()> {
        struct Returner<'a>(&'a Loan, &'a Table, Result<()>);
        impl ModuleMapper for Returner<'_> {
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
        let mut returner = Returner(self, &self.table, Ok(()));
        map_in_place(module, &mut returner);
        returner.2
    }
}
