//! Training epochs.

use super::calls::Callee;
use super::plan::ValidationInterval;
use super::run::{Run, Source};
use super::step::{self, Feed};
use super::{boundary, checks, evaluate, start, state};
use crate::base::panic::guarded;
use crate::hooks::task::Hook;
use crate::persist::loop_state::Phase;
use crate::report::metrics::Period;
use crate::{Progress, Result, Task};

pub(super) fn epochs<T: Task>(
    run: &mut Run<T>,
    source: Source<T>,
    validation: &mut [Source<T>],
) -> Result<()> {
    loop {
        match run.course.phase {
            Phase::AfterEpoch => {
                run.context.position.progress.epoch += 1;
                run.context.position.progress.epoch_batches = 0;
                if !std::mem::take(&mut run.course.bookmarks).kept.is_empty() {
                    start::plan(run, source, validation)?;
                }
                run.course.phase = Phase::BeforeEpoch;
            }
            Phase::BeforeEpoch | Phase::Finished | Phase::Closing if run.is_over() => return Ok(()),
            _ => {
                begin_epoch(run, source, validation)?;
                steps(run, source, validation)?;
                end_epoch(run)?;
                run.course.phase = Phase::AfterEpoch;
                boundary::agree(run)?;
            }
        }
    }
}

/// Starts an epoch, or takes up the one that a resumed run was in.
fn begin_epoch<T: Task>(
    run: &mut Run<T>,
    source: Source<T>,
    validation: &mut [Source<T>],
) -> Result<()> {
    let Progress { epoch, epoch_batches, .. } = *run.context.progress();
    let is_renewed = guarded(|| {
        let is_renewed = source.renew(epoch)?;
        for source in validation.iter_mut().filter(|_| is_renewed) {
            source.renew(epoch)?;
        }
        Ok(is_renewed)
    });
    boundary::pool_outcome(run, is_renewed.clone().map(drop))?;
    if is_renewed? {
        start::plan(run, source, validation)?;
    }
    if !run.course.bookmarks.kept.is_empty() {
        // The release that began this epoch numbered a stream's batches in another way.
        run.plan.train = run.plan.train.without_count();
    }
    run.begin_batches(run.plan.train, epoch_batches);
    match std::mem::replace(&mut run.course.phase, Phase::InEpoch) {
        Phase::InEpoch | Phase::Validated => {}
        Phase::ValidationDue => evaluate::validate(run, validation)?,
        Phase::BeforeEpoch | Phase::AfterEpoch | Phase::Finished | Phase::Closing => {
            let outcome = call_epoch_start(run);
            boundary::pool_outcome(run, outcome)?;
            run.context.metrics.send()?;
        }
    }
    let context = &mut run.context;
    let (_, updaters) = context.stepper.parts(&mut context.position.progress)?;
    updaters.iter_mut().try_for_each(|updater| updater.adopt_unfrozen(run.task))
}

/// Notes whose work a run would lose if it resumed within the epoch.
fn call_epoch_start<T: Task>(run: &mut Run<T>) -> Result<()> {
    run.enter(Hook::TrainEpochStart);
    run.listeners.stateless_epoch_hooks.clear();
    for callee in run.callees() {
        let has_body = run.call(Hook::TrainEpochStart, callee)?;
        let stateless = match callee {
            Callee::Task => run.task.stateful().is_none().then(|| "the task".to_owned()),
            Callee::Callback(index) => run.runner.callbacks[index]
                .stateful()
                .is_none()
                .then(|| format!("callback {}", index + 1)),
        };
        run.listeners.stateless_epoch_hooks.extend(stateless.filter(|_| has_body));
    }
    Ok(())
}

/// The rest of an epoch's steps, with their validations.
fn steps<T: Task>(run: &mut Run<T>, source: Source<T>, validation: &mut [Source<T>]) -> Result<()> {
    let first = *run.context.progress();
    let mut share = run.share(("train", 0), run.plan.train, first.epoch_batches);
    share.resumed_at = first.epoch_batches;
    share.bookmarks = run.course.bookmarks.kept.clone();
    let batches = guarded(|| source.batches(&share));
    boundary::pool_outcome(run, batches.as_ref().map(drop).map_err(Clone::clone))?;
    let mut feed = Feed::new(share, batches?);
    // Data that has been corrected since the checkpoint may end before its place.
    let mut found = first.epoch_batches.min(run.plan.train.end);
    let mut is_whole = false;
    while !run.is_over() {
        let before = *run.context.progress();
        let batches = step::train_step(run, &mut feed)?;
        if batches == 0 {
            let outcome = checks::check_epoch_is_whole(run, found);
            if outcome.is_err() {
                run.defer(outcome)?;
                boundary::agree(run)?;
            }
            is_whole = true;
            break;
        }
        found += batches;
        if before.global_step == 0 {
            checks::check_required_metrics(run)?;
        }
        if is_validation_due(run, &before) {
            run.course.phase = Phase::ValidationDue;
        }
        boundary::agree(run)?;
        if run.course.phase == Phase::ValidationDue {
            evaluate::validate(run, validation)?;
        }
    }
    checks::warn_of_idle_training(run, &first)?;

    // A run that ends early is still validated, unless it just was, and still ends its epoch.
    let is_validated = run.plan.validation.is_empty()
        || run.course.validated.0 == Some(run.context.progress().global_step);
    let is_due =
        run.plan.validation_interval == ValidationInterval::EpochEnd && is_epoch_validated(run);
    let ends_as_planned =
        (is_whole || run.plan.train.count() == Some(found)) && (is_validated || is_due);
    if run.is_over() && !ends_as_planned {
        note_stop_within_epoch(run)?;
    }
    if !is_validated && (is_due || run.is_over()) {
        evaluate::validate(run, validation)?;
    }
    Ok(())
}

/// Keeps the run as it is before the validation and the end of the epoch that only the stop brings about.
fn note_stop_within_epoch<T: Task>(run: &mut Run<T>) -> Result<()> {
    // A callback that saves may be on rank 0 alone.
    if run.context.run.ranks.gather("whether the run is saved", run.saves())?.contains(&true) {
        let mut point = state::restore_point(run)?;
        point.state.log_marks = run.runner.loggers.marks();
        point.has_marks = true;
        run.saving.before_stop = Some(point);
    }
    Ok(())
}

fn is_epoch_validated<T: Task>(run: &Run<T>) -> bool {
    let every = run.runner.options.check_val_every_n_epoch.unwrap_or(1);
    (run.context.progress().epoch + 1).is_multiple_of(every)
}

/// Whether the step that began at `before` has reached a point of validation inside the epoch.
fn is_validation_due<T: Task>(run: &Run<T>, before: &Progress) -> bool {
    let now = run.context.progress();
    let in_epoch = |at: &Progress| at.epoch_batches.div_ceil(run.plan.sizes.ranks) as u64;
    is_epoch_validated(run)
        && match run.plan.validation_interval {
            ValidationInterval::EpochEnd => false,
            ValidationInterval::Batches(each) => in_epoch(now) / each > in_epoch(before) / each,
            ValidationInterval::TotalBatches(each) => {
                now.total_batches / each > before.total_batches / each
            }
            ValidationInterval::Time(each) => {
                run.context.elapsed().saturating_sub(run.course.validated.1) >= each
            }
        }
}

fn end_epoch<T: Task>(run: &mut Run<T>) -> Result<()> {
    boundary::set_restore_point(run)?;
    let monitors = |callee: &Callee| match callee {
        Callee::Callback(index) => run.runner.callbacks[*index].monitors(),
        Callee::Task => false,
    };
    let (monitors, others): (Vec<_>, Vec<_>) = run.callees().partition(monitors);
    run.enter(Hook::TrainEpochEnd);
    for callees in [others, monitors] {
        run.context.reduce(Period::TrainEpoch)?;
        let outcome = callees
            .into_iter()
            .try_for_each(|callee| run.call(Hook::TrainEpochEnd, callee).map(drop));
        boundary::pool_outcome(run, outcome)?;
    }
    run.saving.restore_point = None;

    let row = run.context.reduce(Period::TrainEpoch)?;
    let context = &mut run.context;
    let fresh = context.metrics.end_epoch();
    let (_, updaters) = context.stepper.parts(&mut context.position.progress)?;
    for schedule in updaters.iter_mut().filter_map(|updater| updater.member.schedule.as_mut()) {
        if schedule.monitor().is_none_or(|name| fresh.contains_key(name)) {
            schedule.observe(&fresh);
        }
    }
    run.write_metrics(&row)
}
