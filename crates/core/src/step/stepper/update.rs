//! Queues updates, and acts on their overflow checks.

use burn::module::Module;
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
        // This copy is queued first, so it has arrived by the time that the overflow check has.
        let losses = Readback::start(self.losses().to_vec())?;
        self.updaters[optimizer].update(task, scales, all)?;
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
    /// the path of a parameter that made it skip, its step, and whether this rank's losses were finite.
    pub fn count_update(&mut self, progress: &mut Progress) -> Result<Option<(String, u64, bool)>> {
        let (optimizer, step, losses) = match std::mem::replace(&mut self.state, State::Idle) {
            State::InFlight { optimizer, step, losses } => (optimizer, step, losses),
            other => {
                self.state = other;
                return Ok(None);
            }
        };
        self.ranks.note(progress.global_step, "the wait for the device");
        let check = self.updaters[optimizer].wait_for_check()?;
        let non_finite_loss = losses.wait()?.into_iter().find(|loss| !loss.is_finite());
        match check {
            OverflowCheck::Applied { gradient_norm } => {
                if let Some(loss) = non_finite_loss {
                    self.warn_of_non_finite_loss(loss, step);
                }
                self.buffers_before_update = None;
                self.gradient_norm = Some(gradient_norm);
                self.events.push(Event::Applied);
                self.precision.record(None).map(|()| None)
            }
            OverflowCheck::Skipped(parameter) => {
                progress.applied_updates -= 1;
                progress.skipped_updates += 1;
                self.events.push(Event::Skipped);
                Ok(Some((parameter, step, non_finite_loss.is_none())))
            }
        }
    }

    /// The overflow check sees only the gradient, which may be finite although the loss isn't.
    fn warn_of_non_finite_loss(&mut self, loss: f64, step: u64) {
        if !std::mem::replace(&mut self.has_warned_of_non_finite_loss, true) {
            warn(format!(
                "the training loss is {loss} in step {step} on rank {}. Its gradient is finite, so \
                 training continues, and this warning isn't repeated. To end the run at such a loss, \
                 add the callback NonFiniteGuard",
                self.ranks.rank()
            ));
        }
    }

    /// Waits for the overflow check of the update in flight, if there is one, and acts on it.
    ///
    /// After a skipped update this communicates. Every rank gets here between the same two other
    /// collective calls, and all have the same result, since they reduced to the same gradient.
    pub(super) fn settle(&mut self, progress: &mut Progress) -> Result<()> {
        let Some((parameter, step, is_finite)) = self.count_update(progress)? else {
            return Ok(());
        };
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
