//! Optimizer state that is divided between the ranks. Each keeps that of a run of whole parameters.

use std::ops::Range;

use burn::tensor::{DType, Device};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::Layout;

use crate::api::ranks::layout_for;
use crate::{Ranks, Result};

/// An optimizer's counters, by name.
pub(super) type Scalars = std::collections::BTreeMap<String, burn_pack::Scalar>;

/// An optimizer's counters and tensors, by name.
pub(super) type Exported = (Scalars, Vec<(String, AnyTensor)>);

pub(super) struct Shards {
    ranks: Ranks,
    /// Each rank's parameters.
    ranges: Vec<Range<usize>>,
}

impl Shards {
    /// About equal in values. With a job of one, the state is whole.
    pub fn new(layout: &Layout, ranks: &Ranks) -> Self {
        let total = layout.sizes().sum::<usize>().max(1);
        let count = ranks.world_size();
        let mut before = 0;
        let owner = |size: usize| {
            before += size;
            ((before - size.div_ceil(2)) * count / total).min(count - 1)
        };
        let owners: Vec<_> = layout.sizes().map(owner).collect();
        let start = |rank| owners.partition_point(|&owner| owner < rank);
        Self {
            ranks: ranks.clone(),
            ranges: (0..count).map(|rank| start(rank)..start(rank + 1)).collect(),
        }
    }

    pub fn own(&self) -> Range<usize> {
        self.ranges[self.ranks.rank()].clone()
    }

    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    /// All the weights, from each rank's `own`.
    pub fn join_weights(
        &self,
        own: Vec<AnyTensor>,
        layout: &Layout,
        device: &Device,
    ) -> Result<Vec<AnyTensor>> {
        if self.ranges.len() == 1 {
            return Ok(own);
        }
        let layouts: Vec<_> = self.ranges.iter().map(|range| layout.part(range.clone())).collect();
        self.ranks.share("updated weights", &layouts, own, device)
    }

    /// The whole state, on the host of each rank that `wants` it. One shard at a time is on the device.
    pub fn join_state(&self, own: Exported, device: &Device, wants: bool) -> Result<Exported> {
        if self.ranges.len() == 1 {
            return Ok(own);
        }
        let describe = |(name, tensor): &(String, AnyTensor)| {
            (name.clone(), tensor.shape().to_vec(), tensor.dtype())
        };
        let listing: (_, Vec<_>) = (own.0, own.1.iter().map(describe).collect());
        let mut whole = Exported::default();
        for (root, (scalars, listed)) in
            self.ranks.gather("optimizer state", listing)?.into_iter().enumerate()
        {
            let widest = listed.iter().map(|entry| entry.2).find(|&dtype| dtype == DType::F64);
            let mut layouts = vec![Layout::new([]); root];
            layouts.push(layout_for(
                listed.iter().map(|entry| entry.1.clone().into()),
                widest.unwrap_or(DType::F32),
            ));
            let sent = own.1.iter().filter(|_| root == self.ranks.rank());
            let sent = sent.map(|(_, tensor)| tensor.clone().to_device(device)).collect();
            let tensors = self.ranks.share("optimizer state", &layouts, sent, device)?;
            whole.0.extend(scalars);
            for ((name, _, dtype), tensor) in listed.into_iter().zip(tensors).filter(|_| wants) {
                whole.1.push((name, tensor.cast(dtype.into()).to_device(&Device::flex())));
            }
        }
        Ok(whole)
    }
}
