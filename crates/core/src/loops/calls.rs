//! Calls into the user's steps and hooks.

use nilas_kernels::Autocast;
use nilas_kernels::compile::Access;

use super::run::Run;
use crate::api::weights::note_drawn;
use crate::base::panic::{catch_panic, guarded, is_half_type_mismatch};
use crate::hooks::task::{Hook, identity};
use crate::report::metrics::Scope;
use crate::{Context, Effect, Error, ErrorKind, Result, Stage, Task};

/// Who a hook is called on.
#[derive(Clone, Copy)]
pub(super) enum Callee {
    Callback(usize),
    Task,
}

impl<T: Task> Run<'_, T> {
    /// The callbacks, then the task.
    pub fn callees(&self) -> impl Iterator<Item = Callee> + use<T> {
        (0..self.runner.callbacks.len()).map(Callee::Callback).chain([Callee::Task])
    }

    /// Calls a hook on everyone, up to the first that fails. Returns whether anyone has given it a body.
    pub fn hook(&mut self, hook: Hook) -> Result<bool> {
        self.enter(hook);
        let mut is_heard = false;
        for callee in self.callees() {
            is_heard |= self.call(hook, callee)?;
        }
        Ok(is_heard)
    }

    /// As [`hook`](Self::hook), once the step's update has been made. The step can't be taken back
    /// then, so an error is [deferred](Self::defer) and the others still hear of the step.
    pub fn hook_after_update(&mut self, hook: Hook) -> Result<bool> {
        self.enter(hook);
        let mut is_heard = false;
        for callee in self.callees() {
            let outcome = self.call(hook, callee);
            is_heard |= !matches!(outcome, Ok(false));
            let progress = self.context.progress();
            let place = |error: Error| {
                error.context(format!(
                    "epoch {}, step {}",
                    progress.epoch,
                    progress.global_step - 1
                ))
            };
            self.defer(outcome.map(drop).map_err(place))?;
        }
        Ok(is_heard)
    }

    /// Readies the context for the calls of one hook.
    pub fn enter(&mut self, hook: Hook) {
        self.context.metrics.scope = hook.scope();
        self.context.enter(hook.name(), hook.is_on_all_ranks());
        if self.context.stage() != Stage::Fit {
            return;
        }
        match hook {
            // These follow the drawing of the weights on every start.
            Hook::Setup | Hook::FitStart => {}
            // A run calls it on each start, wherever it is by then.
            Hook::TrainStart => self.set_seed(self.runner.options.seed.derive(hook.name(), 0)),
            _ if hook.is_on_all_ranks() && hook.scope() != Scope::TrainStep => {
                self.seed_by_position(hook.name())
            }
            // These go on with the draws of their batch.
            _ => {}
        }
    }

    /// Returns whether the callee has given the hook a body.
    pub fn call(&mut self, hook: Hook, callee: Callee) -> Result<bool> {
        let Run { runner, task, context, replay, .. } = self;
        let is_start =
            matches!(hook, Hook::Setup | Hook::FitStart | Hook::TrainStart | Hook::TrainEpochStart);
        let was_released = is_start
            && runner.release.as_ref().is_some_and(|release| release(task, hook == Hook::Setup));
        let had_stop = context.outbox.requests.stop.is_some();
        context.outbox.ran_default_hook = None;
        let (outcome, own) = match callee {
            Callee::Task => (guarded(|| hook.call_task(*task, context)), identity(&**task)),
            Callee::Callback(index) => {
                let callback = runner.callbacks[index].as_mut();
                let outcome = guarded(|| hook.call(callback, context, task));
                if let Some(stop) = context.outbox.requests.stop.as_mut().filter(|_| !had_stop)
                    && let Effect::Stopping(settings) = callback.effect()
                {
                    stop.by = Some(settings);
                }
                (outcome, identity(callback))
            }
        };
        let outcome = outcome.and_then(|()| context.metrics.check());
        outcome.map_err(|error| {
            let has_stored_weights = was_released && hook == Hook::Setup;
            with_setup_advice(error.showing_line(), has_stored_weights).context(hook.name())
        })?;
        let has_body = context.outbox.ran_default_hook != Some(own);
        let may_change_task = match callee {
            Callee::Task => has_body,
            Callee::Callback(index) => has_body && runner.callbacks[index].changes_task(),
        };
        if may_change_task {
            let is_of_step = matches!(hook.scope(), Scope::TrainBatch | Scope::TrainStep)
                || hook == Hook::UpdateApplied;
            let access = if is_of_step { Access::EachStep } else { Access::Occasional };
            replay.access = replay.access.max(Some(access));
        }
        if has_body && is_start {
            // The hook may have added layers, whose values the trainer is about to draw.
            note_drawn(*task);
            if let Some(sharding) = &runner.sharding {
                sharding.check_no_new_adapter(*task).map_err(|error| error.context(hook.name()))?;
            }
        }
        if let Some(prepare) = &runner.prepare_again
            && (was_released || (has_body && is_start))
        {
            prepare(task).map_err(|error| error.context(hook.name()))?;
        }
        Ok(has_body)
    }

    /// Calls one of the task's steps under autocast.
    pub fn call_step<R>(
        &mut self,
        (name, scope): (&'static str, Scope),
        step: impl FnOnce(&mut T, &mut Context) -> Result<R>,
    ) -> Result<R> {
        self.context.metrics.scope = scope;
        self.context.enter(name, false);
        if scope != Scope::TrainBatch {
            self.replay.access = Some(Access::Occasional);
        }
        let precision = self.context.stepper.precision().name();
        let autocast = Autocast::of(self.context.stepper.precision().compute_dtype());
        let sharding = self.sharding().cloned();
        let call = |task: &mut T| {
            self.context.position.step_dtype = Some(autocast.tensors);
            let outcome = catch_panic(|| autocast.run(|| step(task, &mut self.context)));
            self.context.position.step_dtype = None;
            outcome
        };
        let outcome = match sharding {
            Some(sharding) => sharding.step(self.task, scope == Scope::TrainBatch, call)?,
            None => call(self.task),
        };
        let outcome = outcome.map_err(|panic| with_type_advice(panic.showing_line(), precision))?;
        let value = outcome.map_err(Error::showing_line)?;
        self.context.metrics.check()?;
        Ok(value)
    }
}

/// Burn allows a weight only one reparameterization. So that `setup` can attach LoRA, it gets the
/// weights without the one that reads `bf16` as `f32`.
fn with_setup_advice(error: Error, has_stored_weights: bool) -> Error {
    if !has_stored_weights || !is_half_type_mismatch(&error) {
        return error;
    }
    error.followed_by(
        ". A model whose weights are stored in bf16 can't run in setup, which gets them as they are \
         so that it can attach LoRA; run it in on_fit_start or a later hook",
    )
}

/// Burn panics when two float types meet. That comes from a precision that converts the model, or from
/// the user's own cast.
fn with_type_advice(mut panic: Error, precision: &str) -> Error {
    if panic.kind() != ErrorKind::Failed {
        return panic;
    }
    if precision != "64-true" && is_half_type_mismatch(&panic) {
        panic = panic.followed_by(
            ". If your code casts a tensor to f16 or bf16, remove that cast: a step's tensors are \
             f32, and the precision setting chooses the half types",
        );
    }
    match precision {
        "64-true" => panic.followed_by(
            ". If an f32 tensor met an f64 one in 64-true, pass the tensors that the step makes \
             through nilas_precision::cast, and take recurrent layers and positional encodings \
             from nilas_precision::nn",
        ),
        "bf16-true" => panic.followed_by(
            ". If a bf16 tensor met an f32 one in bf16-true, read weights with Param::val, and \
             change them with Weights::replace and not with Param::map",
        ),
        _ => panic,
    }
}
