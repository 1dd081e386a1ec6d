use serde_json::json;

use super::*;
use crate::persist::key::{Program, TRAINING_DATA};
use crate::persist::loss_probe::LossProbe;

/// A run of 10 steps, whose job was interrupted at step 5 or after its end, and the same run starting again.
fn runs(has_ended: bool) -> (SavedRun, StartingRun) {
    let mut key =
        RunKey { program: Some(Program { executable: 1, arguments: 1 }), ..RunKey::default() };
    key.first_batch = Some(1);
    key.contents = Some(1);
    key.validation_contents = vec![Some(1)];
    key.task.probe = probe(1, 0.5);
    key.per_rank.insert("accumulate_grad_batches".into(), [json!(2), json!(4)]);
    let position = Position { steps: if has_ended { 10 } else { 5 }, ..Position::default() };
    let limits = Limits { max_steps: Some(10), ..Limits::default() };
    let saved =
        SavedRun { key: key.clone(), position, has_ended, was_interrupted: true, stop: None };
    (saved, StartingRun { key, limits, ..StartingRun::default() })
}

fn probe(conditions: u64, loss: f64) -> Option<LossProbe> {
    let results = [("the start".to_owned(), vec![loss])].into();
    Some(LossProbe { conditions, tolerance: 1e-4, results })
}

fn set_max_steps(run: &mut StartingRun, steps: u64) {
    run.limits.max_steps = Some(steps);
    run.key.length.insert("max_steps", steps);
}

fn set_accumulation(run: &mut StartingRun, each: u64, all: u64) {
    run.key.per_rank.insert("accumulate_grad_batches".into(), [json!(each), json!(all)]);
}

fn letter(decision: Decision) -> char {
    match decision {
        Decision::Fresh(_) => 'N',
        Decision::Resume(_) => 'R',
        Decision::Finished(_) => 'F',
        Decision::Refuse(_) => 'E',
    }
}

/// Each row has the decisions for a version, a folder and a checkpoint: first of an unfinished run,
/// then of a finished one. N is a new version, R resumes, F is finished, and E is an error.
#[test]
fn each_change_has_its_decision_in_each_place() {
    type Change = fn(&mut StartingRun);
    let table: [(&str, Change, &str); 24] = [
        ("nothing", |_| {}, "RRR FFF"),
        ("seed", |run| run.key.data.insert("the seed", 1), "NEE NEE"),
        ("shape", |run| run.key.task.shapes.insert("x", 1), "NEE NEE"),
        ("first batch", |run| run.key.first_batch = Some(2), "NER NEE"),
        ("identity", |run| run.key.data.insert(TRAINING_DATA, "other"), "NER NEE"),
        ("contents", |run| run.key.contents = Some(2), "NER NEE"),
        ("unknown contents", |run| run.key.contents = None, "RRR FFF"),
        ("validation", |run| run.key.validation_contents = vec![Some(2)], "NRR NEF"),
        ("loss", |run| run.key.task.probe = probe(1, 0.501), "NER NEE"),
        ("rounded loss", |run| run.key.task.probe = probe(1, 0.50001), "RRR FFF"),
        ("another device's loss", |run| run.key.task.probe = probe(2, 0.6), "RRR FFF"),
        ("unknown loss", |run| run.key.task.probe = None, "RRR FFF"),
        ("random batches", |run| run.key.first_batch = None, "RRR FFF"),
        ("optimizer", |run| run.key.task.optimizers.insert("lr", 0.1), "NER NEE"),
        ("frozen", |run| run.key.task.frozen.insert("x", true), "NER NEE"),
        ("clipping", |run| run.key.method.insert("clip", 1), "NER NEE"),
        ("accumulation", |run| set_accumulation(run, 3, 6), "NER NEE"),
        ("half the ranks", |run| set_accumulation(run, 4, 4), "RRR FFF"),
        ("longer", |run| set_max_steps(run, 20), "NRR NRR"),
        ("shorter", |run| set_max_steps(run, 3), "NER NEF"),
        ("precision", |run| run.key.adjustable.insert("precision", 16), "NRR NEF"),
        ("patience", |run| run.key.monitoring.insert("patience", 9), "RRR NEF"),
        (
            "program",
            |run| run.key.program = Some(Program { executable: 2, arguments: 1 }),
            "RRR FFF",
        ),
        ("second fit", |run| run.key.repetition = 1, "NRR NFF"),
    ];
    for (name, change, expected) in table {
        let row = [false, true].map(|has_ended| {
            let (saved, mut starting) = runs(has_ended);
            change(&mut starting);
            let places = [Place::Version, Place::Folder, Place::Checkpoint];
            String::from_iter(places.map(|place| letter(decide(&saved, &starting, place))))
        });
        assert_eq!(row.join(" "), expected, "{name}");
    }
}

#[test]
fn a_version_whose_job_ended_normally_is_reused_only_if_it_is_unfinished() {
    for (has_ended, expected) in [(false, "RRR"), (true, "NFF")] {
        let (mut saved, starting) = runs(has_ended);
        saved.was_interrupted = false;
        let places = [Place::Version, Place::Folder, Place::Checkpoint];
        let row = places.map(|place| letter(decide(&saved, &starting, place)));
        assert_eq!(String::from_iter(row), expected);
    }
}

#[test]
fn a_stop_holds_only_while_its_callback_is_as_it_was() {
    let patience = |checks: u32| Some(json!({ "patience": checks }));
    for (by, callbacks, expected) in [
        (patience(3), vec![None, patience(3)], 'F'),
        (patience(3), vec![None, patience(9)], 'R'),
        (patience(3), vec![None], 'R'),
        (None, vec![None, None], 'F'),
        (None, vec![None], 'R'),
    ] {
        let (mut saved, starting) = runs(false);
        saved.has_ended = true;
        saved.stop = Some(Stop { reason: String::new(), by, callbacks: 2 });
        assert_eq!(
            letter(decide(&saved, &StartingRun { callbacks, ..starting }, Place::Version)),
            expected
        );
    }
}
