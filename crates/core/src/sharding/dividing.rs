//! Divides a module's parameters one at a time, so that a lazy model is never whole.

use std::collections::{HashMap, HashSet};

use burn::module::{ModuleMapper, Param, ParamId};
use burn::tensor::{Device, Tensor};
use nilas_kernels::AnyTensor;

use super::exchange::padded;
use super::gathered::GatheredParams;
use super::table::Table;
use crate::api::collective::ShardTransfer;
use crate::api::weights::{PathTracker, in_place_of};
use crate::base::panic::guarded;
use crate::{Ranks, Result};

/// A function that sees each sharded parameter's path and value while it is whole.
pub(crate) type Observer<'a> = dyn FnMut(&str, &AnyTensor) -> Result<()> + 'a;

pub(super) struct Divider<'a> {
    pub ranks: &'a Ranks,
    pub device: Device,
    /// The shards that the previous stage left in the module.
    pub earlier: Option<&'a GatheredParams>,
    pub observe: Option<&'a mut Observer<'a>>,
    /// The parameters that are only factors of products.
    pub factors: HashSet<ParamId>,
    pub table: Table,
    pub shards: Vec<AnyTensor>,
    pub outcome: Result<()>,
    pub visit: Visit,
}

#[derive(Default)]
pub(super) struct Visit {
    path: PathTracker,
    /// A tied parameter is cut once.
    seen: HashMap<ParamId, Option<Box<dyn std::any::Any>>>,
}

impl Divider<'_> {
    fn cut<const D: usize>(
        &mut self,
        param: &Param<Tensor<D>>,
    ) -> Result<Option<Param<Tensor<D>>>> {
        let path = self.visit.path.current();
        let kept = self.earlier.and_then(|earlier| earlier.unused_shard(param));
        // Lazy parameters draw their values here, in the order of the fields. Their shapes can't be trusted
        // before that, since a `Linear` with column layout reports its shape before the transposition.
        let shape = if kept.is_some() { param.lazy_shape() } else { param.shape() };
        if !self.table.add(param.id, path, shape.clone(), self.factors.contains(&param.id)) {
            return Ok(None);
        }
        let cut = self.table.cut(&shape);
        let kept = kept.filter(|shard| shard.shape() == cut.shape);
        let state = if kept.is_some() { "sharded" } else { "whole" };
        self.ranks.check_agree(vec![format!(
            "the {state} weight {path} of shape {:?}",
            shape.as_slice()
        )])?;
        let shard = match kept {
            Some(shard) => {
                if let Some(observe) = &mut self.observe {
                    observe(path, &self.table.gather(shard.base().into(), &shape)?)?;
                }
                shard
            }
            None => {
                let whole =
                    AnyTensor::from(param.base()).without_autodiff().to_device(&self.device);
                if let Some(observe) = &mut self.observe {
                    observe(path, &whole)?;
                }
                // The other ranks add zeros, so this hands out rank 0's values. Unlike a slice, each
                // shard then has memory of its own.
                let whole = whole.widen();
                let kind = (&self.device, whole.dtype());
                let values = padded(
                    (self.ranks.rank() == 0).then_some(whole),
                    cut.shape[0] * self.table.group,
                    kind,
                );
                let transfers = vec![ShardTransfer::ReduceScatter(values)];
                let values = self.ranks.0.start_sharded(
                    "the first weights",
                    self.table.group,
                    transfers,
                )?()?
                .remove(0);
                let values = AnyTensor::from(values).reshape(cut.shape).into_tensor()?;
                param.clone().map(|whole| in_place_of(&whole, values))
            }
        };
        self.shards.push(shard.base().into());
        Ok(Some(shard))
    }
}

impl ModuleMapper for Divider<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.visit.path.enter(name, container);
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        self.visit.path.exit(name, container);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.outcome.is_ok() && !self.visit.seen.contains_key(&param.id) {
            match guarded(|| self.cut(&param)) {
                Ok(shard) => {
                    drop(self.visit.seen.insert(param.id, shard.map(|shard| Box::new(shard) as _)))
                }
                Err(error) => self.outcome = Err(error),
            }
        }
        let shard = self.visit.seen.get(&param.id).and_then(|shard| shard.as_ref()?.downcast_ref());
        shard.cloned().unwrap_or(param)
    }
}
