//! A validation epoch. Ranks don't communicate until its end, so each sample is counted once
//! however unevenly they fall.

use super::options::Extent;
use super::{Run, Source};
use crate::hooks::Hook;
use crate::metrics::{Period, Scope};
use crate::{Error, Result, Task};

pub(super) fn validate<T: Task>(run: &mut Run<T>, source: Source<T>) -> Result<()> {
    let epoch = run.context.progress.epoch;
    in_evaluation_mode(run, source, run.plan.validation)
        .map_err(|error| error.context(format!("epoch {epoch}, validation")))
}

pub(super) fn sanity_check<T: Task>(run: &mut Run<T>, source: Source<T>) -> Result<()> {
    let batches = run.runner.options.num_sanity_val_steps.saturating_mul(run.context.world_size);
    if batches == 0 {
        return Ok(());
    }
    run.context.sanity_checking = true;
    run.hook(Hook::SanityCheckStart)?;
    in_evaluation_mode(run, source, run.plan.validation.at_most(batches))
        .map_err(|error| error.context("sanity check"))?;
    run.context.ledger = Default::default();
    run.hook(Hook::SanityCheckEnd)?;
    run.context.sanity_checking = false;
    Ok(())
}

fn in_evaluation_mode<T: Task>(run: &mut Run<T>, source: Source<T>, extent: Extent) -> Result<()> {
    let training_position = (run.context.batch_index, run.context.batch_count);
    *run.task = run.task.valid();
    run.context.device = run.runner.device.clone().without_autodiff();
    let outcome = epoch(run, source, extent);
    *run.task = run.task.clone().train();
    run.context.device = run.runner.device.clone();
    (run.context.batch_index, run.context.batch_count) = training_position;
    outcome
}

fn epoch<T: Task>(run: &mut Run<T>, source: Source<T>, extent: Extent) -> Result<()> {
    let share = run.share("validation", extent);
    run.hook(Hook::ValidationStart)?;
    run.hook(Hook::ValidationEpochStart)?;
    let mut found = 0;
    for (index, batch) in source.batches(&share)?.take(share.numbers(usize::MAX).len()).enumerate()
    {
        let batch = batch?;
        found += 1;
        let Some(data) = batch.data.filter(|_| batch.samples > 0) else { continue };
        run.begin_batch(&share, index, batch.samples);
        run.hook(Hook::ValidationBatchStart)?;
        run.step(Scope::ValidationBatch, |task, context| task.validation_step(data, context))?;
        run.hook(Hook::ValidationBatchEnd)?;
        // The previous batch's values, while the device works on this one.
        run.context.ledger.tally()?;
        run.context.ledger.send()?;
    }
    if let Some(expected) = run.context.batch_count.filter(|&expected| expected != found) {
        return Err(Error::failed(format!(
            "the validation data gave {found} of its {expected} batches"
        )));
    }

    let reduce = |run: &mut Run<T>| {
        run.context.ledger.reduce(Period::Validation, run.runner.collective.as_mut())
    };
    reduce(run)?;
    run.hook(Hook::ValidationEpochEnd)?;
    let row = reduce(run)?;
    run.context.ledger.clear(Period::Validation);
    if !run.context.sanity_checking {
        run.write_metrics(&row)?;
    }
    run.hook(Hook::ValidationEnd)
}
