//! What ranks decide together between steps.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::{Run, step};
use crate::checkpoint::Contents;
use crate::collective::gather;
use crate::hooks::Hook;
use crate::metrics::Period;
use crate::{Checkpoint, Error, Result, Task, Weights, files};

/// Pools the ranks' requests to stop and to save, and acts on them.
pub(super) fn agree<T: Task>(run: &mut Run<T>) -> Result<()> {
    let own = (run.started.elapsed(), std::mem::take(&mut run.context.requests));
    let all = gather(run.context.collective.as_mut(), "requests to stop or save", own)?;
    run.context.elapsed = all[0].0;
    let (mut save, mut remove) = (BTreeSet::new(), BTreeSet::new());
    for (_, requests) in all {
        run.stop_reason = run.stop_reason.take().or(requests.stop);
        save.extend(requests.save);
        remove.extend(requests.remove);
    }
    if let Some(limit) = run.runner.options.max_time.filter(|&limit| run.context.elapsed >= limit) {
        run.stop_reason.get_or_insert(format!("max_time ({limit:?}) has passed"));
    }
    for (name, image) in std::mem::take(&mut run.context.images) {
        run.runner.loggers.log_image(
            run.context.progress.global_step.saturating_sub(1),
            &name,
            &image,
        )?;
    }
    if save.is_empty() {
        return Ok(());
    }
    run.settle()?;
    if run.context.rank == 0 {
        write_checkpoints(run, &save)?;
        for path in remove.iter().filter(|path| save.iter().all(|(_, saved)| saved != *path)) {
            match std::fs::remove_file(path) {
                Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                    tracing::warn!("can't remove the old checkpoint {}: {cause}", path.display());
                }
                _ => {}
            }
        }
    }
    // No rank goes on as though the checkpoint were there before it is.
    gather(run.context.collective.as_mut(), "a checkpoint", ()).map(drop)
}

/// Calls `on_exception`, and writes what it asks for without the other ranks.
pub(super) fn after_failure<T: Task>(run: &mut Run<T>) -> Result<()> {
    run.context.ledger.discard_open();
    run.context.requests = Default::default();
    step::count_verdict(&mut run.context)?;
    run.hook(Hook::Exception)?;
    let save = std::mem::take(&mut run.context.requests.save);
    write_checkpoints(run, &save.into_iter().collect())
}

fn write_checkpoints<T: Task>(
    run: &mut Run<T>,
    paths: &BTreeSet<(Contents, PathBuf)>,
) -> Result<()> {
    let mut written: Option<&(Contents, PathBuf)> = None;
    for request @ (contents, path) in paths {
        // Checkpoints are replaced and never changed, so equal ones can share their bytes.
        let twin = written.filter(|(same, _)| same == contents).map(|(_, twin)| twin);
        if twin.is_none_or(|twin| {
            files::publish(path, |draft| std::fs::hard_link(twin, draft)).is_err()
        }) {
            checkpoint(run, *contents)?.write(path)?;
        }
        written = Some(request);
    }
    Ok(())
}

fn checkpoint<T: Task>(run: &mut Run<T>, contents: Contents) -> Result<Checkpoint> {
    let (mut states, mut tensors) = (BTreeMap::new(), Vec::new());
    let mut add = |name: &str, (state, own): (_, Vec<(String, _)>)| {
        let twins =
            states.keys().filter(|key: &&String| key.starts_with(&format!("{name}."))).count();
        tensors.extend(own.into_iter().map(|(key, data)| (format!("{name}.{twins}.{key}"), data)));
        states.insert(format!("{name}.{twins}"), state);
    };
    if contents == Contents::Everything {
        add("seed", (run.runner.options.seed.0.into(), Vec::new()));
        add("precision", (run.context.precision.state()?, Vec::new()));
        for updater in &mut run.context.updaters {
            add("optimizer", updater.state()?);
        }
        let callbacks = run.runner.callbacks.iter_mut().filter_map(|callback| callback.stateful());
        for (name, part) in callbacks.chain(run.task.stateful().map(|task| ("task", task))) {
            add(name, (part.state()?, part.tensors()?));
        }
    }
    let (progress, weights) = (run.context.progress, Weights::of(run.task));
    Checkpoint::new(progress, run.task.hyperparameters(), states, &weights, tensors)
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
    let promised =
        gather(context.collective.as_mut(), "metric names", context.expected_metrics.clone())?;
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
    let checksums = gather(run.context.collective.as_mut(), "the final weights", own)?;
    match checksums.iter().position(|checksum| *checksum != checksums[0]) {
        None => Ok(Some(own)),
        Some(rank) => Err(Error::failed(format!(
            "ranks 0 and {rank} ended with different weights; does a hook change them on some ranks only?"
        ))),
    }
}
