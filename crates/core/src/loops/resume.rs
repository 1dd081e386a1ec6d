//! Finds out whether a fit goes on from a checkpoint, and tells the user.

use std::path::PathBuf;

use nilas_kernels::device::HostCopy;

use super::probe::{self, FitData};
use super::restore::{Resumption, Terms};
use super::run::{Run, Source};
use super::{identify, start};
use crate::base::notice::{notify, short_list};
use crate::persist::decision::{Decision, Place, StartingRun, decide, stop_holds};
use crate::persist::format_1::{Keys, StoredKey};
use crate::persist::job_status;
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
    /// The `version_N` folders, if this fit chooses among them. A runner's later fits stay in the folder
    /// of its first.
    versions: Option<LogDir>,
    /// The version that an earlier stage, such as `validate`, has made.
    unused_version: Option<PathBuf>,
    /// Why the run starts afresh, if it does so beside an unfinished one.
    notice: Option<String>,
}

fn search<'a, T: Task>(
    run: &'a Run<T>,
    opened: &'a Opened,
    keys: &'a Keys,
    starting: &'a StartingRun,
) -> Option<Search<'a>> {
    let options = &run.runner.options;
    let location = opened.versions.clone().or_else(|| run.runner.loggers.location());
    Some(Search {
        location: location.unwrap_or_else(|| LogDir::exactly(&options.default_root_dir)),
        checkpoint_dir: options.checkpoint_dir.as_deref(),
        resume: options.resume.as_ref()?,
        fit: run.runner.fits,
        keys,
        starting,
        warns: true,
        job: options.job_id.as_deref(),
        is_restart: options.is_restart,
        unused_version: opened.unused_version.as_deref(),
    })
}

/// Before `setup`: takes the run's folders, if it keeps checkpoints to resume from.
pub(super) fn open<T: Task>(run: &mut Run<T>, data: &mut FitData<T>) -> Result<Opened> {
    let mut opened = Opened::default();
    if run.runner.options.resume.is_none() {
        return Ok(opened);
    }
    run.saving.signals = Some(SignalListener::new()?);
    run.runner.fits += 1;
    let mirror = run.runner.options.mirror.clone();
    if run.context.rank() == 0 {
        let loggers = &run.runner.loggers;
        let is_versioned = |location: &LogDir| location.named_folder().is_none();
        opened.versions =
            loggers.given_location().filter(|given| is_versioned(given) && run.runner.fits == 1);
        opened.unused_version = loggers.location().and_then(|location| location.named_folder());
        if let Some(mirror) = &mirror {
            run.context.enter("the download of the run", false);
            mirror.open()?;
        }
        forget_first_batch_if_random(run, &opened, data.train)?;
    }
    forget_probe_if_random(run, &opened, data)?;
    if run.context.rank() > 0 {
        return Ok(opened);
    }
    take_folders(run, &mut opened)?;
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
    if let Some(candidate) = &opened.candidate {
        judge(run, candidate)?;
    }
    Ok(opened)
}

/// Whether a saved run is ruled out only by what the `lenient` keys leave out.
fn would_resume_only_with<T: Task>(run: &Run<T>, opened: &Opened, lenient: &Keys) -> bool {
    let starting = identify::starting_run(run);
    let would_resume = |keys: &Keys| {
        search(run, opened, keys, &starting)
            .is_some_and(|search| Search { warns: false, ..search }.would_resume())
    };
    would_resume(lenient) && !would_resume(&run.saving.keys)
}

/// Data that draws from no seed has another first batch each time, which mustn't keep its run from
/// resuming. A second look tells, and is taken only where it matters, since it opens a stream again.
fn forget_first_batch_if_random<T: Task>(
    run: &mut Run<T>,
    opened: &Opened,
    train: Source<T>,
) -> Result<()> {
    let mut keys = run.saving.keys.clone();
    let first = keys.current.first_batch.take();
    if first.is_some()
        && would_resume_only_with(run, opened, &keys)
        && identify::first_batch(run, train)? != first
    {
        run.saving.keys = keys;
    }
    Ok(())
}

/// The same for a step that draws from no seed. All ranks call it.
fn forget_probe_if_random<T: Task>(
    run: &mut Run<T>,
    opened: &Opened,
    data: &mut FitData<T>,
) -> Result<()> {
    /// A step that flips a coin may well give the same loss twice.
    const LOOKS: usize = 8;
    let ranks = run.context.run.ranks.clone();
    let mut keys = run.saving.keys.clone();
    let first = keys.current.latest_task_mut().probe.take();
    let matters =
        ranks.rank() == 0 && first.is_some() && would_resume_only_with(run, opened, &keys);
    if !ranks.gather("whether to try training_step again", matters)?[0] {
        return Ok(());
    }
    for _ in 0..LOOKS {
        let again = probe::probe(run, data)?;
        if again.zip(first.as_ref()).is_some_and(|(again, first)| again.differs_from(first)) {
            run.saving.keys = keys.clone();
        }
    }
    identify::reseed(run);
    Ok(())
}

fn take_folders<T: Task>(run: &mut Run<T>, opened: &mut Opened) -> Result<()> {
    let starting = identify::starting_run(run);
    let Some(search) = search(run, opened, &run.saving.keys, &starting) else { return Ok(()) };
    let Found { store, start, notice } = search.open()?;
    opened.notice = notice;
    opened.candidate = match start {
        Start::Afresh => None,
        Start::Own(place) => {
            Some(store.newest().map(|(path, checkpoint)| Candidate { path, checkpoint, place })?)
        }
        Start::Origin(path) => {
            Some(Candidate { checkpoint: Checkpoint::open(&path)?, path, place: Place::Checkpoint })
        }
    };
    if opened.versions.is_some()
        && run.runner.loggers.location() != Some(LogDir::exactly(&store.log_dir))
    {
        run.runner.loggers.forget_folders();
    }
    run.runner.loggers.use_folder(&store.log_dir);
    run.saving.writer.store = Some(store);
    Ok(())
}

/// How the run goes on from `candidate`, and what has changed since. An error if it can't.
fn judge<T: Task>(run: &Run<T>, candidate: &Candidate) -> Result<(Terms, Vec<String>)> {
    let Candidate { path, checkpoint, place } = candidate;
    let refusal = |error: Error| error.context(format!("can't resume from {}", path.display()));
    let key = LoopState::read(&checkpoint.manifest, "").map_err(refusal)?.key;
    let (mut saved, starting) =
        pair(&key, Some(&checkpoint.manifest), &run.saving.keys, &identify::starting_run(run));
    // The search has already passed over the versions whose jobs ended normally.
    saved.was_interrupted = true;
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
    data: &mut FitData<T>,
    mut opened: Opened,
) -> Result<Option<(Resumption, String)>> {
    if run.runner.options.resume.is_some() {
        forget_probe_if_random(run, &opened, data)?;
    }
    // What `setup` has done to the task may show that it is another version's run.
    let is_other = |found: &Candidate| found.place == Place::Version && judge(run, found).is_err();
    let must_move = opened.versions.is_some() && opened.candidate.as_ref().is_some_and(is_other);
    if must_move {
        run.runner.loggers.close()?;
        run.saving.writer.store = None;
        take_folders(run, &mut opened)?;
    }
    let Opened { candidate, versions, notice, .. } = opened;
    if let Some(notice) = notice {
        notify(notice.replace(['\n', '\r'], " "));
    }
    note_job(run, versions.is_some())?;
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
    if terms.is_finished {
        probe::note_skipped_fit(run.task);
    }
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

/// Has it recorded how this job ends, if rank 0 finds that the run `is_versioned`. All ranks call it.
fn note_job<T: Task>(run: &Run<T>, is_versioned: bool) -> Result<()> {
    let store = run.saving.writer.store.as_ref().filter(|_| is_versioned);
    if let Some(store) = store {
        job_status::mark(&store.folder)?;
    }
    let folder = store.map(|store| store.folder.clone().into_os_string());
    match run.context.run.ranks.gather("the folder of checkpoints", folder)?.swap_remove(0) {
        Some(folder) if run.context.rank() > 0 => job_status::follow(folder.as_ref()),
        _ => Ok(()),
    }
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
    record.job.clone_from(&run.runner.options.job_id);
    record.outset = (!is_own).then_some(position);
    if !is_finished {
        record.key = StoredKey::Current(Box::new(run.saving.keys.current.clone()));
    }
    store.begin()?;
    // What follows a finished fit in its logs is another stage's.
    if !is_finished {
        run.runner.loggers.rewind(log_marks)?;
    }
    // The copy must have this record before one that promises a checkpoint.
    if let Some(mirror) = &run.saving.writer.mirror {
        mirror.update()?;
    }
    if let Some((_, line)) = resumed {
        notify(line);
    }
    // There is room for the weights and for two states of each, which most optimizers need at most.
    let values: usize =
        Weights::listed(run.task).iter().map(|(_, weight)| weight.shape().num_elements()).sum();
    Ok(HostCopy::reserve(3 * size_of::<f32>() * values, &run.runner.device)?)
}
