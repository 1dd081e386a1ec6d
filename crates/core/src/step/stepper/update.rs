//! Queues updates, and acts on their overflow checks.

use burn::module::Module;
use burn::tensor::Tensor;
use nilas_kernels::device::Readback;

use super::{Event, State, Stepper};
use crate::base::notice::warn;
use crate::step::updater::{Contribution, OverflowCheck, Updater};
use crate::{Error, NonFinite, Progress, Result};

impl Stepper {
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
    pub(super) fn settle(&mut self, progress: &mut Progress) -> Result<()> {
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
