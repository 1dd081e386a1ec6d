//! Sums an optimizer's gradient over the ranks, during the backward pass where it can.

use burn::module::Module;
use burn::tensor::Tensor;
use nilas_kernels::AnyTensor;
use nilas_kernels::autodiff::{GradientSink, backward_into};

use super::{Contribution, Updater};
use crate::Result;
use crate::step::all_reduce::AllReduce;

impl Updater {
    /// As [`add_batch`](Self::add_batch), but the sum over the ranks starts during the backward pass.
    pub(in crate::step) fn backward_and_send(
        &mut self,
        task: &impl Module,
        loss: Tensor<1>,
        weight: usize,
        factor: f64,
    ) -> Result<()> {
        let (_, params) = self.selection.find(task, &self.member, &self.groups.paths)?;
        self.weight = self.weight.saturating_add(weight);
        let mut all_reduce = self.take_all_reduce()?;
        all_reduce.expect(
            params.iter().map(AnyTensor::is_require_grad).collect(),
            weight as f64 * factor,
        );
        let (mut gradients, mut all_reduce) = backward_into(&loss, &params, all_reduce)?;
        for (index, param) in params.iter().enumerate() {
            if let Some(part) = param.take_gradient(&mut gradients) {
                all_reduce.receive(index, part);
            }
            self.used[index] |= all_reduce.received[index];
        }
        self.all_reduce.insert(all_reduce).send_rest()
    }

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
        self.all_reduce.insert(all_reduce).send();
        Ok(())
    }

    pub(in crate::step) fn contribution(&self) -> Contribution {
        Contribution {
            weight: self.weight,
            unused: (0..self.used.len()).filter(|&index| !self.used[index]).collect(),
            late: self.all_reduce.as_ref().map(AllReduce::late).unwrap_or_default(),
        }
    }

    fn take_all_reduce(&mut self) -> Result<AllReduce> {
        if let Some(begun) = self.all_reduce.take() {
            return Ok(begun);
        }
        let earlier = std::mem::take(&mut self.gradient);
        AllReduce::new(earlier, &self.groups.layout, &self.groups.device, &self.ranks, self.in_bf16)
    }

    /// Starts what the backward pass hasn't of the sum over the ranks.
    pub(in crate::step) fn start_sum(&mut self) -> Result<()> {
        let all_reduce = self.take_all_reduce()?;
        self.all_reduce.insert(all_reduce).send_rest()
    }

    pub(in crate::step) fn finish_sum(&mut self, all: &Contribution) -> Result<()> {
        if let Some(sharding) = self.sharding.clone() {
            self.sum_whole_parts(&sharding)?;
        } else if self.ranks.world_size() > 1 {
            self.gradient = self.take_all_reduce()?.finish(&all.late)?;
        }
        self.summed = Some(all.clone());
        Ok(())
    }
}
