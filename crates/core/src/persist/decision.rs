//! Whether a saved run is the one that is starting. It reads no file and asks no clock.

use std::time::Duration;

use serde_json::Value;

use super::key::{PRECISION, RunKey};
use super::loop_state::Stop;
use super::starting_weights::Likeness;

/// How the user has pointed at the saved run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    /// Not at all: it is in one of the `version_N` folders.
    Version,
    /// By naming its folder.
    Folder,
    /// By naming one of its checkpoints.
    Checkpoint,
}

/// When a fit ends.
#[derive(Clone, Debug, Default)]
pub(crate) struct Limits {
    pub max_epochs: Option<u64>,
    pub max_steps: Option<u64>,
    pub max_time: Option<Duration>,
    pub min_epochs: u64,
    pub min_steps: u64,
}

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    /// Whole epochs.
    pub epochs: u64,
    pub steps: u64,
    pub elapsed: Duration,
}

impl Limits {
    pub fn is_late(&self, at: Position) -> bool {
        self.max_time.is_some_and(|limit| at.elapsed >= limit)
    }

    /// Whether no further step is made.
    pub fn are_reached(&self, at: Position, is_asked_to_stop: bool) -> bool {
        let may_stop = at.epochs >= self.min_epochs && at.steps >= self.min_steps;
        (may_stop && (is_asked_to_stop || self.is_late(at)))
            || self.max_steps.is_some_and(|most| at.steps >= most)
            || self.max_epochs.is_some_and(|most| at.epochs >= most)
    }

    fn are_exceeded(&self, at: Position) -> bool {
        self.max_steps.is_some_and(|most| at.steps > most)
            || self.max_epochs.is_some_and(|most| at.epochs > most)
    }
}

/// A run on disk.
#[derive(Clone, Default)]
pub(crate) struct SavedRun {
    pub key: RunKey,
    pub position: Position,
    /// Whether it came to its end.
    pub has_ended: bool,
    pub stop: Option<Stop>,
    /// Whether its job was interrupted, be it during this fit or after it.
    pub was_interrupted: bool,
}

impl SavedRun {
    /// Whether it came to its end, and its job has no more need of it.
    pub fn is_closed(&self) -> bool {
        self.has_ended && !self.was_interrupted
    }
}

/// The run that is starting.
#[derive(Clone, Default)]
pub(crate) struct StartingRun {
    pub key: RunKey,
    pub limits: Limits,
    /// For each callback, its settings if they say when it stops a run.
    pub callbacks: Vec<Option<Value>>,
    /// Whether `setup` has been called, so that the key has what it changed.
    pub is_set_up: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Decision {
    /// It is another run, and this one starts in a new version. With the differences.
    Fresh(Vec<String>),
    /// It goes on. With what has changed all the same.
    Resume(Vec<String>),
    /// It is this run, and nothing is left to do. With what has changed all the same.
    Finished(Vec<String>),
    /// It is another run, in a place that the user named. With the differences.
    Refuse(Vec<String>),
}

pub(crate) const PROGRAM_CHANGED: &str = "the program or its arguments have changed";
pub(crate) const ENDED_NORMALLY: &str = "it has finished, and its job wasn't interrupted";
pub(crate) const LOSS_CHANGED: &str = "training_step gives another loss for the same batch and \
    weights, so its code or something that it reads has changed";

/// Whether the saved request to stop still holds: not if whoever made it is gone or has changed.
pub(crate) fn stop_holds(saved: &SavedRun, starting: &StartingRun) -> bool {
    match &saved.stop {
        None => false,
        Some(Stop { by: by @ Some(_), .. }) => starting.callbacks.contains(by),
        Some(Stop { by: None, callbacks, .. }) => {
            starting.callbacks.len() >= *callbacks
                && saved.key.length == starting.key.length
                && saved.key.program.is_none_or(|was| Some(was) == starting.key.program)
        }
    }
}

pub(crate) fn decide(saved: &SavedRun, starting: &StartingRun, place: Place) -> Decision {
    let was = &saved.key;
    let now = &starting.key;
    let [task_was, task_now] =
        [was, now].map(|key| if starting.is_set_up { key.latest_task() } else { &key.task });
    let is_done =
        saved.has_ended && starting.limits.are_reached(saved.position, stop_holds(saved, starting));
    // A named checkpoint may be trained on in another way. With nothing left to train, it would be
    // passed off as the result of that way.
    let allows_changes = place == Place::Checkpoint && !is_done;

    // The differences that rule the saved run out, and those that are only told.
    let mut bars = now.sampling_changes_since(was);
    let mut notes = Vec::new();
    bars.extend(task_now.shapes.changes_since(&task_was.shapes));
    let mut sort = |changes: Vec<String>, rules_out: bool| {
        if rules_out { &mut bars } else { &mut notes }.extend(changes);
    };

    let mut method = Vec::from_iter(now.data_change_since(was));
    method.extend(task_now.method_changes_since(task_was));
    method.extend(now.method.changes_since(&was.method));
    method.extend(now.per_rank_changes_since(was));
    // Any of those may be why the loss differs, and says more.
    if method.is_empty() && task_now.has_other_loss_than(task_was) {
        method.push(LOSS_CHANGED.into());
    }
    sort(method, !allows_changes);

    let [precision_was, precision_now] = [was, now].map(|key| key.adjustable.0.get(PRECISION));
    // Keys of revision 0 hashed sharded weights before bf16-true had rounded them.
    let was_unrounded = was.revision == 0 && was.drawn_on.ends_with("bf16-true");
    let is_rounded_anew = precision_was != precision_now || was_unrounded;
    match task_now.weights.compare(&task_was.weights, is_rounded_anew) {
        // A named checkpoint replaces the starting weights, whatever they are.
        _ if place == Place::Checkpoint => {}
        Likeness::Same => {}
        Likeness::AnotherDraw(_) if was.drawn_on != now.drawn_on || was_unrounded => {}
        Likeness::AnotherDraw(path)
            if !now.is_seeded
                && was.arguments() == now.arguments()
                && !(is_done && place == Place::Folder) =>
        {
            let note =
                format!("{path} starts from another random draw, since the program sets no seed");
            sort(vec![note], false);
        }
        Likeness::AnotherDraw(path) | Likeness::Different(path) => {
            sort(vec![format!("{path} starts from other values")], true)
        }
    }

    let is_past = starting.limits.are_exceeded(saved.position) && place != Place::Checkpoint;
    sort(now.length.changes_since(&was.length), place == Place::Version || is_past);
    let is_final = is_done && place != Place::Checkpoint;
    sort(now.adjustable_changes_since(was), place == Place::Version || is_final);
    sort(now.monitoring.changes_since(&was.monitoring), is_final);
    if place == Place::Version && was.repetition != now.repetition {
        sort(vec!["it is another of the program's fits".into()], true);
    }
    if place == Place::Version && saved.is_closed() {
        sort(vec![ENDED_NORMALLY.into()], true);
    }
    if was.program.is_none() || was.program != now.program {
        sort(vec![PROGRAM_CHANGED.into()], false);
    }

    match place {
        _ if bars.is_empty() && is_done => Decision::Finished(notes),
        _ if bars.is_empty() => Decision::Resume(notes),
        Place::Version => Decision::Fresh(bars),
        Place::Folder | Place::Checkpoint => Decision::Refuse(bars),
    }
}

#[cfg(test)]
mod tests;
