//! Divides a module's parameters one at a time, so that a lazy model is never whole.

use std::collections::HashMap;

use burn::module::{ModuleMapper, Param, ParamId};
use burn::tensor::{Device, Tensor};
use nilas_kernels::AnyTensor;

use super::exchange::padded;
use super::loan::Loan;
use super::table::Table;
use crate::api::collective::ShardTransfer;
use crate::api::weights::{PathTracker, in_place_of};
use crate::base::panic::guarded;
use crate::{Ranks, Result};

/// Burn's layers that only multiply by their weights, which autocast does in the compute type.
const PRODUCTS: [&str; 7] = [
    "Linear",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
];

/// Sees a sharded parameter while it is whole, with its path.
pub(crate) type Observer<'a> = dyn FnMut(&str, &AnyTensor) -> Result<()> + 'a;

pub(super) struct Cutter<'a> {
    pub ranks: &'a Ranks,
    pub device: Device,
    /// The shards that the stage before left in the module.
    pub earlier: Option<&'a Loan>,
    pub observe: Option<&'a mut Observer<'a>>,
    pub table: Table,
    pub shards: Vec<AnyTensor>,
    pub outcome: Result<()>,
    pub visit: Visit,
}

#[derive(Default)]
pub(super) struct Visit {
    path: PathTracker,
    is_product: bool,
    /// A tied parameter is cut once.
    seen: HashMap<ParamId, Option<Box<dyn std::any::Any>>>,
}

impl Cutter<'_> {
    fn cut<const D: usize>(
        &mut self,
        param: &Param<Tensor<D>>,
    ) -> Result<Option<Param<Tensor<D>>>> {
        let path = self.visit.path.current();
        let kept = self.earlier.and_then(|earlier| earlier.unused_shard(param));
        // Lazy parameters draw their values here, in the order of the fields. Their shapes can't be trusted
        // before that: a `Linear` of column layout tells the one that it transposes.
        let shape = if kept.is_some() { param.lazy_shape() } else { param.shape() };
        if !self.table.add(param.id, path, shape.clone(), self.visit.is_product) {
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
                // Adding the other ranks' zeros hands out rank 0's values, each shard in memory of its own.
                let whole = whole.widen();
                let kind = (&self.device, whole.dtype());
                let values = padded(
                    (self.ranks.rank() == 0).then_some(whole),
                    cut.shape[0] * self.table.group,
                    kind,
                );
                let transfers = vec![ShardTransfer::Scatter(values)];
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

impl ModuleMapper for Cutter<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.visit.path.enter(name, container);
        self.visit.is_product =
            container.strip_prefix("Struct:").is_some_and(|layer| PRODUCTS.contains(&layer));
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
