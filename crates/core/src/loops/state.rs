//! From a run to what a checkpoint holds.

use std::collections::BTreeMap;

use nilas_kernels::AnyTensor;
use serde_json::Value;

use super::run::{RestorePoint, Run};
use crate::api::ranks::layout_for;
use crate::api::weights::Switches;
use crate::base::json::{check_depth, count_nulls};
use crate::base::panic::guarded;
use crate::persist::checkpoint::Entries;
use crate::persist::format_1::StoredKey;
use crate::persist::loop_state::LoopState;
use crate::step::{PendingGradient, Updater};
use crate::{Callback, Effect, Error, Result, Stateful, Task, Weights};

/// A callback or the task, under a name that its namesakes don't share.
pub(super) struct Part<'a> {
    pub name: String,
    pub stateful: &'a mut dyn Stateful,
    /// Whether its state is about files, which stay as they are when the run is taken back.
    pub tracks_files: bool,
}

pub(super) fn user_parts<'a, T: Task>(
    callbacks: &'a mut [Box<dyn Callback<T>>],
    task: &'a mut T,
) -> Vec<Part<'a>> {
    let mut parts = Vec::new();
    let mut counts = BTreeMap::new();
    let mut add = |name, stateful, tracks_files| {
        let count = *counts.entry(name).and_modify(|count| *count += 1).or_insert(0);
        parts.push(Part { name: format!("{name}.{count}"), stateful, tracks_files });
    };
    for callback in callbacks {
        let tracks_files = matches!(callback.effect(), Effect::Saving(_));
        if let Some((name, stateful)) = callback.stateful() {
            add(name, stateful, tracks_files);
        }
    }
    if let Some(stateful) = task.stateful() {
        add("task", stateful, false);
    }
    parts
}

/// Each schedule that has a state, with the name of that.
pub(super) fn schedule_parts(updaters: &mut [Updater]) -> impl Iterator<Item = Part<'_>> {
    updaters.iter_mut().enumerate().filter_map(|(index, updater)| {
        let stateful = updater.member.schedule.as_mut()?.stateful()?;
        Some(Part { name: format!("schedule.{index}"), stateful, tracks_files: false })
    })
}

/// The part's state, if it can come back. JSON turns a number that isn't finite into null, so a
/// state with more nulls than any before is tried out.
fn checked_state(part: &mut Part, checked_nulls: &mut BTreeMap<String, usize>) -> Result<Value> {
    let Part { name, stateful, .. } = part;
    let state = guarded(|| stateful.state()).map_err(|error| error.context(&name))?;
    check_depth(&state, &format!("the state of {name}"))?;
    let nulls = count_nulls(&state);
    let checked = checked_nulls.entry(name.clone()).or_default();
    if nulls <= *checked {
        return Ok(state);
    }
    let tensors =
        stateful.tensors()?.into_iter().map(|(key, tensor)| Ok((key, tensor.into_data()?)));
    let tensors = tensors.collect::<Result<_>>()?;
    let again = guarded(|| {
        stateful.restore(state.clone())?;
        stateful.restore_tensors(tensors)?;
        stateful.state()
    });
    let cause = match again {
        Ok(again) if again == state => {
            *checked = nulls;
            return Ok(state);
        }
        Ok(_) => "it is another afterwards".to_owned(),
        Err(error) => error.to_string(),
    };
    Err(Error::invalid(format!(
        "the state of {name} can't be restored ({cause}). JSON writes infinity and NaN as null, so \
         keep such a number as its bits, or as an Option"
    )))
}

/// The states of the precision, the schedules, the callbacks and the task, and the name of the one
/// that holds other weights.
pub(super) fn capture_parts<T: Task>(run: &mut Run<T>) -> Result<(Entries, Option<String>)> {
    let context = &mut run.context;
    let (precision, updaters) = context.stepper.parts(&mut context.position.progress)?;
    let mut entries = Entries::default();
    let mut averaged = None;
    entries.add("precision".into(), precision.state()?, precision.tensors()?);
    for mut part in schedule_parts(updaters).chain(user_parts(&mut run.runner.callbacks, run.task))
    {
        let state = checked_state(&mut part, &mut run.saving.checked_nulls)?;
        if part.stateful.holds_weights() {
            averaged = Some(part.name.clone());
        }
        entries.add(part.name, state, part.stateful.tensors()?);
    }
    Ok((entries, averaged))
}

/// The run as it is now. All ranks call it, since it waits for the update in flight. Those that have
/// tensors to write get the weights and the parts too.
pub(super) fn restore_point<T: Task>(run: &mut Run<T>) -> Result<RestorePoint> {
    capture(run, run.saves_tensors())
}

/// As [`restore_point`], for a rank that writes a checkpoint without the others.
pub(super) fn whole_restore_point<T: Task>(run: &mut Run<T>) -> Result<RestorePoint> {
    capture(run, true)
}

fn capture<T: Task>(run: &mut Run<T>, wants_all: bool) -> Result<RestorePoint> {
    let context = &mut run.context;
    context.stepper.parts(&mut context.position.progress)?;
    let mut weights = Entries::default();
    let (parts, averaged) = if wants_all { capture_parts(run)? } else { Default::default() };
    if wants_all {
        weights.add_weights(&Weights::of(run.task))?;
    }
    let Run { context, course, saving, .. } = run;
    let record_path =
        saving.writer.store.as_ref().map(|store| std::path::absolute(&store.record_path));
    let state = LoopState {
        key: StoredKey::Current(Box::new(saving.keys.current.clone())),
        record_path: record_path.transpose()?.filter(|path| path.to_str().is_some()),
        began_in_format_1: context.files.began_in_format_1,
        sizes: run.plan.sizes,
        log_marks: Vec::new(),
        switches: Switches::of(run.task),
        precision: context.stepper.precision().name().to_owned(),
        loss_scale: Some(context.loss_scale()),
        gradient_norm: context.gradient_norm(),
        phase: course.phase,
        stop: course.stop.clone(),
        stop_reason: None,
        elapsed: context.elapsed(),
        validated: course.validated,
        stateless_epoch_hooks: run.listeners.stateless_epoch_hooks.clone(),
        metrics: vec![context.metrics.state()?],
        bookmarks: run.course.bookmarks.kept.clone(),
    };
    Ok(RestorePoint {
        progress: *context.progress(),
        state,
        has_marks: false,
        weights,
        parts,
        averaged,
    })
}

/// The optimizers' states. All ranks call it, and rank 0's result counts.
pub(super) fn capture_optimizers<T: Task>(run: &Run<T>) -> Result<Entries> {
    let mut entries = Entries::default();
    for (index, updater) in run.context.stepper.updaters().iter().enumerate() {
        if run.saves_tensors() || updater.is_sharded() {
            let (state, tensors) = updater.state()?;
            entries.add(format!("optimizer.{index}"), state, tensors);
        }
        if run.context.stepper.is_manual() {
            capture_pending_gradients(run, index, &mut entries)?;
        }
    }
    Ok(entries)
}

/// Each rank's gradient that the manual optimizer `index` has yet to apply. Summing them now would
/// change the order of the additions, and so the last bits.
fn capture_pending_gradients<T: Task>(
    run: &Run<T>,
    index: usize,
    entries: &mut Entries,
) -> Result<()> {
    let ranks = &run.context.run.ranks;
    let (pending, tensors) = run.context.stepper.updaters()[index].pending_gradient()?.unzip();
    let tensors: Vec<AnyTensor> = tensors.unwrap_or_default();
    let shapes: Vec<_> = tensors.iter().map(|tensor| tensor.shape().to_vec()).collect();
    let dtype = tensors.iter().map(AnyTensor::dtype).max_by_key(|dtype| dtype.size());
    let all: Vec<(Option<PendingGradient>, _, _)> =
        ranks.gather("pending gradients", (pending, shapes, dtype))?;
    let layout = |(_, shapes, dtype): &(_, Vec<Vec<usize>>, Option<_>)| {
        layout_for(
            shapes.iter().cloned().map(Into::into),
            dtype.unwrap_or(burn::tensor::DType::F32),
        )
    };
    let layouts: Vec<_> = all.iter().map(layout).collect();
    let mut tensors =
        ranks.share("pending gradients", &layouts, tensors, &run.runner.device)?.into_iter();
    for (place, pending) in all.into_iter().filter_map(|(pending, ..)| pending).enumerate() {
        let own = pending.paths.iter().cloned().zip(tensors.by_ref()).collect();
        entries.add(format!("gradient.{index}.{place}"), serde_json::to_value(pending)?, own);
    }
    Ok(())
}
