//! The backward pass of a micro-batch, from its loss to the start of the sum over the ranks.

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::compile::{Scope, Unfinished};
use nilas_kernels::device::{Layout, drop_all};

use super::{State, Stepper};
use crate::base::notice::warn;
use crate::{Progress, Result, ensure};

impl Stepper {
    /// Checks a loss, and gives it at least 32 bits so that it can be scaled.
    pub fn check_loss(&mut self, loss: Tensor<1>) -> Result<Tensor<1>> {
        let [count] = loss.dims();
        ensure!(count == 1, "the loss holds {count} values; it must be one");
        if loss.dtype() == DType::F16 && !std::mem::replace(&mut self.has_warned_of_half_loss, true)
        {
            warn(
                "the loss was computed in f16, where large sums overflow; pass the model's output \
                 through nilas_precision::widen, or use nilas_precision::loss",
            );
        }
        Ok(AnyTensor::from(loss).widen().into_tensor()?)
    }

    /// Adds the gradient of `loss`, times `weight`, to an optimizer's, and ends the `scope` in which
    /// the forward pass ran. If it `sends`, the sum over the ranks starts meanwhile.
    pub fn backward(
        &mut self,
        task: &impl Module,
        optimizer: usize,
        (loss, weight): (Tensor<1>, usize),
        (sends, scope): (bool, Scope),
        progress: &mut Progress,
    ) -> Result<()> {
        // A compiled step reaches the device only at the scope's end, so nothing waits before that
        // unless it must. Otherwise the forward pass is queued, and the device has work meanwhile.
        if !scope.is_active() {
            self.settle(progress)?;
        }
        if weight == 0 {
            scope.end()?;
            return self.settle(progress);
        }
        check_is_tracked(&loss)?;
        self.ranks.note(progress.global_step, "the backward pass");
        let plain = loss.clone().without_autodiff();
        let loss = if scope.is_active() {
            let scale = self.changing_scale(&plain.device(), progress)?;
            scale.into_iter().fold(loss, |loss, scale| loss * scale.cast(plain.dtype()))
        } else {
            let scale = self.precision.loss_scale();
            if scale == 1.0 { loss } else { loss * scale }
        };
        // Another optimizer's update can change the scale before this one steps. It has been waited for.
        let factor =
            if self.is_manual { f64::from(self.precision.loss_scale()).recip() } else { 1.0 };
        if let Some(sharding) = &self.sharding {
            self.updaters[optimizer].backward_sharded(sharding, task, (loss, weight), scope)?;
        } else {
            let parts = self.updaters[optimizer].gradients(task, loss)?;
            if scope.is_active() {
                self.buffers.bring_up_to_date(task);
            }
            if sends {
                self.send_in_stages(
                    optimizer,
                    (parts, scope.end_in_stages()?),
                    (weight, factor),
                    progress,
                )?;
            } else {
                let joined = match self.layout_to_join().filter(|_| !self.is_manual) {
                    Some(layout) => scope.end_joined(&parts, layout)?,
                    None => scope.end().map(|()| None)?,
                };
                if let Some(joined) = joined {
                    // The update overwrites the joined gradient once no part shares its memory.
                    drop_all(parts.into_iter().flatten().collect());
                    self.updaters[optimizer].add_joined(joined, weight);
                } else {
                    self.updaters[optimizer].add_batch(parts, weight, factor)?;
                }
            }
        }
        self.note_loss(plain, progress)
    }

    /// The scale for the coming backward pass, unless it is always 1. It waits for the update in flight
    /// only if the device can't choose the scale.
    pub fn changing_scale(
        &mut self,
        device: &Device,
        progress: &mut Progress,
    ) -> Result<Option<Tensor<1>>> {
        if !self.precision.adapts() && self.precision.loss_scale() == 1.0 {
            return Ok(None);
        }
        if let State::InFlight { optimizer, .. } = self.state
            && let Some(chosen) = self.updaters[optimizer].next_scale()
        {
            return Ok(Some(chosen));
        }
        self.settle(progress)?;
        let scale = TensorData::from([self.precision.loss_scale()]);
        Ok(Some(Tensor::from_data(scale, (&device.clone().without_autodiff(), DType::F32))))
    }

    /// Those of the automatic optimizer's parameters, for [`add_gradients`](Self::add_gradients).
    pub fn gradients(
        &mut self,
        task: &impl Module,
        scaled_loss: Tensor<1>,
    ) -> Result<Vec<Option<AnyTensor>>> {
        check_is_tracked(&scaled_loss)?;
        self.updaters[0].gradients(task, scaled_loss)
    }

    /// How a compiled step may join the gradients, if they go straight to the update.
    pub fn layout_to_join(&self) -> Option<&Layout> {
        self.updaters[0].layout_to_join().filter(|_| self.ranks.world_size() == 1)
    }

    /// As [`backward`](Self::backward), for gradients that a compiled `step` gives with its `loss`.
    /// They are `joined`, or else each by itself.
    pub fn add_gradients(
        &mut self,
        (gradients, joined, step): (Vec<Option<AnyTensor>>, Option<Tensor<1>>, Unfinished),
        (loss, weight): (Tensor<1>, usize),
        sends: bool,
        progress: &mut Progress,
    ) -> Result<()> {
        if weight == 0 {
            step.finish()?;
            return self.settle(progress);
        }
        if let Some(joined) = joined {
            step.finish()?;
            self.updaters[0].add_joined(joined, weight);
        } else if sends {
            self.send_in_stages(0, (gradients, step), (weight, 1.0), progress)?;
        } else {
            step.finish()?;
            self.updaters[0].add_batch(gradients, weight, 1.0)?;
        }
        self.note_loss(loss, progress)
    }

    /// Each part of the gradient leaves once the kernels that write it are queued.
    fn send_in_stages(
        &mut self,
        optimizer: usize,
        (parts, step): (Vec<Option<AnyTensor>>, Unfinished),
        (weight, factor): (usize, f64),
        progress: &mut Progress,
    ) -> Result<()> {
        self.updaters[optimizer].begin_sending(&parts, weight, factor)?;
        for ready in step.stages(parts) {
            // By now the device has work for the length of this wait.
            self.settle(progress)?;
            self.updaters[optimizer].send(ready?)?;
        }
        self.updaters[optimizer].start_sum()
    }

    fn note_loss(&mut self, loss: Tensor<1>, progress: &mut Progress) -> Result<()> {
        self.settle(progress)?;
        self.loss_scale = self.precision.loss_scale();
        match &mut self.state {
            State::Accumulating(losses) => losses.push(loss),
            idle => *idle = State::Accumulating(vec![loss]),
        }
        Ok(())
    }
}

fn check_is_tracked(loss: &Tensor<1>) -> Result<()> {
    ensure!(
        loss.is_tracked(),
        "the loss depends on no trainable parameter. Check that neither it nor the model's output \
         went through detach, without_autodiff or the host, as with into_scalar or to_data"
    );
    Ok(())
}
