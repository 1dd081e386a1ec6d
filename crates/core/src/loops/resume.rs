//! Finds out whether a fit goes on from a checkpoint, and tells the user.

use std::path::PathBuf;

use nilas_kernels::device::HostCopy;

use super::restore::{Resumption, Terms};
use super::run::{Run, Source};
use super::{identify, start};
use crate::base::notice::{notify, short_list};
use crate::persist::decision::{Decision, Place, StartingRun, decide, stop_holds};
use crate::persist::format_1::{Keys, StoredKey};
use crate::persist::loop_state::LoopState;
use crate::persist::record::LogPosition;
use crate::persist::search::{Found, IN_A_NAMED_FOLDER, Search, Start, pair};
use crate::persist::signals::SignalListener;
use crate::{Checkpoint, Error, LogDir, Result, Task, Weights};

/// The checkpoint that rank 0 has found to go on from.
pub(super) struct Candidate {
    path: PathBuf,
    checkpoint: Checkpoint,
    place: Place,
}

/// What the search for a run leaves for after `setup`.
#[derive(Default)]
pub(super) struct Opened {
    candidate: Option<Candidate>,
    /// Whether the run may still move to another version.
    may_move: bool,
}

fn search<'a, T: Task>(
    run: &'a Run<T>,
    keys: &'a Keys,
    starting: &'a StartingRun,
) -> Option<Search<'a>> {
    let options = &run.runner.options;
    Some(Search {
        location: run
            .runner
            .loggers
            .location()
            .unwrap_or_else(|| LogDir::exactly(&options.default_root_dir)),
        checkpoint_dir: options.checkpoint_dir.as_deref(),
        resume: options.resume.as_ref()?,
        fit: run.runner.fits,
        keys,
        starting,
        warns: true,
    })
}

/// Before `setup`: takes the run's folders, if it keeps checkpoints to resume from.
pub(super) fn open<T: Task>(run: &mut Run<T>, train: Source<T>) -> Result<Opened> {
    if run.runner.options.resume.is_none() {
        return Ok(Opened::default());
    }
    run.saving.signals = Some(SignalListener::new()?);
    run.runner.fits += 1;
    if run.context.rank() > 0 {
        return Ok(Opened::default());
    }
    forget_first_batch_if_random(run, train)?;
    let may_move = !run.runner.loggers.have_folders();
    let mirror = run.runner.options.mirror.clone();
    if let Some(mirror) = &mirror {
        run.context.enter("the download of the run", false);
        mirror.open()?;
    }
    let candidate = take_folders(run)?;
    if let (Some(mirror), Some(store)) = (&mirror, &run.saving.writer.store) {
        let folder = std::path::absolute(mirror.folder())?;
        crate::ensure!(
            std::path::absolute(&store.log_dir)? == folder
                && run.runner.options.checkpoint_dir.is_none(),
            "a mirror copies {}, so the run's logs and checkpoints must be right there: give its \
             loggers LogDir::exactly of that folder, and set no checkpoint_dir",
            folder.display()
        );
    }
    run.saving.writer.mirror = mirror;
    // Nothing has been written yet, so a checkpoint that can't be used is best refused now.
    if let Some(candidate) = &candidate {
        judge(run, candidate)?;
    }
    Ok(Opened { candidate, may_move })
}

/// Data that draws from no seed has another first batch each time, which mustn't keep its run from
/// going on. A second look tells, and is taken only where it matters, since it opens a stream again.
fn forget_first_batch_if_random<T: Task>(run: &mut Run<T>, train: Source<T>) -> Result<()> {
    let starting = identify::starting_run(run);
    let would_resume = |keys: &Keys| {
        search(run, keys, &starting)
            .is_some_and(|search| Search { warns: false, ..search }.would_resume())
    };
    let mut keys = run.saving.keys.clone();
    let first = keys.current.first_batch.take();
    if first.is_some()
        && would_resume(&keys)
        && !would_resume(&run.saving.keys)
        && identify::first_batch(run, train)? != first
    {
        run.saving.keys = keys;
    }
    Ok(())
}

fn take_folders<T: Task>(run: &mut Run<T>) -> Result<Option<Candidate>> {
    let starting = identify::starting_run(run);
    let Some(search) = search(run, &run.saving.keys, &starting) else { return Ok(None) };
    let Found { store, start } = search.open()?;
    let candidate = match start {
        Start::Afresh => None,
        Start::Own(place) => {
            Some(store.newest().map(|(path, checkpoint)| Candidate { path, checkpoint, place })?)
        }
        Start::Origin(path) => {
            Some(Candidate { checkpoint: Checkpoint::open(&path)?, path, place: Place::Checkpoint })
        }
    };
    run.runner.loggers.use_folder(&store.log_dir);
    run.saving.writer.store = Some(store);
    Ok(candidate)
}

/// How the run goes on from `candidate`, and what has changed since. An error if it can't.
fn judge<T: Task>(run: &Run<T>, candidate: &Candidate) -> Result<(Terms, Vec<String>)> {
    let Candidate { path, checkpoint, place } = candidate;
    let refusal = |error: Error| error.context(format!("can't resume from {}", path.display()));
    let key = LoopState::read(&checkpoint.manifest, "").map_err(refusal)?.key;
    let (saved, starting) =
        pair(&key, Some(&checkpoint.manifest), &run.saving.keys, &identify::starting_run(run));
    let (is_finished, changes) = match decide(&saved, &starting, *place) {
        Decision::Resume(changes) => (false, changes),
        Decision::Finished(changes) => (true, changes),
        Decision::Fresh(differences) | Decision::Refuse(differences) => {
            return Err(refusal(Error::invalid(short_list(&differences, "; "))));
        }
    };
    let was = saved.key.latest_task();
    let now = starting.key.latest_task();
    let terms = Terms {
        path: path.clone(),
        is_finished,
        keeps_stop: stop_holds(&saved, &starting),
        keeps_sizes: starting.key.per_rank_changes_since(&saved.key).is_empty(),
        keeps_switches: was.frozen == now.frozen,
        keeps_rates: now.method_changes_since(was).is_empty()
            && saved.key.method == starting.key.method,
        has_other_length: saved.key.length != starting.key.length,
    };
    Ok((terms, changes))
}

/// After `setup`: settles which checkpoint the run goes on from, and gives it to all ranks. With it
/// comes the line that rank 0 is to tell the user.
pub(super) fn confirm<T: Task>(
    run: &mut Run<T>,
    opened: Opened,
) -> Result<Option<(Resumption, String)>> {
    let Opened { mut candidate, may_move } = opened;
    // What `setup` has done to the task may show that it is another version's run.
    let must_move = may_move
        && candidate
            .as_ref()
            .is_some_and(|found| found.place == Place::Version && judge(run, found).is_err());
    if must_move {
        run.runner.loggers.close()?;
        run.runner.loggers.forget_folders();
        run.saving.writer.store = None;
        candidate = take_folders(run)?;
    }
    let (terms, changes) =
        candidate.as_ref().map(|candidate| judge(run, candidate)).transpose()?.unzip();
    let ids = run
        .saving
        .writer
        .store
        .as_ref()
        .map(|store| (store.record.id.clone(), store.record.earlier_ids.clone()));
    let ids = ids.unwrap_or((run.context.files.id.clone(), Vec::new()));
    let (has_moved, ids, terms) =
        run.context.run.ranks.gather("where to resume", (must_move, ids, terms))?.swap_remove(0);
    (run.context.files.id, run.context.files.earlier_ids) = ids;
    if has_moved {
        start::open_loggers(run)?;
    }
    let Some(terms) = terms else { return Ok(None) };
    let (mut checkpoint, line) = match candidate {
        Some(candidate) => {
            let line =
                announcement(run, &candidate, terms.is_finished, &changes.unwrap_or_default());
            (candidate.checkpoint, line)
        }
        None => {
            let checkpoint = Checkpoint::without_parts(&terms.path);
            (
                checkpoint
                    .map_err(|error| error.context("every rank must see rank 0's checkpoint"))?,
                String::new(),
            )
        }
    };
    let table = run.sharding().map(|sharding| &*sharding.table);
    let own = checkpoint.take_share(&terms.path, table, "");
    own.map_err(|error| error.context(format!("can't resume from {}", terms.path.display())))?;
    Ok(Some((Resumption::new(terms, checkpoint)?, line)))
}

fn announcement<T: Task>(
    run: &Run<T>,
    candidate: &Candidate,
    is_finished: bool,
    changes: &[String],
) -> String {
    let step = candidate.checkpoint.progress().global_step;
    let path = candidate.path.display();
    let what = match is_finished {
        true => format!(
            "This run is already finished, at step {step} ({path}), so there is nothing to train."
        ),
        false => format!("Resuming at step {step} from {path}."),
    };
    let changes = match changes.is_empty() {
        true => String::new(),
        false => format!(" Since then, {}.", short_list(changes, "; ")),
    };
    let advice = match (candidate.place, run.saving.writer.store.as_ref()) {
        (Place::Folder, Some(store)) => {
            format!("{IN_A_NAMED_FOLDER} ({})", store.log_dir.display())
        }
        _ => "set resume to never".to_owned(),
    };
    format!("{what}{changes} To start afresh, {advice}.").replace(['\n', '\r'], " ")
}

/// Once all is restored: records the run, and takes the logs back to where it goes on from.
pub(super) fn begin<T: Task>(
    run: &mut Run<T>,
    resumed: Option<&(Resumption, String)>,
) -> Result<()> {
    let Some(store) = &mut run.saving.writer.store else { return Ok(()) };
    let record = &mut store.record;
    let manifest = resumed.map(|(resumption, _)| &resumption.checkpoint.manifest);
    let is_own = manifest.is_some_and(|manifest| manifest.run_id == record.id);
    let saved_marks = match resumed.zip(manifest) {
        // Whatever a logger lacks there was filled in when the run first went on from it.
        Some((_, manifest))
            if let Some((checksum, position)) = &record.resumed
                && *checksum == manifest.checksum =>
        {
            position.log_marks.clone()
        }
        Some(((resumption, _), manifest)) if record.has_had(&manifest.run_id) => {
            resumption.state.log_marks.clone()
        }
        _ => record.outset.clone().unwrap_or_default().log_marks,
    };
    let is_finished = resumed.is_some_and(|(resumption, _)| resumption.terms.is_finished);
    let (log_marks, were_complete) = run.runner.loggers.complete(saved_marks)?;
    let position = LogPosition { log_marks: log_marks.clone() };
    if !were_complete && !is_finished {
        record.resumed = manifest.map(|manifest| (manifest.checksum.clone(), position.clone()));
    }
    record.outset = (!is_own).then_some(position);
    if !is_finished {
        record.key = StoredKey::Current(Box::new(run.saving.keys.current.clone()));
    }
    store.begin()?;
    // What follows a finished fit in its logs is another stage's.
    if !is_finished {
        run.runner.loggers.rewind(log_marks)?;
    }
    if let Some((_, line)) = resumed {
        notify(line);
    }
    // Weights, and AdamW's two moments.
    let values: usize =
        Weights::listed(run.task).iter().map(|(_, weight)| weight.shape().num_elements()).sum();
    Ok(HostCopy::reserve(3 * size_of::<f32>() * values, &run.runner.device)?)
}
