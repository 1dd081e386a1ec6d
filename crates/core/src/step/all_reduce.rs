//! The sum of one update's gradient over the ranks, in buckets that leave as they fill.
//!
//! Every rank sends every bucket once, from the last parameters to the first, whatever its backward
//! pass did. A term that comes after its bucket has left goes in a second round.

use std::ops::Range;

use burn::tensor::{DType, Device, FloatDType};
use nilas_kernels::AnyTensor;
use nilas_kernels::autodiff::GradientSink;
use nilas_kernels::device::Layout;

use super::gradient::{Gradient, Parts};
use crate::api::collective::{Pending, Transfer};
use crate::{Ranks, Result};

const PURPOSE: &str = "gradients";
/// Each bucket has a fixed cost, so there are about this many, of at least this many values.
const BUCKETS: usize = 12;
const LEAST_VALUES: usize = 1 << 16;

pub(super) struct AllReduce {
    ranks: Ranks,
    device: Device,
    in_bf16: bool,
    /// Each with its parameters.
    buckets: Vec<(Range<usize>, Layout)>,
    /// The gradient so far, and what it is to be multiplied by.
    earlier: (Parts, f64),
    /// The same for the backward pass under way.
    fresh: (Parts, f64),
    /// The parameters that a bucket waits for.
    awaited: Vec<bool>,
    /// Those that have had a term.
    pub received: Vec<bool>,
    sent: usize,
    pending: Vec<Pending>,
    /// From the middle of a backward pass, which is left to end.
    failure: Option<crate::Error>,
}

impl AllReduce {
    pub fn new(
        earlier: Gradient,
        layout: &Layout,
        device: &Device,
        ranks: &Ranks,
        in_bf16: bool,
    ) -> Result<Self> {
        let count = layout.sizes().len();
        let least = (layout.sizes().sum::<usize>() / BUCKETS).max(LEAST_VALUES);
        let mut buckets = Vec::new();
        let mut end = count;
        let mut values = 0;
        for (index, size) in layout.sizes().enumerate().rev() {
            values += size;
            if values >= least || index == 0 {
                buckets.push((index..end, layout.part(index..end)));
                end = index;
                values = 0;
            }
        }
        Ok(Self {
            ranks: ranks.clone(),
            device: device.clone(),
            in_bf16,
            buckets,
            earlier: match earlier {
                Gradient::Zero => (vec![None; count], 1.0),
                some => some.into_parts(layout, device)?,
            },
            fresh: (vec![None; count], 1.0),
            awaited: vec![false; count],
            received: vec![false; count],
            sent: 0,
            pending: Vec::new(),
            failure: None,
        })
    }

    /// Readies it for a backward pass that reaches the `awaited` parameters, and counts `weight` times.
    pub fn expect(&mut self, awaited: Vec<bool>, weight: f64) {
        self.awaited = awaited;
        self.fresh.1 = weight;
    }

    pub fn send_rest(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.send_up_to(self.buckets.len())
    }

    /// The buckets that got a term after they had left.
    pub fn late(&self) -> Vec<usize> {
        let is_late = |&bucket: &usize| {
            self.fresh.0[self.buckets[bucket].0.clone()].iter().any(Option::is_some)
        };
        (0..self.sent).filter(is_late).collect()
    }

    /// The sum. `late` has the buckets that are late on any rank.
    pub fn finish(mut self, late: &[usize]) -> Result<Gradient> {
        self.send_rest()?;
        self.start(late.iter().copied())?;
        let mut flats = Vec::new();
        for pending in self.pending {
            flats.extend(pending()?);
        }
        let widen = |flat| match self.in_bf16 {
            true => AnyTensor::from(flat).widen().flatten(),
            false => flat,
        };
        let mut flats: Vec<_> = flats.into_iter().map(widen).collect();
        for (&bucket, more) in late.iter().zip(flats.split_off(self.buckets.len())) {
            flats[bucket] = flats[bucket].clone() + more;
        }
        let mut parts = Vec::new();
        for ((_, layout), flat) in self.buckets.iter().zip(flats).rev() {
            parts.extend(layout.split(flat)?.into_iter().map(Some));
        }
        Ok(Gradient::Lone(parts, 1.0))
    }

    fn send_up_to(&mut self, end: usize) -> Result<()> {
        let first = std::mem::replace(&mut self.sent, end);
        self.start(first..end)
    }

    fn start(&mut self, buckets: impl Iterator<Item = usize>) -> Result<()> {
        let mut transfers = Vec::new();
        for (range, layout) in buckets.map(|bucket| &self.buckets[bucket]) {
            let mut sum = None;
            for (parts, weight) in [&mut self.earlier, &mut self.fresh] {
                let parts: Parts = parts[range.clone()].iter_mut().map(Option::take).collect();
                if parts.iter().any(Option::is_some) {
                    sum = Some(layout.accumulate(sum, parts, *weight, &self.device)?);
                }
            }
            let sum = sum.unwrap_or_else(|| layout.zeros(&self.device));
            let narrow = self.in_bf16 && sum.dtype() == DType::F32;
            transfers.push(Transfer::sum(if narrow { sum.cast(FloatDType::BF16) } else { sum }));
        }
        if !transfers.is_empty() {
            self.pending.push(self.ranks.0.start(PURPOSE, transfers)?);
        }
        Ok(())
    }
}

impl GradientSink for AllReduce {
    fn receive(&mut self, index: usize, gradient: AnyTensor) {
        self.received[index] = true;
        let slot = &mut self.fresh.0[index];
        *slot = Some(match slot.take() {
            Some(earlier) => gradient.map_flat(|values| values + earlier.flatten()),
            None => gradient,
        });
    }

    fn held(&self) -> usize {
        let unsent = self.buckets.get(self.sent).map_or(0, |(range, _)| range.end);
        self.fresh.0[..unsent].iter().flatten().map(|part| part.shape().num_elements()).sum()
    }

    fn send(&mut self) {
        let is_full = |(range, _): &&(Range<usize>, Layout)| {
            range.clone().all(|index| self.received[index] || !self.awaited[index])
        };
        let full = self.buckets[self.sent..].iter().take_while(is_full).count();
        if self.failure.is_none() {
            self.failure = self.send_up_to(self.sent + full).err();
        }
    }
}
