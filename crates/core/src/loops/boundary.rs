//! What ranks decide together between steps: to stop, to save, or to end because one has failed.

use super::run::Run;
use super::{save, state};
use crate::base::notice::warn;
use crate::hooks::task::Hook;
use crate::persist::checkpoint::Contents;
use crate::persist::job_status;
use crate::persist::loop_state::{Phase, Stop};
use crate::persist::signals::{self, Arrivals, SignalListener};
use crate::persist::store::Store;
use crate::persist::writer::FileRequests;
use crate::{Error, Result, Resume, Task};

fn take_signals<T: Task>(run: &Run<T>) -> Arrivals {
    run.saving
        .signals
        .as_ref()
        .filter(|_| run.can_resume())
        .map(SignalListener::take)
        .unwrap_or_default()
}

/// Pools the ranks' signals, their failures and their requests to stop and to save, and acts on them.
pub(super) fn agree<T: Task>(run: &mut Run<T>) -> Result<()> {
    run.saving.writer.check()?;
    let step = run.context.progress().global_step;
    for (name, media) in std::mem::take(&mut run.context.outbox.media) {
        run.runner.loggers.log_media(step.saturating_sub(1), &name, &media);
    }
    run.check_loggers()?;

    let elapsed = run.course.earlier_time + run.course.started.elapsed();
    let requests = std::mem::take(&mut run.context.outbox.requests);
    let own = (elapsed, take_signals(run), run.failure.is_some(), requests);
    let all = run.context.run.ranks.gather("requests to stop or save", own)?;
    run.context.position.elapsed = all[0].0;
    let mut files = FileRequests::default();
    let mut signals = Arrivals::default();
    let mut has_failed = false;
    for (_, arrivals, failed, requests) in all {
        if let Some(stop) = requests.stop {
            run.course.stop.get_or_insert(Stop { callbacks: run.runner.callbacks.len(), ..stop });
        }
        files.save.extend(requests.files.save);
        files.remove.extend(requests.files.remove);
        signals = signals.merge(arrivals);
        has_failed |= failed;
    }
    if run.course.phase == Phase::Validated {
        // The next interval starts when this validation is over.
        run.course.validated.1 = run.context.elapsed();
        run.course.phase = Phase::InEpoch;
    }
    if has_failed {
        return Err(fail_together(run, Salvage::Run(files)));
    }
    let since_latest = run.context.elapsed().saturating_sub(run.saving.latest.1);
    let is_due = signals.any()
        || matches!(run.course.phase, Phase::AfterEpoch | Phase::Finished)
        || since_latest >= run.runner.options.resume_interval;
    save::save(run, files, is_due)?;
    answer_signals(run, signals)
}

/// Follows the checkpoint that the signals asked for.
fn answer_signals<T: Task>(run: &mut Run<T>, signals: Arrivals) -> Result<()> {
    if signals.ending > 0 {
        job_status::note_interruption();
        save::wait_and_close_logs(run)?;
        if let Some(failure) = run.failure.take() {
            warn(failure);
        }
        let advice = match newest_checkpoint(run)? {
            None => String::new(),
            Some(path) if run.runner.options.resume == Some(Resume::Never) => {
                format!("; to continue, set resume to {path}")
            }
            Some(_) => "; the same command resumes from there".to_owned(),
        };
        let step = run.context.progress().global_step;
        return Err(Error::interrupted(signals.ending as u8, step).followed_by(advice));
    }
    if signals.save {
        save::wait(run)?;
        if run.context.rank() == 0 {
            signals::requeue();
        }
    }
    Ok(())
}

/// Notes the run as it is, to be saved if what follows is broken off.
pub(super) fn set_restore_point<T: Task>(run: &mut Run<T>) -> Result<()> {
    if run.can_resume() {
        run.saving.restore_point = Some(state::restore_point(run)?);
    }
    Ok(())
}

/// Between the batches of a validation: pools the ranks' signals and failures, and acts on them.
/// Returns whether all ranks are done with their batches.
pub(super) fn pause<T: Task>(run: &mut Run<T>, is_done: bool) -> Result<bool> {
    run.serve_other_ranks()?;
    let own = (is_done, run.failure.is_some(), take_signals(run));
    let all = run.context.run.ranks.gather("signals during validation", own)?;
    if all.iter().any(|(_, has_failed, _)| *has_failed) {
        return Err(fail_together(run, Salvage::RestorePoint));
    }
    let signals =
        all.iter().map(|(.., arrivals)| *arrivals).fold(Arrivals::default(), Arrivals::merge);
    if signals.any() {
        // The sanity check has no restore point, and nothing to lose.
        save::save(run, FileRequests::default(), run.saving.restore_point.is_some())?;
        answer_signals(run, signals)?;
    }
    Ok(all.iter().all(|(is_done, ..)| *is_done))
}

/// After work that all ranks do between steps: if any has failed, ends the job once the restore
/// point, or else the checkpoint under way, is on disk.
pub(super) fn pool_outcome<T: Task>(run: &mut Run<T>, outcome: Result<()>) -> Result<()> {
    // The others may be waiting in one of the hook's own collectives, which this rank never reached.
    let may_be_awaited = run.context.outbox.communicates.get() && run.context.world_size() > 1;
    if !run.can_resume() || (outcome.is_err() && may_be_awaited) {
        return outcome;
    }
    let has_failed = outcome.is_err();
    run.defer(outcome)?;
    match run.context.run.ranks.gather("the outcome of a hook", has_failed)?.contains(&true) {
        true => Err(fail_together(run, Salvage::RestorePoint)),
        false => Ok(()),
    }
}

/// Calls a hook that all ranks reach between steps.
pub(super) fn hook_on_all<T: Task>(run: &mut Run<T>, hook: Hook) -> Result<()> {
    let outcome = run.hook(hook).map(drop);
    pool_outcome(run, outcome)
}

/// What can be saved after a failure.
pub(super) enum Salvage {
    /// The run as it is, which is at a step boundary, and the files that were asked for there.
    Run(FileRequests),
    /// The restore point. Without one, the latest checkpoint has all that there is.
    RestorePoint,
    /// The weights alone, since a manual step has been made in part.
    Weights,
}

/// All ranks call it once they know that one has failed. Returns this rank's error to report.
pub(super) fn fail_together<T: Task>(run: &mut Run<T>, salvage: Salvage) -> Error {
    let own = run.failure.take();
    let saved = save_after_failure(run, salvage);
    // A logger that has failed fails again as it is closed.
    run.failure = None;
    match (own, saved) {
        (Some(error), Ok(note)) => error.followed_by(note),
        (Some(error), Err(cause)) => {
            error.followed_by(format!(". The run couldn't be saved: {cause}"))
        }
        (None, Err(error)) => error,
        // The rank that failed now reports, and ends the job.
        (None, Ok(_)) => match run.context.run.ranks.gather("the rank that failed", ()) {
            Ok(_) => Error::failed("another rank has failed"),
            Err(error) => error,
        },
    }
}

/// Returns what to tell the user of it.
fn save_after_failure<T: Task>(run: &mut Run<T>, salvage: Salvage) -> Result<String> {
    let step = run.context.progress().global_step;
    let is_new = step > run.saving.latest.0;
    let mut note = None;
    if save::are_weights_sound(run)? {
        match salvage {
            Salvage::Run(files) => save::save(run, files, is_new)?,
            Salvage::RestorePoint => save::save(
                run,
                FileRequests::default(),
                is_new && run.saving.restore_point.is_some(),
            )?,
            Salvage::Weights => {
                let folder = run.saving.writer.store.as_ref().map(|store| store.folder.clone());
                let folder = run.context.run.ranks.gather("where to save", folder)?.swap_remove(0);
                let path = folder.unwrap_or_default().join("weights-at-failure.ckpt");
                note = Some(format!(". The weights are saved in {}", path.display()));
                if run.context.rank() == 0 {
                    let save = [(Contents::WeightsOnly, path)].into();
                    save::save_alone(run, FileRequests { save, ..FileRequests::default() })?;
                }
            }
        }
    }
    save::wait_and_close_logs(run)?;
    // The same command may fail in the same way, and a fix may make it another run.
    Ok(match (note, run.saving.latest.0, newest_checkpoint(run)?) {
        (Some(note), ..) => note,
        (None, 0, _) | (None, _, None) => String::new(),
        (None, step, Some(path)) => format!(". The run is saved at step {step}, in {path}"),
    })
}

/// The path of the checkpoint that the run would resume from. All ranks call it.
fn newest_checkpoint<T: Task>(run: &Run<T>) -> Result<Option<String>> {
    let own = run.saving.writer.store.as_ref().and_then(Store::newest_path);
    let path = own.or(run.context.run.resumed_from.clone()).map(|path| path.display().to_string());
    Ok(run.context.run.ranks.gather("the newest checkpoint", path)?.swap_remove(0))
}

/// Calls `on_exception`, and writes what it asks for without the other ranks.
pub(super) fn after_failure<T: Task>(run: &mut Run<T>) -> Result<()> {
    let context = &mut run.context;
    context.metrics.discard_unchecked();
    context.outbox.requests = Default::default();
    let counted = context.stepper.count_update(&mut context.position.progress);
    context.stepper.restore_buffers_of_skipped_update(run.task);
    let mut files = FileRequests::default();
    if counted.is_ok() && run.hook(Hook::Exception).is_ok() {
        files.save = std::mem::take(&mut run.context.outbox.requests.files.save);
    }
    save::save_alone(run, files)
}
