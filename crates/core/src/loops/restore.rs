//! From a checkpoint back to a run.

use std::collections::HashMap;
use std::path::PathBuf;

use burn::tensor::TensorData;
use nilas_kernels::AnyTensor;
use serde::{Deserialize, Serialize};

use super::calls::Callee;
use super::run::Run;
use super::state::{Part, schedule_parts, user_parts};
use crate::base::notice::warn;
use crate::base::panic::guarded;
use crate::hooks::task::Hook;
use crate::persist::checkpoint::{BEFORE_STOP, WEIGHTS};
use crate::persist::loop_state::{LoopState, Phase};
use crate::report::metrics::MetricBuffer;
use crate::step::PendingGradient;
use crate::{Checkpoint, Error, ErrorKind, Result, Task};

/// How the run goes on from a checkpoint. Rank 0 decides it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Terms {
    pub path: PathBuf,
    /// Whether nothing is left to train.
    pub is_finished: bool,
    pub keeps_stop: bool,
    /// Not if the user has given other settings for each rank.
    pub keeps_sizes: bool,
    /// Not if the user has frozen other layers.
    pub keeps_switches: bool,
    /// Not if the user has given other optimizers or schedules.
    pub keeps_rates: bool,
    pub has_other_length: bool,
}

pub(super) struct Resumption {
    pub terms: Terms,
    pub checkpoint: Checkpoint,
    pub state: LoopState,
    /// Of the entries that it goes on from.
    prefix: &'static str,
}

impl Resumption {
    pub fn new(terms: Terms, checkpoint: Checkpoint) -> Result<Self> {
        let was_cut = LoopState::progress_before_stop(&checkpoint.manifest).is_some();
        let prefix = if was_cut && !terms.is_finished { BEFORE_STOP } else { "" };
        let state = LoopState::read(&checkpoint.manifest, prefix)
            .map_err(|error| refusal(&terms, error))?;
        Ok(Self { terms, checkpoint, state, prefix })
    }

    /// The tensors under `name`. Those from before a stop are stored only where they differ.
    fn tensors(&self, prefix: &str, name: &str) -> HashMap<String, TensorData> {
        let mut tensors = self.checkpoint.under(name);
        if !prefix.is_empty() {
            tensors.extend(self.checkpoint.under(&format!("{prefix}{name}")));
        }
        tensors
    }

    /// One that has been added since starts afresh.
    fn restore_part(&self, part: Part) -> Result<()> {
        let prefix = if part.tracks_files { "" } else { self.prefix };
        let Some(state) = self.checkpoint.manifest.states.get(&format!("{prefix}{}", part.name))
        else {
            return Ok(());
        };
        let restored = part.stateful.restore(state.clone());
        let tensors = || self.tensors(prefix, &format!("{}.", part.name));
        restored
            .and_then(|()| part.stateful.restore_tensors(tensors()))
            .map_err(|error| error.context(part.name))
    }

    /// Takes back all that the checkpoint has, once the optimizers are set up.
    pub fn restore_all<T: Task>(&self, run: &mut Run<T>) -> Result<()> {
        self.restore_task_and_callbacks(run)?;
        // Burn's optimizers and schedulers panic on state that isn't theirs.
        guarded(|| {
            self.restore_loop(run)?;
            self.restore_optimizers(run)
        })
        .map_err(|error| refusal(&self.terms, error))
    }

    /// Takes back what a hook can change.
    fn restore_task_and_callbacks<T: Task>(&self, run: &mut Run<T>) -> Result<()> {
        guarded(|| {
            self.checkpoint.give(run.task, self.tensors(self.prefix, WEIGHTS))?;
            if self.terms.keeps_switches {
                self.state.switches.apply(run.task);
            }
            let parts = user_parts(&mut run.runner.callbacks, run.task);
            parts.into_iter().try_for_each(|part| self.restore_part(part))
        })
        .map_err(|error| refusal(&self.terms, error))
    }

    fn restore_loop<T: Task>(&self, run: &mut Run<T>) -> Result<()> {
        let Self { state, checkpoint, terms, .. } = self;
        let Run { context, course, .. } = run;
        let before_stop =
            checkpoint.manifest.progress_before_stop.filter(|_| !self.prefix.is_empty());
        let progress = before_stop.unwrap_or(checkpoint.manifest.progress);
        context.metrics.restore(&state.metrics, progress.global_step, &context.run.ranks)?;
        context.position.progress = progress;
        context.position.elapsed = state.elapsed;
        context.run.first_step = progress.global_step;
        context.run.resumed_from = Some(terms.path.clone());
        context.files.began_in_format_1 = state.began_in_format_1;
        course.earlier_time = state.elapsed;
        course.phase = state.phase;
        course.bookmarks.kept = state.bookmarks.clone();
        course.stop = state.stop.clone().filter(|_| terms.keeps_stop);
        course.validated = state.validated;
        run.listeners.stateless_epoch_hooks = state.stateless_epoch_hooks.clone();
        run.saving.latest = (progress.global_step, state.elapsed);
        Ok(())
    }

    /// Calls `on_train_start`, and takes back whatever it has overwritten.
    ///
    /// Within an epoch, those who keep no state also hear `on_train_epoch_start` again, as they first
    /// heard it. Otherwise the rest of the epoch would lack what that hook sets, such as a loss's weight.
    pub fn call_start_hooks<T: Task>(&self, run: &mut Run<T>) -> Result<()> {
        let has_body = run.hook(Hook::TrainStart)?;
        let state = &self.state;
        let is_mid_epoch =
            matches!(state.phase, Phase::InEpoch | Phase::ValidationDue | Phase::Validated);
        let repeats = is_mid_epoch && !state.stateless_epoch_hooks.is_empty();
        if repeats {
            if run.context.rank() == 0 {
                warn(format!(
                    "the run resumes within epoch {}, so on_train_epoch_start of {} is called for it \
                     again. If that hook builds on what it set in earlier epochs, keep that through `stateful`",
                    run.context.progress().epoch,
                    state.stateless_epoch_hooks.join(" and ")
                ));
            }
            repeat_epoch_start(run)?;
        }
        if has_body || repeats { self.restore_task_and_callbacks(run) } else { Ok(()) }
    }

    fn restore_optimizers<T: Task>(&self, run: &mut Run<T>) -> Result<()> {
        let Self { state, checkpoint, terms, .. } = self;
        let states = &checkpoint.manifest.states;
        let context = &mut run.context;
        let rank = context.rank();
        let world_size = context.world_size();
        let epoch = context.progress().epoch + u64::from(state.phase == Phase::AfterEpoch);
        let (precision, updaters) = context.stepper.parts(&mut context.position.progress)?;
        // A scale means nothing to another precision.
        let is_same_precision = state.precision == precision.name();
        if is_same_precision {
            self.restore_part(Part {
                name: "precision".into(),
                stateful: precision,
                tracks_files: false,
            })?;
        }
        for part in schedule_parts(updaters) {
            match self.restore_part(part) {
                // The user has named a checkpoint and given another schedule, which starts afresh.
                Err(_) if !terms.keeps_rates => {}
                outcome => outcome?,
            }
        }
        for (index, updater) in updaters.iter_mut().enumerate() {
            let name = format!("optimizer.{index}");
            let saved =
                states.get(&name).ok_or_else(|| Error::invalid("it has fewer optimizers"))?;
            let tensors = checkpoint.under(&format!("{name}."));
            let last_lr = updater.restore(run.task, saved, tensors, terms.keeps_rates)?;
            for place in (rank..).step_by(world_size) {
                let name = format!("gradient.{index}.{place}");
                let Some(pending) = states.get(&name) else { break };
                let pending = PendingGradient::deserialize(pending)?;
                let mut stored = checkpoint.under(&format!("{name}."));
                let tensor = |path: &String| {
                    let data = stored
                        .remove(path)
                        .ok_or_else(|| Error::invalid(format!("{name} lacks {path}")))?;
                    Ok(AnyTensor::from_data(data, &run.runner.device.clone().without_autodiff())?)
                };
                let tensors = pending.paths.iter().map(tensor).collect::<Result<_>>()?;
                updater.add_pending(pending, tensors)?;
            }
            if terms.has_other_length && !terms.is_finished {
                let next_lr = updater.coming_rates(epoch).map(|rates| rates.lr);
                if let Some(next) = next_lr
                    .filter(|next| rank == 0 && last_lr.is_none_or(|last| *next > 1.5 * last))
                {
                    let from = last_lr.map_or(String::new(), |last| format!(" from {last:.1e}"));
                    warn(format!(
                        "the run's length has changed, and the schedule of {} with it: the learning rate goes{from} to {next:.1e}",
                        updater.member.title()
                    ));
                }
            }
        }
        context
            .stepper
            .restore_readings(state.loss_scale.filter(|_| is_same_precision), state.gradient_norm);
        Ok(())
    }
}

/// What the hook logs or asks for is dropped, since the run has had that already.
fn repeat_epoch_start<T: Task>(run: &mut Run<T>) -> Result<()> {
    let context = &mut run.context;
    let now = context.position.progress;
    let steps = now.epoch_batches.div_ceil(run.plan.sizes.per_update) as u64;
    context.position.progress.global_step = now.global_step.saturating_sub(steps);
    context.position.progress.epoch_batches = 0;
    let mut scratch = MetricBuffer::new(context.world_size());
    scratch.reduced = context.metrics.reduced.clone();
    let metrics = std::mem::replace(&mut context.metrics, scratch);
    let requests = std::mem::take(&mut context.outbox.requests);
    let media = std::mem::take(&mut context.outbox.media);

    run.begin_batches(run.plan.train, 0);
    run.enter(Hook::TrainEpochStart);
    let outcome = run.callees().try_for_each(|callee| {
        let has_state = match callee {
            Callee::Task => run.task.stateful().is_some(),
            Callee::Callback(index) => run.runner.callbacks[index].stateful().is_some(),
        };
        if has_state { Ok(()) } else { run.call(Hook::TrainEpochStart, callee).map(drop) }
    });

    let context = &mut run.context;
    context.position.progress = now;
    context.metrics = metrics;
    context.outbox.requests = requests;
    context.outbox.media = media;
    outcome
}

fn refusal(terms: &Terms, error: Error) -> Error {
    error
        .context(format!("can't resume from {}", terms.path.display()))
        .with_kind(ErrorKind::InvalidInput)
}
