//! All-gathers weights and reduce-scatters gradients.
//!
//! Ranks can have different numbers of batches and take different paths through the model. So the
//! transfers happen in rounds: each rank announces what it needs, and every rank then takes part in
//! all the transfers that any rank has announced.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::tensor::{DType, Device, FloatDType, Tensor};
use nilas_kernels::AnyTensor;
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::api::collective::{PendingShards, ShardTransfer};
use crate::{Ranks, Result};

/// It names a round in error messages. Other ranks see only its first 56 bytes.
const ROUND: &str = "sharded weights, in which all ranks must take part";

/// A parameter's index in the table, and the type that it is to be sent in.
type Request = (usize, Precision);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Precision {
    AsStored,
    F16,
    Bf16,
}

/// What one rank needs of a round.
#[derive(Default, Serialize, Deserialize)]
struct Announcement {
    /// The weights that the rank waits for, and those that it prefetches.
    gathers: [Vec<Request>; 2],
    /// The parameters for which it has gradients.
    scatters: Vec<usize>,
}

pub(super) struct Exchange {
    ranks: Ranks,
    table: Arc<Table>,
    device: Device,
    bf16_gradients: bool,
    /// This rank's shards, as the task last held them.
    pub shards: Vec<AnyTensor>,
    /// The weights that have been gathered and not yet used.
    arrived: BTreeMap<Request, AnyTensor>,
    /// The block that this rank is prefetching, and the transfer that includes it.
    prefetch: Option<(Vec<Request>, Gathering)>,
    /// The blocks that this step has gathered so far, in order.
    needs: Vec<Vec<Request>>,
    /// The blocks of the previous evaluation step and of the previous training step. They predict
    /// what to prefetch.
    earlier_needs: [Vec<Vec<Request>>; 2],
    is_training: bool,
    /// Gradients are multiplied by this before they are sent.
    pub weight: f64,
    scattering: Option<(BTreeSet<usize>, PendingShards)>,
    /// This rank's shard of each gradient, summed over all ranks and micro-batches so far.
    sums: BTreeMap<usize, Tensor<1>>,
}

type Gathering = (BTreeSet<Request>, PendingShards);

impl Exchange {
    pub fn new(
        ranks: &Ranks,
        table: Arc<Table>,
        device: &Device,
        bf16_gradients: bool,
        shards: Vec<AnyTensor>,
    ) -> Self {
        Self {
            ranks: ranks.clone(),
            table,
            device: device.clone().without_autodiff(),
            bf16_gradients,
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

    /// This must precede a step's forward pass.
    pub fn begin_step(&mut self, is_training: bool) -> Result<()> {
        self.end_step()?;
        self.is_training = is_training;
        Ok(())
    }

    /// Stops prefetching, by forgetting what earlier steps needed.
    pub fn forget_steps(&mut self) -> Result<()> {
        self.end_step()?;
        self.earlier_needs = Default::default();
        Ok(())
    }

    /// Drops the weights that were gathered and not used, since the optimizer may change them next.
    fn end_step(&mut self) -> Result<()> {
        if !self.needs.is_empty() {
            self.earlier_needs[usize::from(self.is_training)] = std::mem::take(&mut self.needs);
        }
        self.arrived.clear();
        self.prefetch.take().map_or(Ok(()), |(_, (_, pending))| pending().map(drop))
    }

    /// Returns a whole parameter, and keeps the rest of its block for the calls that follow. A factor
    /// of products that is stored in `f32` is sent and returned in the type of the `products`.
    pub fn whole(&mut self, index: usize, products: FloatDType) -> Result<AnyTensor> {
        let narrow = match products {
            FloatDType::F16 => Precision::F16,
            FloatDType::BF16 => Precision::Bf16,
            _ => Precision::AsStored,
        };
        let entries = &self.table.entries;
        let request = |index: usize| {
            let is_narrowed = entries[index].is_factor && self.shards[index].dtype() == DType::F32;
            (index, if is_narrowed { narrow } else { Precision::AsStored })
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
        if let Some((predicted, gathering)) = self.prefetch.take() {
            self.receive(gathering, if predicted == block { &block } else { &[] })?;
        }
        let earlier = &self.earlier_needs[usize::from(self.is_training)];
        let is_as_before = earlier.get(self.needs.len()) == Some(&block);
        let next = earlier.get(self.needs.len() + 1).filter(|_| is_as_before).cloned();
        let now = if self.arrived.is_empty() { block.clone() } else { Vec::new() };
        self.needs.push(block);
        // Even an empty announcement is made, so that the number of rounds doesn't depend on prefetching.
        let needs = Announcement { gathers: [now, next.unwrap_or_default()], scatters: Vec::new() };
        self.round(Some(needs), BTreeMap::new()).map(drop)
    }

    /// Reduce-scatters whole gradients, a block at a time, and adds the results to the sums.
    pub fn scatter(&mut self, mut gradients: BTreeMap<usize, AnyTensor>) -> Result<()> {
        while let Some(&last) = gradients.keys().next_back() {
            let block = gradients.split_off(&self.table.entries[last].block.start);
            self.round(
                Some(Announcement {
                    scatters: block.keys().copied().collect(),
                    ..Announcement::default()
                }),
                block,
            )?;
        }
        Ok(())
    }

    /// Takes part in the other ranks' transfers until every rank has called this.
    pub fn serve(&mut self) -> Result<()> {
        self.end_step()?;
        while self.round(None, BTreeMap::new())? {}
        self.finish_scatter()
    }

    pub fn take_sums(&mut self) -> BTreeMap<usize, Tensor<1>> {
        std::mem::take(&mut self.sums)
    }

    /// Runs one round, and returns whether any rank announced anything.
    fn round(
        &mut self,
        own: Option<Announcement>,
        mut gradients: BTreeMap<usize, AnyTensor>,
    ) -> Result<bool> {
        let [now, next] = own.as_ref().map(|own| own.gathers.clone()).unwrap_or_default();
        let all: Vec<Announcement> = self.ranks.gather(ROUND, own)?.into_iter().flatten().collect();
        let [first, second] =
            [0, 1].map(|turn| all.iter().flat_map(|needs| needs.gathers[turn].clone()).collect());
        let [first, second] = [self.start_gather(first)?, self.start_gather(second)?];
        self.receive(first, &now)?;
        match next.is_empty() {
            true => self.receive(second, &[])?,
            false => self.prefetch = Some((next, second)),
        }

        let scatters: BTreeSet<_> = all.iter().flat_map(|needs| needs.scatters.clone()).collect();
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
            ShardTransfer::AllGather(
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

    /// This rank's term of a gradient. It is zero if only other ranks have one.
    fn outgoing(&self, index: usize, gradient: Option<AnyTensor>) -> ShardTransfer {
        let shard = &self.shards[index];
        let dtype = match (shard.dtype(), self.bf16_gradients) {
            (DType::F64, _) => DType::F64,
            (_, true) => DType::BF16,
            (_, false) => DType::F32,
        };
        let weighted = gradient.map(|gradient| {
            AnyTensor::from(gradient.widen().flatten() * self.weight).cast(dtype.into())
        });
        ShardTransfer::ReduceScatter(padded(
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

/// Flattens the values, and pads them with zeros to `len`.
pub(super) fn padded(values: Option<AnyTensor>, len: usize, kind: (&Device, DType)) -> Tensor<1> {
    let Some(values) = values.map(AnyTensor::flatten) else { return Tensor::zeros([len], kind) };
    match len - values.dims()[0] {
        0 => values,
        missing => Tensor::cat(vec![values, Tensor::zeros([missing], kind)], 0),
    }
}
