//! What ranks decide together between steps.

use std::collections::BTreeSet;

use super::recovery::{self, Arrivals, Orders};
use super::run::Phase;
use super::{Run, step};
use crate::hooks::Hook;
use crate::metrics::Period;
use crate::{Error, Result, Task, Weights};

/// Pools the ranks' signals and their requests to stop and to save, and acts on them.
pub(super) fn agree<T: Task>(run: &mut Run<T>) -> Result<()> {
    recovery::check_writer(run)?;
    let elapsed = run.earlier_time + run.started.elapsed();
    let own = (elapsed, run.recovery.arrivals(), std::mem::take(&mut run.context.requests));
    let all = run.context.ranks.gather("requests to stop or save", own)?;
    run.context.elapsed = all[0].0;
    let (mut orders, mut signals) = (Orders::default(), Arrivals::default());
    for (_, arrivals, requests) in all {
        run.stop_reason = run.stop_reason.take().or(requests.stop);
        orders.save.extend(requests.save);
        orders.remove.extend(requests.remove);
        signals.save |= arrivals.save;
        signals.ending = if signals.ending > 0 { signals.ending } else { arrivals.ending };
    }
    if run.phase == Phase::Validated {
        // The next interval starts when this validation is over.
        run.validated.1 = run.context.elapsed;
        run.phase = Phase::InEpoch;
    }
    for (name, image) in std::mem::take(&mut run.context.images) {
        run.runner.loggers.log_image(
            run.context.progress.global_step.saturating_sub(1),
            &name,
            &image,
        )?;
    }
    // Past the last checkpoint, the weights may be an average that training can't go on from.
    if run.phase == Phase::Closing {
        signals = Arrivals::default();
    }
    orders.resumable = signals.save
        || signals.ending > 0
        || matches!(run.phase, Phase::AfterEpoch | Phase::Finished)
        || (run.phase != Phase::Closing
            && run.recovery.is_due(run.context.elapsed, run.runner.options.resume_interval));
    recovery::save(run, orders)?;
    recovery::answer_signals(run, signals)
}

/// Calls `on_exception`, and writes what it asks for without the other ranks.
pub(super) fn after_failure<T: Task>(run: &mut Run<T>) -> Result<()> {
    run.context.ledger.discard_open();
    run.context.requests = Default::default();
    let heard = step::count_verdict(&mut run.context).and_then(|_| run.hook(Hook::Exception));
    let save = std::mem::take(&mut run.context.requests.save)
        .into_iter()
        .filter(|_| heard.is_ok())
        .collect();
    recovery::save_alone(run, Orders { save, ..Orders::default() })
}

/// After the first step: fails if something monitors a metric that nothing has logged or promised.
pub(super) fn check_required_metrics<T: Task>(run: &mut Run<T>) -> Result<()> {
    // Without a sanity check, validation's names aren't known until it first runs.
    let unknown =
        !run.plan.validation.is_empty() && run.runner.options.num_sanity_val_steps == Some(0);
    if unknown || run.context.required_metrics.is_empty() {
        return Ok(());
    }
    run.settle()?;
    run.reduce(Period::Step)?;
    run.reduce(Period::TrainEpoch)?;
    let context = &mut run.context;
    let promised = context.ranks.gather("metric names", context.expected_metrics.clone())?;
    let known: BTreeSet<_> = context.metrics().keys().chain(promised.iter().flatten()).collect();
    match context.required_metrics.iter().find(|(name, _)| !known.contains(name)) {
        None => Ok(()),
        Some((name, reader)) => Err(Error::invalid(format!(
            "{reader} monitors {name:?}, which wasn't logged; there are {known:?}. If it is first \
             logged later, call context.expect_metric({name:?}) in on_fit_start"
        ))),
    }
}

/// Fails if the ranks' trainable weights differ in any bit.
pub(super) fn compare_weights<T: Task>(run: &mut Run<T>) -> Result<Option<u64>> {
    if run.context.world_size == 1 {
        return Ok(None);
    }
    let own = Weights::of(run.task).trainable().checksum()?;
    let checksums = run.context.ranks.gather("the final weights", own)?;
    match checksums.iter().position(|checksum| *checksum != checksums[0]) {
        None => Ok(Some(own)),
        Some(rank) => Err(Error::failed(format!(
            "ranks 0 and {rank} ended with different weights; does a hook change them on some ranks only?"
        ))),
    }
}
