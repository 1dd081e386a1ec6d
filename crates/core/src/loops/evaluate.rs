//! Validation, test and prediction epochs. Ranks exchange no values until the end of one, so each
//! sample is counted once however unevenly they fall.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::options::Limit;
use super::plan::{Extent, no_samples};
use super::run::{Run, Source};
use super::{boundary, start};
use crate::api::weights::for_training;
use crate::base::panic::{catch_panic, guarded};
use crate::hooks::task::Hook;
use crate::persist::loop_state::Phase;
use crate::persist::signals::SignalListener;
use crate::report::metrics::{Period, Scope};
use crate::{Context, Error, Metrics, Predict, Result, Share, Stage, Task, Weights, ensure};

/// How often the ranks of a fit ask one another for signals and failures while they validate.
const PAUSE_INTERVAL: Duration = Duration::from_millis(250);

/// What tells the three kinds of epoch apart.
struct Kind {
    name: &'static str,
    /// The step's name, and what it may log.
    step: (&'static str, Scope),
    /// Around the whole, around its batches, and around each batch.
    hooks: [[Hook; 2]; 3],
}

const VALIDATION: Kind = Kind {
    name: "validation",
    step: ("validation_step", Scope::EvaluationBatch),
    hooks: [
        [Hook::ValidationStart, Hook::ValidationEnd],
        [Hook::ValidationEpochStart, Hook::ValidationEpochEnd],
        [Hook::ValidationBatchStart, Hook::ValidationBatchEnd],
    ],
};
const TEST: Kind = Kind {
    name: "test",
    step: ("test_step", Scope::EvaluationBatch),
    hooks: [
        [Hook::TestStart, Hook::TestEnd],
        [Hook::TestEpochStart, Hook::TestEpochEnd],
        [Hook::TestBatchStart, Hook::TestBatchEnd],
    ],
};
const PREDICTION: Kind = Kind {
    name: "prediction",
    step: ("predict_step", Scope::Closed),
    hooks: [
        [Hook::PredictStart, Hook::PredictEnd],
        [Hook::PredictEpochStart, Hook::PredictEpochEnd],
        [Hook::PredictBatchStart, Hook::PredictBatchEnd],
    ],
};

type Step<'a, T> = &'a mut dyn FnMut(&mut T, <T as Task>::Batch, &mut Context) -> Result<()>;

/// A validation inside a fit.
pub(super) fn validate<T: Task>(run: &mut Run<T>, sources: &mut [Source<T>]) -> Result<()> {
    if run.plan.validation.is_empty() {
        return Ok(());
    }
    run.course.phase = Phase::ValidationDue;
    run.context.reduce(Period::TrainEpoch)?;
    boundary::set_restore_point(run)?;
    let monitored = monitored_by_schedules(run);
    for name in &monitored {
        run.context.metrics.take_fresh(name);
    }
    let extents = run.plan.validation.clone();
    let epoch = run.context.progress().epoch;
    tracing::debug!(epoch, rank = run.context.rank(), "validation begins");
    evaluate(run, &VALIDATION, sources, &extents, &mut T::validation_step)
        .map_err(|error| error.context(format!("epoch {epoch}, validation")))?;
    tracing::debug!(epoch, rank = run.context.rank(), "validation ends");
    run.saving.restore_point = None;

    let context = &mut run.context;
    let logged: HashSet<_> =
        monitored.iter().filter(|name| context.metrics.take_fresh(name)).collect();
    let (_, updaters) = context.stepper.parts(&mut context.position.progress)?;
    for schedule in updaters.iter_mut().filter_map(|updater| updater.member.schedule.as_mut()) {
        if schedule.monitor().is_some_and(|name| logged.contains(&name.to_owned())) {
            schedule.observe(&context.metrics.reduced);
        }
    }
    run.course.validated.0 = Some(context.progress().global_step);
    run.course.phase = Phase::Validated;
    boundary::agree(run)
}

/// The metrics that schedules are to see after each validation, and not at the epoch's end.
fn monitored_by_schedules<T: Task>(run: &Run<T>) -> Vec<String> {
    let context = &run.context;
    if context.validates_once_an_epoch() || context.files.began_in_format_1 {
        return Vec::new();
    }
    let schedules =
        context.stepper.updaters().iter().filter_map(|updater| updater.member.schedule.as_ref());
    schedules.filter_map(|schedule| schedule.monitor().map(str::to_owned)).collect()
}

pub(super) fn sanity_check<T: Task>(run: &mut Run<T>, sources: &mut [Source<T>]) -> Result<()> {
    let batches = run.runner.options.num_sanity_val_steps.unwrap_or(usize::MAX);
    if batches == 0 || run.plan.validation.is_empty() {
        return Ok(());
    }
    let few = |extent: &Extent| extent.at_most(batches.saturating_mul(run.context.world_size()));
    let extents: Vec<_> = run.plan.validation.iter().map(few).collect();
    run.context.position.sanity_checking = true;
    boundary::hook_on_all(run, Hook::SanityCheckStart)?;
    evaluate(run, &VALIDATION, sources, &extents, &mut T::validation_step)
        .map_err(|error| error.context("sanity check"))?;
    let names = std::mem::take(&mut run.context.metrics).reduced.into_keys();
    run.context.outbox.expected_metrics.extend(names);
    boundary::hook_on_all(run, Hook::SanityCheckEnd)?;
    run.context.position.sanity_checking = false;
    Ok(())
}

/// The whole of the validate or the test stage.
pub(super) fn alone<T: Task>(run: &mut Run<T>, sources: &mut [Source<T>]) -> Result<Metrics> {
    let options = &run.runner.options;
    let (kind, limit, step): (_, _, Step<T>) = match run.context.stage() {
        Stage::Test => {
            (&TEST, ("limit_test_batches", options.limit_test_batches), &mut T::test_step)
        }
        _ => {
            (&VALIDATION, ("limit_val_batches", options.limit_val_batches), &mut T::validation_step)
        }
    };
    ensure!(!sources.is_empty(), "there is no data for the {}", kind.name);
    let extents = extents(run, sources, limit)?;
    start::start(run)?;
    evaluate(run, kind, sources, &extents, step).map_err(|error| error.context(kind.name))?;
    Ok(run.context.metrics().clone())
}

pub(super) fn predict<T: Predict>(
    run: &mut Run<T>,
    source: Source<T>,
) -> Result<Vec<T::Prediction>> {
    let sources = &mut [source];
    let limit = run.runner.options.limit_predict_batches;
    let extents = extents(run, sources, ("limit_predict_batches", limit))?;
    start::start(run)?;
    let mut own = Vec::new();
    evaluate(run, &PREDICTION, sources, &extents, &mut |task, batch, context| {
        own.push((context.batch_idx(), task.predict_step(batch, context)?));
        Ok(())
    })
    .map_err(|error| error.context(PREDICTION.name))?;

    // One batch at a time, which bounds the size of a message.
    let mut own = own.into_iter();
    let mut all = Vec::new();
    loop {
        let round = run.context.run.ranks.gather("predictions", own.next())?;
        if round.iter().all(Option::is_none) {
            all.sort_by_key(|(place, _)| *place);
            return Ok(all.into_iter().map(|(_, prediction)| prediction).collect());
        }
        for (rank, part) in round.into_iter().enumerate() {
            all.extend(part.map(|(index, prediction)| ((index, rank), prediction)));
        }
    }
}

fn extents<T: Task>(
    run: &mut Run<T>,
    sources: &[Source<T>],
    limit: (&str, Limit),
) -> Result<Vec<Extent>> {
    let share = Share { is_evaluation: true, ..run.share(("count", 0), Extent::default(), 0) };
    let counts = sources.iter().map(|source| source.count_batches(&share));
    let counts = counts.collect::<Result<Vec<_>>>()?;
    let facts = counts
        .iter()
        .map(|count| count.map_or("a stream".to_owned(), |count| format!("{count} batches")));
    run.context.run.ranks.check_agree(facts.collect())?;
    counts.into_iter().map(|count| Extent::new(limit, count, run.context.world_size())).collect()
}

fn evaluate<T: Task>(
    run: &mut Run<T>,
    kind: &Kind,
    sources: &mut [Source<T>],
    extents: &[Extent],
    step: Step<T>,
) -> Result<()> {
    let training_position = (run.context.batch_idx(), run.context.batch_count());
    let trained: HashSet<_> =
        Weights::listed(run.task).trainable().iter().map(|(path, _)| path.to_owned()).collect();
    *run.task = run.task.valid();
    run.context.run.device = run.runner.device.clone().without_autodiff();
    let outcome = guarded(|| {
        let [[start, end], [epoch_start, epoch_end], _] = kind.hooks;
        boundary::hook_on_all(run, start)?;
        // Running statistics drift apart. Rank 0's are the ones that are saved, so they are the ones judged.
        let fixed = Weights::listed(run.task)
            .without_floats(|path, _| trained.contains(path) || run.is_sharded(path));
        run.context.run.ranks.broadcast_weights(fixed, run.task, 0)?;
        boundary::hook_on_all(run, epoch_start)?;

        let mut is_pooled = false;
        let mut has_samples = vec![false; sources.len()];
        match batches(run, kind, sources, extents, step, &mut is_pooled, &mut has_samples) {
            outcome if is_pooled => outcome?,
            outcome => run.defer(outcome)?,
        }
        while run.can_resume() && !boundary::pause(run, true)? {}
        run.serve_other_ranks()?;
        run.context.metrics.source = None;
        check_each_source_had_samples(run, extents, has_samples)?;

        run.context.reduce(Period::Evaluation)?;
        boundary::hook_on_all(run, epoch_end)?;
        let row = run.context.reduce(Period::Evaluation)?;
        run.context.metrics.end_evaluation();
        if !run.context.sanity_checking() {
            run.write_metrics(&row)?;
        }
        boundary::hook_on_all(run, end)
    });
    *run.task = for_training(run.task.clone());
    run.context.run.device = run.runner.device.clone();
    (run.context.position.batch_idx, run.context.position.batch_count) = training_position;
    outcome
}

/// Fails on all ranks if none had a sample of some source, since its metrics would just be absent.
fn check_each_source_had_samples<T: Task>(
    run: &mut Run<T>,
    extents: &[Extent],
    has_samples: Vec<bool>,
) -> Result<()> {
    if run.context.stage() == Stage::Predict {
        return Ok(());
    }
    let ranks = run.context.run.ranks.gather("which sources had samples", has_samples)?;
    let is_empty =
        |&index: &usize| extents[index].is_wanted() && ranks.iter().all(|has| !has[index]);
    match (0..extents.len()).find(is_empty) {
        Some(index) => boundary::pool_outcome(run, Err(no_samples(index, extents.len()))),
        None => Ok(()),
    }
}

/// This rank's batches of each source. `is_pooled` is set if its error is one that all ranks know of.
fn batches<T: Task>(
    run: &mut Run<T>,
    kind: &Kind,
    sources: &mut [Source<T>],
    extents: &[Extent],
    step: Step<T>,
    is_pooled: &mut bool,
    has_samples: &mut [bool],
) -> Result<()> {
    let [batch_start, batch_end] = kind.hooks[2];
    let several = sources.len() > 1;
    let mut paused_at = Instant::now();
    for (index, (source, &extent)) in sources.iter_mut().zip(extents).enumerate() {
        let share = Share { is_evaluation: true, ..run.share((kind.name, index), extent, 0) };
        run.begin_batches(extent, 0);
        run.context.metrics.source = several.then_some(index);
        let mut batches = guarded(|| source.batches(&share))?;
        let mut found = 0;
        for number in share.numbers(usize::MAX) {
            let Some(batch) = catch_panic(|| batches.next())?.transpose()? else { break };
            found += 1;
            // The few batches of a sanity check may all have been skipped.
            has_samples[index] |= batch.samples > 0 || run.context.sanity_checking();
            let Some(data) = batch.data.filter(|_| batch.samples > 0) else { continue };
            run.begin_batch(&share, number, batch.samples);
            if let Some(weight) = batch.evaluation_weight {
                run.context.metrics.set_weight(weight);
            }
            run.hook(batch_start)?;
            let scope = run.compile_scope()?;
            run.call_step(kind.step, |task, context| step(task, data, context))?;
            scope.end()?;
            run.hook(batch_end)?;
            // The previous batch's values, while the device works on this one.
            run.context.metrics.receive()?;
            run.context.metrics.send()?;

            let is_signalled = run.saving.signals.as_ref().is_some_and(SignalListener::has_any);
            // Ranks that share their weights keep in step anyway, and one that paused alone would idle.
            let is_due = paused_at.elapsed() >= PAUSE_INTERVAL || run.sharding().is_some();
            if run.can_resume() && (is_signalled || is_due) {
                boundary::pause(run, false).inspect_err(|_| *is_pooled = true)?;
                paused_at = Instant::now();
            }
        }
        if let Some(expected) = run.context.batch_count().filter(|&expected| expected != found) {
            return Err(Error::failed(format!("the data gave {found} of its {expected} batches")));
        }
    }
    Ok(())
}
