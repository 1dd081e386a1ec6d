//! What the loops hold of a sharded task.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Gradients, Tensor};
use nilas_kernels::AnyTensor;

use super::cutting::{Cutter, Observer};
use super::exchange::Exchange;
use super::loan::{Leaves, Lender, Loan, map_in_place};
use super::table::Table;
use crate::api::weights::adapter_paths;
use crate::base::mutex::lock;
use crate::{Error, Ranks, Result, ensure};

thread_local! {
    /// The loan of the step, or of the recomputed block, whose code is running.
    static LENT: RefCell<Option<(Sharding, Rc<Loan>)>> = const { RefCell::new(None) };
}

#[derive(Clone)]
pub(crate) struct Sharding {
    pub table: Arc<Table>,
    exchange: Arc<Mutex<Exchange>>,
    /// Of the latest step.
    leaves: Arc<Mutex<Leaves>>,
}

/// Gradients of whole parameters, on their way to [`Sharding::scatter`].
pub(crate) type WholeGradients = BTreeMap<usize, AnyTensor>;

impl Sharding {
    /// Puts shards of rank 0's weights into `task`. Each run of `group` ranks has one of each. Gradients
    /// may travel `in_bf16`. Either all ranks `observe` the whole weights, or none does.
    pub fn divide(
        task: &mut impl Module,
        (ranks, group): (&Ranks, usize),
        in_bf16: bool,
        device: &Device,
        earlier: Option<Loan>,
        observe: Option<&mut Observer<'_>>,
    ) -> Result<Self> {
        let mut cutter = Cutter {
            ranks,
            device: device.clone().without_autodiff(),
            earlier: earlier.as_ref(),
            observe: observe.map(|observe| observe as _),
            table: Table::new(ranks, group),
            shards: Vec::new(),
            outcome: Ok(()),
            visit: Default::default(),
        };
        map_in_place(task, &mut cutter);
        cutter.outcome?;
        let table = Arc::new(cutter.table);
        let exchange = Exchange::new(ranks, Arc::clone(&table), device, in_bf16, cutter.shards);
        Ok(Self { table, exchange: Arc::new(Mutex::new(exchange)), leaves: Arc::default() })
    }

    /// After a stage: leaves `task` parameters that gather at their first use.
    pub fn leave(self, task: &mut impl Module) -> Result<Loan> {
        self.take_shards(task)?;
        lock(&self.exchange).forget_passes()?;
        Ok(self.lend(task, true))
    }

    fn lend(&self, module: &mut impl Module, is_for_good: bool) -> Loan {
        let mut lender = Lender {
            exchange: &self.exchange,
            is_for_good,
            loan: Loan::new(Arc::clone(&self.table)),
        };
        map_in_place(module, &mut lender);
        lender.loan
    }

    /// Notes the task's shards, which are what the other ranks are sent.
    fn take_shards(&self, task: &impl Module) -> Result<()> {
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

    /// Fails if a hook has attached an adapter to a sharded weight, since that has the shard's shape.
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

    /// Runs a step, for which the task's parameters look whole.
    pub fn step<T: Module, R>(
        &self,
        task: &mut T,
        is_training: bool,
        step: impl FnOnce(&mut T) -> R,
    ) -> Result<R> {
        self.take_shards(task)?;
        lock(&self.exchange).begin_pass(is_training)?;
        let (value, leaves) = self.with_loan(task, step)?;
        *lock(&self.leaves) = leaves;
        Ok(value)
    }

    /// Runs `work` while `module` is lent whole parameters for its shards. Those that it has used come
    /// with its result.
    pub fn with_loan<M: Module, R>(
        &self,
        module: &mut M,
        work: impl FnOnce(&mut M) -> R,
    ) -> Result<(R, Leaves)> {
        struct Restore(Option<(Sharding, Rc<Loan>)>);
        impl Drop for Restore {
            fn drop(&mut self) {
                LENT.set(self.0.take());
            }
        }
        let loan = Rc::new(self.lend(module, false));
        let _restore = Restore(LENT.replace(Some((self.clone(), Rc::clone(&loan)))));
        let value = work(module);
        loan.take_back(module)?;
        Ok((value, loan.leaves.clone()))
    }

    /// Within a step of a sharded task: a part of that, with its shards again.
    pub fn of_block<M: Module>(block: &M) -> Result<Option<(Self, M)>> {
        let Some((sharding, loan)) = LENT.with_borrow(Clone::clone) else { return Ok(None) };
        let mut block = block.clone();
        loan.take_back(&mut block)?;
        Ok(Some((sharding, block)))
    }

    /// Sets what the coming backward pass's gradients are multiplied by.
    pub fn begin_backward(&self, weight: f64) {
        lock(&self.exchange).weight = weight;
    }

    /// Those of the parameters that the latest step has used outside `recompute`.
    pub fn take_gradients(&self, gradients: &mut Gradients) -> WholeGradients {
        lock(&self.leaves).take_gradients(gradients)
    }

    pub fn scatter(&self, gradients: WholeGradients) -> Result<()> {
        lock(&self.exchange).scatter(gradients)
    }

    /// Takes part in the other ranks' steps until each is done with its own. It must precede any other
    /// collective call after steps.
    pub fn serve(&self, task: &impl Module) -> Result<()> {
        *lock(&self.leaves) = Leaves::default();
        self.take_shards(task)?;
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

    pub fn has(&self, path: &str) -> bool {
        self.table.index_at(path).is_some()
    }
}
