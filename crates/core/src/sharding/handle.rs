//! The interface through which the loops, the step and `recompute` use sharding.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Gradients, Tensor};
use nilas_kernels::AnyTensor;

use super::dividing::{Divider, Observer};
use super::exchange::Exchange;
use super::gathered::{GatheredLeaves, GatheredParams, Unsharder, map_in_place};
use super::table::Table;
use crate::api::weights::{adapter_paths, product_weights};
use crate::base::mutex::lock;
use crate::{Error, Ranks, Result, ensure};

thread_local! {
    /// The parameters of the step, or of the recomputed block, whose code is running.
    static GATHERED: RefCell<Option<(Sharding, Rc<GatheredParams>)>> = const { RefCell::new(None) };
}

/// The user's settings for `shard_parameters`.
pub(crate) struct ShardingOptions {
    /// The number of ranks that hold one copy of the model between them. By default all do.
    pub group_size: Option<usize>,
    /// Whether gradients are sent in `bf16`.
    pub bf16_gradients: bool,
}

/// The state of a task that holds shards. Its clones share it.
#[derive(Clone)]
pub(crate) struct Sharding {
    pub table: Arc<Table>,
    exchange: Arc<Mutex<Exchange>>,
    /// The weights that the latest step has gathered outside `recompute`.
    leaves: Arc<Mutex<GatheredLeaves>>,
}

/// Gradients of whole parameters by their index in the table, for [`Sharding::scatter`].
pub(crate) type WholeGradients = BTreeMap<usize, AnyTensor>;

impl Sharding {
    /// Puts shards of rank 0's weights into `task`, keeping any that an `earlier` stage left there.
    /// Either all ranks must `observe` the whole weights, or none.
    pub fn divide(
        task: &mut impl Module,
        ranks: &Ranks,
        options: ShardingOptions,
        device: &Device,
        earlier: Option<GatheredParams>,
        observe: Option<&mut Observer<'_>>,
    ) -> Result<Self> {
        let world_size = ranks.world_size();
        let group = options.group_size.unwrap_or(world_size);
        ensure!(
            group > 0 && world_size.is_multiple_of(group),
            "shard_group_size is {group}, which doesn't divide {world_size} ranks"
        );
        ranks.check_agree(vec![format!("parameters that {group} ranks share")])?;
        let mut divider = Divider {
            ranks,
            device: device.clone().without_autodiff(),
            earlier: earlier.as_ref(),
            observe: observe.map(|observe| observe as _),
            factors: product_weights(task),
            table: Table::new(ranks, group),
            shards: Vec::new(),
            outcome: Ok(()),
            visit: Default::default(),
        };
        map_in_place(task, &mut divider);
        divider.outcome?;
        let table = Arc::new(divider.table);
        let exchange = Exchange::new(
            ranks,
            Arc::clone(&table),
            device,
            options.bf16_gradients,
            divider.shards,
        );
        Ok(Self { table, exchange: Arc::new(Mutex::new(exchange)), leaves: Arc::default() })
    }

    /// Ends a stage. The task is left with parameters that gather at their first use.
    pub fn leave(self, task: &mut impl Module) -> Result<GatheredParams> {
        self.record_shards(task)?;
        lock(&self.exchange).forget_steps()?;
        Ok(self.unshard(task, true))
    }

    fn unshard(&self, module: &mut impl Module, permanent: bool) -> GatheredParams {
        let mut unsharder = Unsharder {
            exchange: &self.exchange,
            permanent,
            params: GatheredParams::new(Arc::clone(&self.table)),
        };
        map_in_place(module, &mut unsharder);
        unsharder.params
    }

    /// Records the task's current shards, which this rank sends when any rank gathers.
    fn record_shards(&self, task: &impl Module) -> Result<()> {
        struct Collector<'a>(&'a Table, Vec<Option<AnyTensor>>);
        impl ModuleVisitor for Collector<'_> {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if let Some(index) = self.0.index_of(param.id) {
                    self.1[index] = Some(param.base().into());
                }
            }
        }
        let mut collector = Collector(&self.table, vec![None; self.table.entries.len()]);
        task.visit(&mut collector);
        let checked = collector.1.into_iter().zip(&self.table.entries).map(|(shard, entry)| {
            shard.filter(|shard| shard.shape() == self.table.cut(&entry.shape).shape).ok_or_else(|| {
                Error::invalid(format!(
                    "{} is sharded, and a hook has put another parameter in its place; load weights before the fit",
                    entry.path
                ))
            })
        });
        lock(&self.exchange).shards = checked.collect::<Result<_>>()?;
        Ok(())
    }

    /// Fails if a hook has attached an adapter to a sharded weight, since the adapter would have the
    /// shard's shape.
    pub fn check_no_new_adapter(&self, task: &impl Module) -> Result<()> {
        for (weight, factor) in adapter_paths(task) {
            ensure!(
                !self.has(&weight) || self.table.knows(&factor),
                "{weight} is sharded, so a hook can't give it an adapter; attach LoRA before the \
                 task is given to the trainer"
            );
        }
        Ok(())
    }

    /// Runs a step, during which the task's parameters look whole.
    pub fn step<T: Module, R>(
        &self,
        task: &mut T,
        is_training: bool,
        step: impl FnOnce(&mut T) -> R,
    ) -> Result<R> {
        self.record_shards(task)?;
        lock(&self.exchange).begin_step(is_training)?;
        let (value, leaves) = self.with_gathered(task, step)?;
        *lock(&self.leaves) = leaves;
        Ok(value)
    }

    /// Runs `work` while `module` holds lazy whole parameters in place of its shards. It also returns
    /// the weights that were gathered and need a gradient.
    pub fn with_gathered<M: Module, R>(
        &self,
        module: &mut M,
        work: impl FnOnce(&mut M) -> R,
    ) -> Result<(R, GatheredLeaves)> {
        struct Restore(Option<(Sharding, Rc<GatheredParams>)>);
        impl Drop for Restore {
            fn drop(&mut self) {
                GATHERED.set(self.0.take());
            }
        }
        let params = Rc::new(self.unshard(module, false));
        let _restore = Restore(GATHERED.replace(Some((self.clone(), Rc::clone(&params)))));
        let value = work(module);
        params.reshard(module)?;
        Ok((value, params.leaves.clone()))
    }

    /// During a step of a sharded task, this returns the sharding and a copy of `block` that holds
    /// shards again. Otherwise it returns `None`.
    pub fn of_block<M: Module>(block: &M) -> Result<Option<(Self, M)>> {
        let Some((sharding, params)) = GATHERED.with_borrow(Clone::clone) else { return Ok(None) };
        let mut block = block.clone();
        params.reshard(&mut block)?;
        Ok(Some((sharding, block)))
    }

    /// Sets the factor by which the next backward pass's gradients are multiplied.
    pub fn begin_backward(&self, weight: f64) {
        lock(&self.exchange).weight = weight;
    }

    /// Takes the gradients of the weights that the latest step has gathered outside `recompute`.
    pub fn take_gradients(&self, gradients: &mut Gradients) -> WholeGradients {
        lock(&self.leaves).take_gradients(gradients)
    }

    /// Reduce-scatters gradients. [`take_sums`](Self::take_sums) has the results after
    /// [`serve`](Self::serve).
    pub fn scatter(&self, gradients: WholeGradients) -> Result<()> {
        lock(&self.exchange).scatter(gradients)
    }

    /// Takes part in the other ranks' transfers until each has finished its steps. After a step, this
    /// must precede any other collective call.
    pub fn serve(&self, task: &impl Module) -> Result<()> {
        *lock(&self.leaves) = GatheredLeaves::default();
        self.record_shards(task)?;
        lock(&self.exchange).serve()
    }

    /// This rank's shard of each gradient that any rank has had since the last call, by path.
    pub fn take_sums(&self) -> BTreeMap<&str, AnyTensor> {
        let shaped = |(index, sum): (usize, Tensor<1>)| {
            let entry = &self.table.entries[index];
            (entry.path.as_str(), AnyTensor::from(sum).reshape(self.table.cut(&entry.shape).shape))
        };
        lock(&self.exchange).take_sums().into_iter().map(shaped).collect()
    }

    /// Turns sums over this rank's shards, by path, into sums over the whole parameters. Those of
    /// unsharded parameters are left alone. Every rank must call it, with at least one that is sharded.
    pub fn sum_over_shards(&self, sums: &mut [(String, Tensor<1>)]) -> Result<()> {
        let sharded: Vec<_> = sums.iter_mut().filter(|(path, _)| self.has(path)).collect();
        let ranks = &self.table.ranks;
        let copies = (ranks.world_size() / self.table.group) as f64;
        let own = Tensor::cat(sharded.iter().map(|(_, sum)| sum.clone()).collect(), 0);
        let totals = ranks.all_reduce(own)? / copies;
        for (place, (_, sum)) in sharded.into_iter().enumerate() {
            *sum = totals.clone().narrow(0, place, 1);
        }
        Ok(())
    }

    /// Whether the parameter at `path` is sharded.
    pub fn has(&self, path: &str) -> bool {
        self.table.index_at(path).is_some()
    }
}
