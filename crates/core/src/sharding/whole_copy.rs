//! Copies a sharded model to rank 0's host memory, one parameter at a time.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Device, Tensor};
use nilas_kernels::AnyTensor;

use super::gathered::GatheredParams;
use crate::base::panic::guarded;
use crate::{Ranks, Result};

/// Returns on rank 0 a whole copy of `module`, on the CPU and in evaluation mode. Every rank must
/// call it. `left` holds the shards that a sharded stage left in the module, which isn't changed.
pub(crate) fn copy_to_rank_zero<M: Module>(
    module: &M,
    left: Option<&GatheredParams>,
    ranks: &Ranks,
) -> Result<Option<M>> {
    let keeps = ranks.rank() == 0;
    let mut copy = module.clone();
    if let Some(params) = left {
        let mut gatherer = Gatherer { params, keeps, gathered: HashMap::new(), outcome: Ok(()) };
        copy = copy.map(&mut gatherer);
        gatherer.outcome?;
    }
    // This also gives the copy running statistics of its own, which moving it would otherwise take along.
    let copy = copy.valid();
    Ok(keeps.then(|| copy.to_device(&Device::flex())))
}

struct Gatherer<'a> {
    params: &'a GatheredParams,
    keeps: bool,
    /// A tied parameter is gathered once. The ranks that don't keep it have `None`.
    gathered: HashMap<ParamId, Option<AnyTensor>>,
    outcome: Result<()>,
}

impl Gatherer<'_> {
    fn gather<const D: usize>(&mut self, param: &Param<Tensor<D>>) -> Result<Param<Tensor<D>>> {
        let Some(shard) = self.params.unused_shard(param) else { return Ok(param.clone()) };
        if !self.gathered.contains_key(&param.id) {
            let whole = self.params.table.gather(shard.base().into(), &param.lazy_shape())?;
            self.gathered.insert(param.id, self.keeps.then(|| whole.to_device(&Device::flex())));
        }
        let Some(whole) = self.gathered[&param.id].clone() else { return Ok(shard) };
        let whole = whole.into_tensor()?;
        Ok(shard.map(|_| whole))
    }
}

impl ModuleMapper for Gatherer<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.outcome.is_err() {
            return param;
        }
        guarded(|| self.gather(&param)).unwrap_or_else(|error| {
            self.outcome = Err(error);
            param
        })
    }
}
