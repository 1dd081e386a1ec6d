//! Takes checkpoints.

use nilas_kernels::device::squared_norms;

use super::run::{RestorePoint, Run};
use super::save_sharded;
use super::state;
use crate::api::bookmark::Bookmarks;
use crate::base::notice::warn;
use crate::files::atomic;
use crate::persist::checkpoint::{BEFORE_STOP, Contents, Entries, Manifest, Snapshot};
use crate::persist::loop_state::LOOP;
use crate::persist::writer::{FileRequests, folder_of, remove_unused_parts};
use crate::{Result, Task, Weights};

/// Writes the `files`, and with them or if it `is_due`, a checkpoint to resume from: of the restore
/// point if there is one. Every rank calls it. The step waits only for an earlier write, and for
/// the copy to be queued.
pub(super) fn save<T: Task>(run: &mut Run<T>, files: FileRequests, is_due: bool) -> Result<()> {
    let is_resumable = run.can_resume() && (is_due || !files.save.is_empty());
    save_sharded::publish(run, is_resumable || !files.save.is_empty() || !files.remove.is_empty())?;
    if files.save.is_empty() && !is_resumable {
        if run.context.rank() == 0 && !files.remove.is_empty() {
            wait_alone(run)?;
            for path in &files.remove {
                atomic::remove(path);
                remove_unused_parts(folder_of(path), &run.context.files.id);
            }
        }
        return Ok(());
    }
    let is_writer = run.saves_tensors();
    let mut point = match run.saving.restore_point.clone() {
        Some(point) => point,
        None => state::restore_point(run)?,
    };
    let mut before_stop = run.saving.before_stop.clone();
    for point in [&mut point].into_iter().chain(&mut before_stop) {
        let own = std::mem::take(&mut point.state.metrics);
        point.state.metrics =
            run.context.run.ranks.gather("metrics for a checkpoint", own)?.concat();
        run.context.metrics.add_scores(&mut point.state.metrics)?;
        let own = std::mem::take(&mut point.state.bookmarks);
        let all = run.context.run.ranks.gather("a stream's place for a checkpoint", own)?;
        point.state.bookmarks = Bookmarks::of(all.concat()).kept;
    }
    let is_whole =
        is_resumable || files.save.iter().any(|(contents, _)| *contents == Contents::Everything);
    let optimizers = if is_whole { Some(state::capture_optimizers(run)?) } else { None };
    if is_resumable {
        run.saving.latest = (point.progress.global_step, run.context.elapsed());
    }
    match is_writer {
        true => write(run, files, is_resumable, (point, before_stop), optimizers),
        false => Ok(()),
    }
}

/// For a rank that has failed. It may be in the middle of a step, so the run doesn't resume from these.
pub(super) fn save_alone<T: Task>(run: &mut Run<T>, files: FileRequests) -> Result<()> {
    if !files.save.is_empty() && run.sharding().is_some() {
        warn("a rank that has failed can't save sharded weights by itself");
    } else if !files.save.is_empty() {
        let point = state::whole_restore_point(run)?;
        let updaters = run.context.stepper.updaters();
        // With only a shard of the optimizer's state, the weights are all that it can save.
        let mut optimizers =
            updaters.iter().all(|updater| !updater.is_sharded()).then(Entries::default);
        if let Some(entries) = &mut optimizers {
            for (index, updater) in updaters.iter().enumerate() {
                let (state, tensors) = updater.state()?;
                entries.add(format!("optimizer.{index}"), state, tensors);
            }
        }
        write(run, files, false, (point, None), optimizers)?;
    }
    wait_alone(run)
}

/// Without `optimizers`, every file has the weights only.
fn write<T: Task>(
    run: &mut Run<T>,
    files: FileRequests,
    is_resumable: bool,
    (mut point, before_stop): (RestorePoint, Option<RestorePoint>),
    optimizers: Option<Entries>,
) -> Result<()> {
    wait_alone(run)?;
    let mut left_out = run.saving.first_weights.clone();
    for path in run.context.stepper.updaters().iter().flat_map(|updater| updater.paths()) {
        left_out.remove(path);
    }
    let manifest = || Manifest {
        left_out: left_out.clone(),
        run_id: run.context.files.id.clone(),
        progress: point.progress,
        hyperparameters: run.hyperparameters(),
        replaced_settings: run.replaced_settings(),
        averaged: point.averaged.clone(),
        ..Manifest::default()
    };
    let is_asked_for = |kind| files.save.iter().any(|(contents, _)| *contents == kind);
    let mut checkpoints = Vec::new();
    if is_asked_for(Contents::WeightsOnly) {
        checkpoints.push((Contents::WeightsOnly, manifest(), weights_only(&point)));
    }
    if is_resumable || is_asked_for(Contents::Everything) {
        let mut manifest = manifest();
        let entries = match optimizers {
            None => weights_only(&point),
            Some(mut entries) => {
                if !point.has_marks && run.context.rank() == 0 {
                    point.state.log_marks = run.runner.loggers.marks();
                }
                add_point(&mut entries, "", point)?;
                if let Some(before_stop) = before_stop {
                    manifest.progress_before_stop = Some(before_stop.progress);
                    add_point(&mut entries, BEFORE_STOP, before_stop)?;
                }
                entries
            }
        };
        checkpoints.push((Contents::Everything, manifest, entries));
    }
    // The manifest's text mustn't depend on whether some crate has turned on `preserve_order`.
    for (_, _, entries) in &mut checkpoints {
        entries.states.values_mut().for_each(serde_json::Value::sort_all_objects);
    }
    run.saving.writer.run_id.clone_from(&run.context.files.id);
    if let Some(sharding) = run.sharding().cloned() {
        return save_sharded::start(run, &sharding.table, checkpoints, (files, is_resumable));
    }
    let start = |(contents, manifest, entries)| Ok((contents, Snapshot::start(manifest, entries)?));
    run.saving.writer.start(
        checkpoints.into_iter().map(start).collect::<Result<_>>()?,
        files,
        is_resumable,
    )
}

fn add_point(entries: &mut Entries, prefix: &str, point: RestorePoint) -> Result<()> {
    entries.add(format!("{prefix}{LOOP}"), serde_json::to_value(point.state)?, Vec::new());
    entries.extend(prefix, point.weights);
    entries.extend(prefix, point.parts);
    Ok(())
}

/// With the average if validation sees one, and the task's state, since the score depends on those too.
fn weights_only(point: &RestorePoint) -> Entries {
    let mut entries = point.weights.clone();
    entries.add_scored_parts(&point.parts, point.averaged.as_deref());
    entries
}

/// Whether the trainable weights that [`save`] would write are all finite.
pub(super) fn are_weights_sound<T: Task>(run: &mut Run<T>) -> Result<bool> {
    let weights = match &run.saving.restore_point {
        // What a validation or an epoch's end has done to the task isn't saved.
        Some(_) => Weights::default(),
        None => Weights::listed(run.task).trainable(),
    };
    let norms = squared_norms(weights.iter().map(|(_, tensor)| tensor))?;
    let is_sound = norms.iter().all(|norm| norm.is_finite());
    let all = run.context.run.ranks.gather("the state of the weights", is_sound)?;
    Ok(if run.sharding().is_some() { !all.contains(&false) } else { all[0] })
}

fn wait_alone<T: Task>(run: &mut Run<T>) -> Result<()> {
    run.context.enter("the wait for a checkpoint's write", false);
    run.saving.writer.wait()
}

/// Returns on every rank once all checkpoints are on disk.
pub(super) fn wait<T: Task>(run: &mut Run<T>) -> Result<()> {
    save_sharded::publish(run, true)?;
    wait_alone(run)?;
    run.context.run.ranks.gather("a checkpoint", ()).map(drop)
}

/// As [`wait`], before the job is ended. Once one rank has reported why, the others may be ended at any moment.
pub(super) fn wait_and_close_logs<T: Task>(run: &mut Run<T>) -> Result<()> {
    save_sharded::publish(run, true)?;
    wait_alone(run)?;
    let closed = run.runner.loggers.close().and(run.saving.writer.finish_mirror());
    run.defer(closed)?;
    wait(run)
}
