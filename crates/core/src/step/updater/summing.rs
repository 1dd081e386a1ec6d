//! Sums an optimizer's gradient over the ranks, during the backward pass where it can.

use nilas_kernels::AnyTensor;

use super::{Contribution, Updater};
use crate::Result;
use crate::step::all_reduce::AllReduce;

impl Updater {
    /// As [`add_batch`](Self::add_batch), for a gradient whose `parts` come to [`send`](Self::send).
    pub(in crate::step) fn begin_sending(
        &mut self,
        parts: &[Option<AnyTensor>],
        weight: usize,
        factor: f64,
    ) -> Result<()> {
        self.weight = self.weight.saturating_add(weight);
        let all_reduce = self.take_all_reduce()?;
        self.all_reduce
            .insert(all_reduce)
            .expect(parts.iter().map(Option::is_some).collect(), weight as f64 * factor);
        Ok(())
    }

    /// Takes some of those parts, each with its place, and sends the buckets that are then full.
    pub(in crate::step) fn send(&mut self, parts: Vec<(usize, AnyTensor)>) -> Result<()> {
        let mut all_reduce = self.take_all_reduce()?;
        for (index, part) in parts {
            all_reduce.receive(index, part);
            self.used[index] = true;
        }
        self.all_reduce.insert(all_reduce).send_full_buckets()
    }

    pub(in crate::step) fn contribution(&self) -> Contribution {
        Contribution {
            weight: self.weight,
            unused: (0..self.used.len()).filter(|&index| !self.used[index]).collect(),
        }
    }

    fn take_all_reduce(&mut self) -> Result<AllReduce> {
        if let Some(begun) = self.all_reduce.take() {
            return Ok(begun);
        }
        let earlier = std::mem::take(&mut self.gradient);
        AllReduce::new(earlier, &self.groups.layout, &self.groups.device, &self.ranks, self.in_bf16)
    }

    /// Sends the buckets that the backward pass hasn't sent.
    pub(in crate::step) fn start_sum(&mut self) -> Result<()> {
        let all_reduce = self.take_all_reduce()?;
        self.all_reduce.insert(all_reduce).send_rest()
    }

    pub(in crate::step) fn finish_sum(&mut self, all: &Contribution) -> Result<()> {
        if let Some(sharding) = self.sharding.clone() {
            self.sum_whole_parts(&sharding)?;
        } else if self.ranks.world_size() > 1 {
            self.gradient = self.take_all_reduce()?.finish()?;
        }
        self.summed = Some(all.clone());
        Ok(())
    }
}
