//! Gathers weights and scatters gradients.
//!
//! Ranks can have different numbers of batches and take different ways through the model. So before
//! each transfer they tell one another what they wish for, and every rank takes part in all of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::tensor::{DType, Device, FloatDType, Tensor};
use nilas_kernels::AnyTensor;
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::api::collective::{PendingShards, ShardTransfer};
use crate::{Ranks, Result};

/// Other ranks see only the first 56 bytes of this.
const WISHES: &str = "sharded weights, in which all ranks must take part";

/// An entry of the table, and the type that it is wanted in.
type Request = (usize, Precision);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Precision {
    AsStored,
    F16,
    Bf16,
}

#[derive(Default, Serialize, Deserialize)]
struct Wish {
    /// What the rank waits for, and what it will probably need next.
    gathers: [Vec<Request>; 2],
    scatters: Vec<usize>,
}

pub(super) struct Exchange {
    ranks: Ranks,
    table: Arc<Table>,
    device: Device,
    in_bf16: bool,
    /// This rank's, as the task last had them.
    pub shards: Vec<AnyTensor>,
    /// Gathered, and not yet used.
    arrived: BTreeMap<Request, AnyTensor>,
    /// What this rank has asked for ahead of its use.
    prefetch: Option<(Vec<Request>, Gathering)>,
    /// What this pass has needed so far, block by block.
    needs: Vec<Vec<Request>>,
    /// The same of the last whole pass of evaluation, and of training.
    earlier_needs: [Vec<Vec<Request>>; 2],
    is_training: bool,
    /// What gradients are multiplied by before they leave.
    pub weight: f64,
    scattering: Option<(BTreeSet<usize>, PendingShards)>,
    /// This rank's shard of each gradient, over all ranks and micro-batches so far.
    sums: BTreeMap<usize, Tensor<1>>,
}

type Gathering = (BTreeSet<Request>, PendingShards);

impl Exchange {
    pub fn new(
        ranks: &Ranks,
        table: Arc<Table>,
        device: &Device,
        in_bf16: bool,
        shards: Vec<AnyTensor>,
    ) -> Self {
        Self {
            ranks: ranks.clone(),
            table,
            device: device.clone().without_autodiff(),
            in_bf16,
            shards,
            arrived: BTreeMap::new(),
            prefetch: None,
            needs: Vec::new(),
            earlier_needs: Default::default(),
            is_training: false,
            weight: 1.0,
            scattering: None,
            sums: BTreeMap::new(),
        }
    }

    /// Before a step's forward pass.
    pub fn begin_pass(&mut self, is_training: bool) -> Result<()> {
        self.end_pass()?;
        self.is_training = is_training;
        Ok(())
    }

    /// Nothing is prefetched from here on.
    pub fn forget_passes(&mut self) -> Result<()> {
        self.end_pass()?;
        self.earlier_needs = Default::default();
        Ok(())
    }

    /// What was gathered for nothing is dropped, since the weights may change next.
    fn end_pass(&mut self) -> Result<()> {
        if !self.needs.is_empty() {
            self.earlier_needs[usize::from(self.is_training)] = std::mem::take(&mut self.needs);
        }
        self.arrived.clear();
        self.prefetch.take().map_or(Ok(()), |(_, (_, pending))| pending().map(drop))
    }

    /// The whole of a parameter. The rest of its block is kept for the calls that follow.
    pub fn whole(&mut self, index: usize, compute_dtype: FloatDType) -> Result<AnyTensor> {
        let narrow = match compute_dtype {
            FloatDType::F16 => Precision::F16,
            FloatDType::BF16 => Precision::Bf16,
            _ => Precision::AsStored,
        };
        let entries = &self.table.entries;
        let request = |index: usize| {
            (index, if entries[index].is_narrowed { narrow } else { Precision::AsStored })
        };
        let own = request(index);
        if !self.arrived.contains_key(&own) {
            let block: Vec<_> = entries[index].block.clone().map(request).collect();
            self.gather(block)?;
        }
        Ok(self.arrived.remove(&own).expect("its block has been gathered"))
    }

    fn gather(&mut self, block: Vec<Request>) -> Result<()> {
        self.arrived.clear();
        if let Some((foreseen, gathering)) = self.prefetch.take() {
            self.receive(gathering, if foreseen == block { &block } else { &[] })?;
        }
        let earlier = &self.earlier_needs[usize::from(self.is_training)];
        let is_as_before = earlier.get(self.needs.len()) == Some(&block);
        let next = earlier.get(self.needs.len() + 1).filter(|_| is_as_before).cloned();
        let now = if self.arrived.is_empty() { block.clone() } else { Vec::new() };
        self.needs.push(block);
        // A wish is told even if it is empty, so that the rounds don't depend on what was foreseen.
        let wish = Wish { gathers: [now, next.unwrap_or_default()], scatters: Vec::new() };
        self.round(Some(wish), BTreeMap::new()).map(drop)
    }

    /// Adds whole gradients to the sums of all ranks, a block at a time.
    pub fn scatter(&mut self, mut gradients: BTreeMap<usize, AnyTensor>) -> Result<()> {
        while let Some(&last) = gradients.keys().next_back() {
            let block = gradients.split_off(&self.table.entries[last].block.start);
            self.round(
                Some(Wish { scatters: block.keys().copied().collect(), ..Wish::default() }),
                block,
            )?;
        }
        Ok(())
    }

    /// Takes part in the others' transfers until every rank has called this.
    pub fn serve(&mut self) -> Result<()> {
        self.end_pass()?;
        while self.round(None, BTreeMap::new())? {}
        self.finish_scatter()
    }

    pub fn take_sums(&mut self) -> BTreeMap<usize, Tensor<1>> {
        std::mem::take(&mut self.sums)
    }

    /// Returns whether any rank had a wish.
    fn round(
        &mut self,
        own: Option<Wish>,
        mut gradients: BTreeMap<usize, AnyTensor>,
    ) -> Result<bool> {
        let [now, next] = own.as_ref().map(|own| own.gathers.clone()).unwrap_or_default();
        let all: Vec<Wish> = self.ranks.gather(WISHES, own)?.into_iter().flatten().collect();
        let [first, second] =
            [0, 1].map(|turn| all.iter().flat_map(|wish| wish.gathers[turn].clone()).collect());
        let [first, second] = [self.start_gather(first)?, self.start_gather(second)?];
        self.receive(first, &now)?;
        match next.is_empty() {
            true => self.receive(second, &[])?,
            false => self.prefetch = Some((next, second)),
        }

        let scatters: BTreeSet<_> = all.iter().flat_map(|wish| wish.scatters.clone()).collect();
        if !scatters.is_empty() {
            // One block's gradients travel while the next block's are computed.
            self.finish_scatter()?;
            let transfers =
                scatters.iter().map(|&index| self.outgoing(index, gradients.remove(&index)));
            let pending = self.ranks.0.start_sharded(
                "sharded gradients",
                self.table.group,
                transfers.collect(),
            )?;
            self.scattering = Some((scatters, pending));
        }
        Ok(!all.is_empty())
    }

    fn start_gather(&self, requests: BTreeSet<Request>) -> Result<Gathering> {
        if requests.is_empty() {
            return Ok((requests, Box::new(|| Ok(Vec::new()))));
        }
        let transfer = |&(index, precision): &Request| {
            let shard = self.shards[index].clone().without_autodiff();
            ShardTransfer::Gather(
                match precision {
                    Precision::AsStored => shard,
                    Precision::F16 => shard.cast(FloatDType::F16),
                    Precision::Bf16 => shard.cast(FloatDType::BF16),
                }
                .flatten(),
            )
        };
        let transfers = requests.iter().map(transfer).collect();
        Ok((requests, self.ranks.0.start_sharded("sharded weights", self.table.group, transfers)?))
    }

    fn receive(&mut self, (requests, pending): Gathering, wanted: &[Request]) -> Result<()> {
        for (request, values) in
            requests.into_iter().zip(pending()?).filter(|(request, _)| wanted.contains(request))
        {
            let shape = self.table.entries[request.0].shape.clone();
            let len = shape.num_elements();
            let values = if values.dims() == [len] { values } else { values.narrow(0, 0, len) };
            self.arrived.insert(request, AnyTensor::from(values).reshape(shape));
        }
        Ok(())
    }

    /// Zeros, for a gradient that only other ranks have.
    fn outgoing(&self, index: usize, gradient: Option<AnyTensor>) -> ShardTransfer {
        let shard = &self.shards[index];
        let dtype = match (shard.dtype(), self.in_bf16) {
            (DType::F64, _) => DType::F64,
            (_, true) => DType::BF16,
            (_, false) => DType::F32,
        };
        let weighted = gradient.map(|gradient| {
            AnyTensor::from(gradient.widen().flatten() * self.weight).cast(dtype.into())
        });
        ShardTransfer::Scatter(padded(
            weighted,
            shard.shape().num_elements() * self.table.group,
            (&self.device, dtype),
        ))
    }

    fn finish_scatter(&mut self) -> Result<()> {
        let Some((indices, pending)) = self.scattering.take() else { return Ok(()) };
        for (index, shard) in indices.into_iter().zip(pending()?) {
            let shard = AnyTensor::from(shard).widen().flatten();
            let sum = self.sums.remove(&index).into_iter().fold(shard, |shard, sum| sum + shard);
            self.sums.insert(index, sum);
        }
        Ok(())
    }
}

/// The values in one row, and then zeros up to `len`.
pub(super) fn padded(values: Option<AnyTensor>, len: usize, kind: (&Device, DType)) -> Tensor<1> {
    let Some(values) = values.map(AnyTensor::flatten) else { return Tensor::zeros([len], kind) };
    match len - values.dims()[0] {
        0 => values,
        missing => Tensor::cat(vec![values, Tensor::zeros([missing], kind)], 0),
    }
}
