//! Validation, test and prediction epochs. Ranks don't communicate until the end of one, so each
//! sample is counted once however unevenly they fall.

use std::collections::HashSet;

use super::plan::Extent;
use super::run::Phase;
use super::{Limit, Run, Source, boundary, start};
use crate::hooks::Hook;
use crate::metrics::{Period, Scope};
use crate::weights::for_training;
use crate::{Context, Error, Metrics, Predict, Result, Stage, Task, Weights};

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
    run.settle()?;
    run.reduce(Period::TrainEpoch)?;
    let (epoch, extents) = (run.context.progress.epoch, run.plan.validation.clone());
    evaluate(run, &VALIDATION, sources, &extents, &mut T::validation_step)
        .map_err(|error| error.context(format!("epoch {epoch}, validation")))?;
    (run.validated.0, run.phase) = (Some(run.context.progress.global_step), Phase::Validated);
    boundary::agree(run)
}

pub(super) fn sanity_check<T: Task>(run: &mut Run<T>, sources: &mut [Source<T>]) -> Result<()> {
    let batches = run.runner.options.num_sanity_val_steps.unwrap_or(usize::MAX);
    if batches == 0 || run.plan.validation.is_empty() {
        return Ok(());
    }
    let few = |extent: &Extent| extent.at_most(batches.saturating_mul(run.context.world_size));
    let extents: Vec<_> = run.plan.validation.iter().map(few).collect();
    run.context.sanity_checking = true;
    run.hook(Hook::SanityCheckStart)?;
    evaluate(run, &VALIDATION, sources, &extents, &mut T::validation_step)
        .map_err(|error| error.context("sanity check"))?;
    let names = std::mem::take(&mut run.context.ledger).reduced.into_keys();
    run.context.expected_metrics.extend(names);
    run.hook(Hook::SanityCheckEnd)?;
    run.context.sanity_checking = false;
    Ok(())
}

/// The whole of the validate or the test stage.
pub(super) fn alone<T: Task>(run: &mut Run<T>, sources: &mut [Source<T>]) -> Result<Metrics> {
    let options = &run.runner.options;
    let (kind, limit, step): (_, _, Step<T>) = match run.context.stage {
        Stage::Test => {
            (&TEST, ("limit_test_batches", options.limit_test_batches), &mut T::test_step)
        }
        _ => {
            (&VALIDATION, ("limit_val_batches", options.limit_val_batches), &mut T::validation_step)
        }
    };
    let extents = extents(run, sources, limit)?;
    start::start(run)?;
    evaluate(run, kind, sources, &extents, step).map_err(|error| error.context(kind.name))?;
    Ok(run.context.metrics().clone())
}

pub(super) fn predict<T: Predict>(
    run: &mut Run<T>,
    source: Source<T>,
) -> Result<Vec<T::Prediction>> {
    let (sources, limit) = (&mut [source], run.runner.options.limit_predict_batches);
    let extents = extents(run, sources, ("limit_predict_batches", limit))?;
    start::start(run)?;
    let mut own = Vec::new();
    evaluate(run, &PREDICTION, sources, &extents, &mut |task, batch, context| {
        own.push((context.batch_idx, task.predict_step(batch, context)?));
        Ok(())
    })
    .map_err(|error| error.context(PREDICTION.name))?;

    // One batch at a time, which bounds the size of a message.
    let (mut own, mut all) = (own.into_iter(), Vec::new());
    loop {
        let round = run.context.ranks.gather("predictions", own.next())?;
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
    let counts: Vec<_> = sources.iter().map(|source| run.batch_count(*source)).collect();
    let facts = counts.iter().map(|count| format!("{count:?} batches"));
    run.context.ranks.check_agree(facts.collect())?;
    counts.into_iter().map(|count| Extent::new(limit, count, run.context.world_size)).collect()
}

fn evaluate<T: Task>(
    run: &mut Run<T>,
    kind: &Kind,
    sources: &mut [Source<T>],
    extents: &[Extent],
    step: Step<T>,
) -> Result<()> {
    let training_position = (run.context.batch_idx, run.context.batch_count);
    let trained: HashSet<_> =
        Weights::listed(run.task).trainable().iter().map(|(path, _)| path.to_owned()).collect();
    *run.task = run.task.valid();
    run.context.device = run.runner.device.clone().without_autodiff();
    let outcome = run.hook(kind.hooks[0][0]).and_then(|()| {
        // Running statistics drift apart. Rank 0's are the ones that are saved, so they are the ones judged.
        let fixed = Weights::listed(run.task).filter(|path| !trained.contains(path));
        run.context.ranks.broadcast_weights(fixed, run.task, 0)?;
        epoch(run, kind, sources, extents, step)
    });
    *run.task = for_training(run.task.clone());
    run.context.device = run.runner.device.clone();
    (run.context.batch_idx, run.context.batch_count) = training_position;
    outcome
}

fn epoch<T: Task>(
    run: &mut Run<T>,
    kind: &Kind,
    sources: &mut [Source<T>],
    extents: &[Extent],
    step: Step<T>,
) -> Result<()> {
    let [[_, end], [epoch_start, epoch_end], [batch_start, batch_end]] = kind.hooks;
    run.hook(epoch_start)?;
    let several = sources.len() > 1;
    for (index, (source, &extent)) in sources.iter_mut().zip(extents).enumerate() {
        let share = run.share((kind.name, index), extent, 0);
        run.context.ledger.source = several.then_some(index);
        let mut found = 0;
        for (number, batch) in share.numbers(usize::MAX).zip(source.batches(&share)?) {
            let batch = batch?;
            found += 1;
            let Some(data) = batch.data.filter(|_| batch.samples > 0) else { continue };
            run.begin_batch(&share, number, batch.samples);
            run.hook(batch_start)?;
            run.step(kind.step, |task, context| step(task, data, context))?;
            run.hook(batch_end)?;
            // The previous batch's values, while the device works on this one.
            run.context.ledger.tally()?;
            run.context.ledger.send()?;
        }
        if let Some(expected) = run.context.batch_count.filter(|&expected| expected != found) {
            return Err(Error::failed(format!("the data gave {found} of its {expected} batches")));
        }
    }
    run.context.ledger.source = None;

    run.reduce(Period::Evaluation)?;
    run.hook(epoch_end)?;
    let row = run.reduce(Period::Evaluation)?;
    run.context.ledger.end_evaluation();
    if !run.context.sanity_checking {
        run.write_metrics(&row)?;
    }
    run.hook(end)
}
