//! Takes buffers, such as BatchNorm's statistics, back when their step's update is skipped.

use std::collections::HashSet;

use burn::module::Module;

use super::{Event, State, Stepper};
use crate::Result;
use crate::api::weights::Buffers;
use crate::step::updater::Updater;

impl Stepper {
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

    pub fn buffers_may_have_changed(&self, task: &impl Module) -> bool {
        self.buffers.may_have_changed(task)
    }

    /// Has the task's running statistics show their latest update.
    pub fn bring_buffers_up_to_date(&self, task: &impl Module) {
        self.buffers.bring_up_to_date(task);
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
}
