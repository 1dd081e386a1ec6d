//! Looks for what would otherwise go wrong without a word.

use std::collections::BTreeSet;

use super::run::Run;
use crate::base::notice::{short_list, warn};
use crate::base::panic::try_quietly;
use crate::report::metrics::Period;
use crate::{Error, Interval, Progress, Result, Task, Weights};

/// After the first step: fails if something monitors a metric that nothing has logged or promised.
pub(super) fn check_required_metrics<T: Task>(run: &mut Run<T>) -> Result<()> {
    // Without a sanity check, validation's names aren't known until it first runs.
    let is_unknown = !run.plan.validation.is_empty()
        && (run.runner.options.num_sanity_val_steps == Some(0)
            || run.context.resumed_from().is_some());
    let context = &mut run.context;
    if is_unknown || context.outbox.required_metrics.is_empty() {
        return Ok(());
    }
    context.reduce(Period::Step)?;
    context.reduce(Period::TrainEpoch)?;
    let promised =
        context.run.ranks.gather("metric names", context.outbox.expected_metrics.clone())?;
    let known: BTreeSet<_> = context.metrics().keys().chain(promised.iter().flatten()).collect();
    match context.outbox.required_metrics.iter().find(|(name, _)| !known.contains(name)) {
        None => Ok(()),
        Some((name, reader)) => Err(Error::invalid(format!(
            "{reader} monitors {name:?}, which wasn't logged; there are {known:?}. If it is first \
             logged later, call context.expect_metric({name:?}) in on_fit_start"
        ))),
    }
}

/// Fails unless the data gave as many batches as it said that it had.
pub(super) fn check_epoch_is_whole<T: Task>(run: &Run<T>, found: usize) -> Result<()> {
    let epoch = run.context.progress().epoch;
    match run.plan.train.count() {
        Some(expected) if found != expected => Err(Error::failed(format!(
            "epoch {epoch}: the training data gave {found} of its {expected} batches"
        ))),
        None if found == 0 => {
            Err(Error::failed(format!("epoch {epoch}: the training data gave no batch")))
        }
        _ => Ok(()),
    }
}

/// After an epoch's steps, of which this start of the program made those since `first`.
pub(super) fn warn_of_idle_training<T: Task>(run: &mut Run<T>, first: &Progress) -> Result<()> {
    let context = &mut run.context;
    let (_, updaters) = context.stepper.parts(&mut context.position.progress)?;
    let idle: Vec<_> = updaters.iter_mut().map(|updater| updater.take_idle_paths()).collect();
    let now = *context.progress();
    if context.rank() > 0 || now.global_step == first.global_step {
        return Ok(());
    }
    let epoch = now.epoch;
    let skipped = now.skipped_updates - first.skipped_updates;
    if skipped > 0 && now.applied_updates == first.applied_updates {
        let scale = context.loss_scale();
        warn(format!(
            "all {skipped} updates of epoch {epoch} were skipped, since their gradients weren't finite; \
             the loss scale is down to {scale}"
        ));
    }
    if first.epoch_batches == 0 && idle.iter().any(|paths| !paths.is_empty()) {
        let trainable = Weights::listed(run.task).trainable();
        let paths = trainable
            .iter()
            .map(|(path, _)| path)
            .filter(|path| idle.iter().any(|idle| idle.contains(*path)));
        let paths: Vec<_> =
            paths.filter(|path| run.course.warned.insert(format!("gradient of {path}"))).collect();
        if !paths.is_empty() {
            warn(format!(
                "in all of epoch {epoch}, no gradient reached the trainable {}; freeze what isn't to be trained",
                short_list(&paths, ", ")
            ));
        }
    }
    warn_of_schedule_length(run)
}

/// A schedule that takes its length from the trainer is told of one update for each batch.
fn warn_of_schedule_length<T: Task>(run: &mut Run<T>) -> Result<()> {
    let context = &run.context;
    let batches = context.progress().global_step - context.run.first_step;
    for (index, updater) in context.stepper.updaters().iter().enumerate() {
        let member = &updater.member;
        let is_off = context.stepper.is_manual()
            && member.schedule.is_some()
            && member.interval == Interval::Step
            && updater.attempted != batches;
        if !is_off || !run.course.warned.insert(format!("schedule of {}", member.name)) {
            continue;
        }
        let (members, _) = run.task.configure_optimizers()?.into_parts();
        let Some(mut schedule) = members.into_iter().nth(index).and_then(|member| member.schedule)
        else {
            continue;
        };
        if !try_quietly(|| schedule.prepare(None).is_ok()).unwrap_or(false) {
            warn(format!(
                "{} made {} updates in {batches} batches, but its schedule's length counts one for each \
                 batch, so the schedule won't end where the run does; give it its own length, such as \
                 Cosine's t_max or OneCycle's total_steps",
                member.title(),
                updater.attempted
            ));
        }
    }
    Ok(())
}

/// Fails if the ranks' trainable weights differ in any bit.
pub(super) fn compare_weights<T: Task>(run: &mut Run<T>) -> Result<Option<u64>> {
    if run.context.world_size() == 1 {
        return Ok(None);
    }
    let own = Weights::of(run.task)
        .trainable()
        .without_floats(|path, _| run.is_sharded(path))
        .checksum()?;
    let checksums = run.context.run.ranks.gather("the final weights", own)?;
    match checksums.iter().position(|checksum| *checksum != checksums[0]) {
        None => Ok(Some(own)),
        Some(rank) => Err(Error::failed(format!(
            "ranks 0 and {rank} ended with different weights; does a hook change them on some ranks only?"
        ))),
    }
}
