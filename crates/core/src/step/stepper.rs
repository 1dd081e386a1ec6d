//! The one owner of the precision, the optimizers and the update in flight.

use std::collections::HashSet;

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_kernels::AnyTensor;
use nilas_kernels::compile::{Scope, Unfinished};
use nilas_kernels::device::{Layout, Readback};

use super::batch_statistics::Rounds;
use super::updater::{Contribution, OverflowCheck, Updater};
use crate::api::weights::Buffers;
use crate::base::notice::warn;
use crate::sharding::Sharding;
use crate::{Error, NonFinite, Precision, Progress, Ranks, Result, ensure};

/// Makes backward passes and updates.
///
/// A GPU checks a gradient and skips or applies its update by itself, so the host needn't wait for
/// the overflow check. Each method that depends on one waits for it first.
pub(crate) struct Stepper {
    precision: Box<dyn Precision>,
    updaters: Vec<Updater>,
    is_manual: bool,
    state: State,
    /// The task's buffers before the current step's forward passes.
    buffers: Buffers,
    /// Those before the step whose update is in flight, or was found to be skipped.
    buffers_before_update: Option<Buffers>,
    events: Vec<Event>,
    ranks: Ranks,
    pub rounds: Rounds,
    pub sharding: Option<Sharding>,
    /// The scale of the latest backward pass.
    loss_scale: f32,
    /// The norm of the latest gradient that was applied.
    gradient_norm: Option<f64>,
    has_warned_of_half_loss: bool,
}

enum State {
    /// Nothing has happened since the last overflow check.
    Idle,
    /// With the losses whose gradients have been added since.
    Accumulating(Vec<Tensor<1>>),
    /// An update is queued, and its overflow check hasn't been read.
    InFlight { optimizer: usize, step: u64, losses: Vec<Tensor<1>> },
}

/// What has become of an update.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Event {
    Applied,
    Skipped,
}

impl Stepper {
    pub fn new(precision: Box<dyn Precision>, ranks: &Ranks) -> Self {
        Self {
            loss_scale: precision.loss_scale(),
            precision,
            updaters: Vec::new(),
            is_manual: false,
            state: State::Idle,
            buffers: Buffers::default(),
            buffers_before_update: None,
            events: Vec::new(),
            ranks: ranks.clone(),
            rounds: Rounds::new(ranks),
            sharding: None,
            gradient_norm: None,
            has_warned_of_half_loss: false,
        }
    }

    pub fn set_optimizers(&mut self, updaters: Vec<Updater>, is_manual: bool) {
        self.updaters = updaters;
        self.is_manual = is_manual;
    }

    pub fn into_precision(self) -> Box<dyn Precision> {
        self.precision
    }

    pub fn precision(&self) -> &dyn Precision {
        self.precision.as_ref()
    }

    pub fn updaters(&self) -> &[Updater] {
        &self.updaters
    }

    /// The precision and the optimizers, with no update in flight, to be saved, restored or changed.
    pub fn parts(
        &mut self,
        progress: &mut Progress,
    ) -> Result<(&mut dyn Precision, &mut [Updater])> {
        self.settle(progress)?;
        Ok((self.precision.as_mut(), &mut self.updaters))
    }

    pub fn is_manual(&self) -> bool {
        self.is_manual
    }

    pub fn loss_scale(&self) -> f32 {
        self.loss_scale
    }

    pub fn gradient_norm(&self) -> Option<f64> {
        self.gradient_norm
    }

    /// Takes back what a checkpoint kept of the last two.
    pub fn restore_readings(&mut self, loss_scale: Option<f32>, gradient_norm: Option<f64>) {
        self.loss_scale = loss_scale.unwrap_or(self.precision.loss_scale());
        self.gradient_norm = gradient_norm;
    }

    /// The losses that have gone into the coming update.
    pub fn losses(&self) -> &[Tensor<1>] {
        match &self.state {
            State::Accumulating(losses) => losses,
            State::Idle | State::InFlight { .. } => &[],
        }
    }

    /// What has become of the updates whose overflow checks were read since the last call.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// Before a step's first forward pass: notes the buffers that a skipped update goes back to.
    pub fn begin_step(&mut self, task: &impl Module) {
        let earlier = std::mem::replace(&mut self.buffers, Buffers::of(task));
        if matches!(self.state, State::InFlight { .. }) {
            self.buffers_before_update.get_or_insert(earlier);
        }
    }

    /// After a manual step that leaves a gradient for a later one. If it has spoilt the buffers, they
    /// go back now, since that update could take them back only to its own step's start.
    pub fn end_manual_step(&self, task: &mut impl Module) -> Result<()> {
        // A buffer such as an attention mask may hold infinities by design.
        if self.has_gradient()
            && self.buffers_may_have_changed(task)
            && Buffers::of(task).count_non_finite()? > self.buffers.count_non_finite()?
        {
            self.restore_buffers(task);
        }

        Ok(())
    }

    /// Whether an optimizer has a gradient that it hasn't applied. Between steps only a manual one can.
    pub fn has_gradient(&self) -> bool {
        self.updaters.iter().any(Updater::has_gradient)
    }

    pub fn buffers_may_have_changed(&self, task: &impl Module) -> bool {
        self.buffers.may_have_changed(task)
    }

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
                scope.end()?;
                self.updaters[optimizer].add_batch(parts, weight, factor)?;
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
        self.updaters[0].gradients(task, scaled_loss)
    }

    /// How a replay may join the gradients, if they go straight to the update.
    pub fn layout_to_join(&self) -> Option<&Layout> {
        self.updaters[0].layout_to_join().filter(|_| self.ranks.world_size() == 1)
    }

    /// Has the task's running statistics show their latest update.
    pub fn bring_buffers_up_to_date(&self, task: &impl Module) {
        self.buffers.bring_up_to_date(task);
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

    /// What this rank has for the automatic optimizer's update. If it `sends`, the rest of its
    /// gradient leaves now.
    pub fn contribute(&mut self, sends: bool, progress: &mut Progress) -> Result<Contribution> {
        // A rank that had no batch hasn't heard the last overflow check yet.
        self.settle(progress)?;
        if self.is_manual {
            return Ok(Contribution::default());
        }
        if let Some(sharding) = &self.sharding {
            self.updaters[0].collect_shards(sharding);
        } else if sends {
            self.updaters[0].start_sum()?;
        }
        Ok(self.updaters[0].contribution())
    }

    /// Finishes an optimizer's sum over the ranks, and sets its rates.
    pub fn finish_sum(&mut self, optimizer: usize, all: &Contribution, epoch: u64) -> Result<()> {
        self.updaters[optimizer].finish_sum(all)?;
        self.updaters[optimizer].set_rates(epoch)
    }

    /// How many times too large the optimizers' gradients are.
    fn gradient_scale(&self) -> f64 {
        if self.is_manual { 1.0 } else { self.precision.loss_scale().into() }
    }

    /// The path and the gradient of each parameter that has one.
    pub fn mean_gradients(&self) -> Result<Vec<(String, AnyTensor)>> {
        let mut named = Vec::new();
        for updater in &self.updaters {
            let (parts, _) = updater.mean_gradient(self.gradient_scale())?;
            let all = updater.paths().iter().zip(parts);
            named.extend(all.filter_map(|(path, part)| Some((path.clone(), part?))));
        }
        Ok(named)
    }

    /// Replaces each of the [`mean_gradients`](Self::mean_gradients) by what `edit` makes of it.
    pub fn edit_gradients(
        &mut self,
        mut edit: impl FnMut(&str, AnyTensor) -> Result<AnyTensor>,
    ) -> Result<()> {
        let (scale, adapts) = (self.gradient_scale(), self.precision.adapts());
        for updater in self.updaters.iter_mut() {
            let (mut parts, weight) = updater.mean_gradient(scale)?;
            for (path, part) in updater.paths().iter().zip(&mut parts) {
                let Some(old) = part.take() else { continue };
                let new = edit(path, old.clone())?.without_autodiff();
                let describe = |part: &AnyTensor| (part.shape(), part.dtype(), part.device());
                crate::ensure!(
                    describe(&new) == describe(&old),
                    "the gradient of {path} was edited into {:?}; it must stay {:?}",
                    describe(&new),
                    describe(&old)
                );
                // The loss scale learns of an overflow from the gradient, and a clamp would hide it.
                *part =
                    Some(if adapts { new.map_flat(|new| new + old.flatten() * 0.0) } else { new });
            }
            if weight > 0 {
                updater.replace_gradient(parts, scale * weight as f64);
            }
        }
        Ok(())
    }

    /// Drops the automatic optimizer's gradient, once what was sent of it has arrived.
    pub fn discard_gradient(&mut self) -> Result<()> {
        if !self.is_manual {
            self.state = State::Idle;
            self.updaters[0].discard_gradient()?;
        }
        Ok(())
    }

    /// Takes the task's buffers back to where the step began.
    pub fn restore_buffers(&self, task: &mut impl Module) {
        self.put_back(&self.buffers, task);
    }

    /// After a run has failed: takes back the buffers of an update whose overflow check came late.
    pub fn restore_buffers_of_skipped_update(&self, task: &mut impl Module) {
        if self.events.last() == Some(&Event::Skipped) && !self.precision.adapts() {
            self.put_back(self.buffers_before_update.as_ref().unwrap_or(&self.buffers), task);
        }
    }

    fn put_back(&self, buffers: &Buffers, task: &mut impl Module) {
        let trained: HashSet<_> =
            self.updaters.iter().flat_map(Updater::paths).map(String::as_str).collect();
        buffers.put_back(task, |path| trained.contains(path));
    }

    /// Queues an optimizer's update. If it `waits`, the overflow check is read at once, and a skipped
    /// update takes the buffers back; it must whenever they may have changed and the run can go on.
    pub fn update(
        &mut self,
        task: &mut impl Module,
        optimizer: usize,
        all: &Contribution,
        waits: bool,
        progress: &mut Progress,
    ) -> Result<()> {
        self.ranks.note(progress.global_step, "the update");
        let scales = (self.gradient_scale(), self.precision.next_scales().filter(|_| !waits));
        self.updaters[optimizer].update(task, scales, all)?;
        let losses = match std::mem::replace(&mut self.state, State::Idle) {
            State::Accumulating(losses) => losses,
            State::Idle | State::InFlight { .. } => Vec::new(),
        };
        self.buffers_before_update = None;
        self.state = State::InFlight { optimizer, step: progress.global_step, losses };
        progress.applied_updates += 1;
        if !waits {
            return Ok(());
        }
        let outcome = self.settle(progress);
        if self.events.last() == Some(&Event::Skipped) {
            self.restore_buffers(task);
        }
        outcome
    }

    /// Makes the manual updates that the ranks ask for, until this rank's `wish` is met. A rank that
    /// wishes for none takes part until no rank does, so all make the same collective calls.
    pub fn join_manual_updates(
        &mut self,
        task: &mut impl Module,
        wish: Option<usize>,
        progress: &mut Progress,
    ) -> Result<()> {
        loop {
            let own: Vec<_> = self.updaters.iter().map(Updater::contribution).collect();
            let all = self.rounds.gather((wish, own))?;
            let Some(chosen) = all.iter().filter_map(|(wish, _)| *wish).min() else {
                return Ok(());
            };
            let parts = all.into_iter().map(|(_, mut parts)| parts.swap_remove(chosen));
            if let Some(sum) = parts.reduce(Contribution::merge).filter(|sum| sum.weight > 0) {
                self.finish_sum(chosen, &sum, progress.epoch)?;
                self.update(task, chosen, &sum, true, progress)?;
            }
            if wish == Some(chosen) {
                return Ok(());
            }
        }
    }

    /// Counts the update in flight as applied or skipped, without telling the other ranks. Returns
    /// the path of a parameter that made it skip, its step and its losses.
    pub fn count_update(
        &mut self,
        progress: &mut Progress,
    ) -> Result<Option<(String, u64, Vec<Tensor<1>>)>> {
        let State::InFlight { optimizer, step, losses } = &mut self.state else { return Ok(None) };
        let optimizer = *optimizer;
        let step = *step;
        let losses = std::mem::take(losses);
        self.state = State::Idle;
        self.ranks.note(progress.global_step, "the wait for the device");
        match self.updaters[optimizer].wait_for_check()? {
            OverflowCheck::Applied { gradient_norm } => {
                self.buffers_before_update = None;
                self.gradient_norm = Some(gradient_norm);
                self.events.push(Event::Applied);
                self.precision.record(None).map(|()| None)
            }
            OverflowCheck::Skipped(parameter) => {
                progress.applied_updates -= 1;
                progress.skipped_updates += 1;
                self.events.push(Event::Skipped);
                Ok(Some((parameter, step, losses)))
            }
        }
    }

    /// Waits for the overflow check of the update in flight, if there is one, and acts on it.
    ///
    /// After a skipped update this communicates. Every rank gets here between the same two other
    /// collective calls, and all have the same result, since they reduced to the same gradient.
    fn settle(&mut self, progress: &mut Progress) -> Result<()> {
        let Some((parameter, step, losses)) = self.count_update(progress)? else { return Ok(()) };
        let is_finite = Readback::start(losses)?.wait()?.into_iter().all(f64::is_finite);
        let are_finite = self.ranks.gather("an overflow's cause", is_finite)?;
        let culprit = are_finite.iter().position(|is_finite| !is_finite);
        let fault = culprit.map_or(NonFinite::Gradient(parameter), NonFinite::Loss);
        let in_update = |error: Error| error.context(format!("in update {step}"));
        self.precision.record(Some(&fault)).map_err(in_update)?;
        if culprit.is_some() && self.ranks.rank() == 0 {
            warn(format!("update {step} was skipped: {fault}"));
        }
        Ok(())
    }
}
