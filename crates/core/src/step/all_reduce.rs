//! The sum of one update's gradient over the ranks, in buckets that leave as they fill.
//!
//! Every rank sends every bucket once, from the last parameters to the first, whatever its backward
//! pass did.

use std::ops::Range;

use burn::tensor::{DType, Device, FloatDType};
use nilas_kernels::AnyTensor;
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
    /// The parameters whose gradients have yet to arrive.
    awaited: Vec<bool>,
    sent: usize,
    pending: Vec<Pending>,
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
            sent: 0,
            pending: Vec::new(),
        })
    }

    /// Readies it for a backward pass that reaches the `awaited` parameters, and counts `weight` times.
    pub fn expect(&mut self, awaited: Vec<bool>, weight: f64) {
        self.awaited = awaited;
        self.fresh.1 = weight;
    }

    /// Takes the gradient of the parameter at `index`.
    pub fn receive(&mut self, index: usize, gradient: AnyTensor) {
        self.awaited[index] = false;
        self.fresh.0[index] = Some(gradient);
    }

    /// Sends the next buckets, up to the first that still waits for a gradient.
    pub fn send_full_buckets(&mut self) -> Result<()> {
        let is_full =
            |(range, _): &&(Range<usize>, Layout)| !self.awaited[range.clone()].contains(&true);
        let full = self.buckets[self.sent..].iter().take_while(is_full).count();
        self.send_up_to(self.sent + full)
    }

    pub fn send_rest(&mut self) -> Result<()> {
        self.send_up_to(self.buckets.len())
    }

    /// Waits for the sum.
    pub fn finish(mut self) -> Result<Gradient> {
        self.send_rest()?;
        let mut flats = Vec::new();
        for pending in self.pending {
            flats.extend(pending()?);
        }
        let widen = |flat| match self.in_bf16 {
            true => AnyTensor::from(flat).widen().flatten(),
            false => flat,
        };
        let mut parts = Vec::new();
        for ((_, layout), flat) in self.buckets.iter().zip(flats).rev() {
            parts.extend(layout.split(widen(flat))?.into_iter().map(Some));
        }
        Ok(Gradient::Lone(parts, 1.0))
    }

    fn send_up_to(&mut self, end: usize) -> Result<()> {
        let first = std::mem::replace(&mut self.sent, end);
        let mut transfers = Vec::new();
        for (range, layout) in &self.buckets[first..end] {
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
