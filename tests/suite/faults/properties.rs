//! What holds for any mixture of features.

use anyhow::ensure;
use nilas_tests::{Outcome, Result, Suite};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::experiment::{attempt, unbroken, weights};
use crate::support::{properties, relative_error};

pub fn register(suite: &mut Suite) {
    suite.test(any_mixture_of_features_and_stops_ends_as_the_unbroken_run);
    suite.test(one_changed_setting_never_gives_the_old_result_or_a_mix);
}

const FEATURES: [&str; 9] = [
    "norm=true",
    "average=0.5",
    "thaw=true",
    "counter=true",
    "noisy=true",
    "lora=true",
    ".save_frozen_weights=false",
    ".gradient_clip_val=0.5",
    ".val_check_interval=4",
];
const PRECISIONS: [&str; 5] = ["32-true", "16-mixed", "bf16-mixed", "bf16-true", "64-true"];
/// The number of ranks, and how they share the model.
const LAYOUTS: [(usize, &str); 6] = [
    (1, ""),
    (2, ""),
    (3, ".shard_optimizer=true"),
    (2, ".shard_parameters=true"),
    (3, ".shard_parameters=true"),
    (1, ".shard_parameters=true"),
];

/// How a run's first start ends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    Signal,
    Request,
    EarlyStopping,
    MaxTime,
    MaxSteps,
    MaxEpochs,
}

/// A run that is stopped, and then started again until it ends.
#[derive(Clone, Debug)]
struct Case {
    features: Vec<&'static str>,
    data: &'static str,
    precision: &'static str,
    steps: &'static str,
    optimizer: &'static str,
    schedule: &'static str,
    /// How the run is stopped, and at which step.
    stop: Option<(Stop, u64)>,
    /// They strike the later starts.
    faults: Vec<String>,
    /// The first start has the first of them. If the run `moves`, the later ones take turns.
    layouts: [(usize, &'static str); 3],
    moves: bool,
    is_named: bool,
    /// How often it logs and saves.
    intervals: String,
}

prop_compose! {
    fn case()(
        features in subsequence(&FEATURES[..], 0..=FEATURES.len()),
        data in select(&["stream=false", "stream=true", "corpus=corpus.txt"][..]),
        precision in select(&PRECISIONS[..]),
        steps in select(&["", "manual=true", ".accumulate_grad_batches=2"][..]),
        optimizer in select(&["adamw", "momentum", "adam"][..]),
        schedule in select(&["none", "one_cycle", "cosine", "closure", "plateau"][..]),
        stop in proptest::option::weighted(0.8, (select(&[
            Stop::Signal,
            Stop::Request,
            Stop::EarlyStopping,
            Stop::MaxTime,
            Stop::MaxSteps,
            Stop::MaxEpochs,
        ][..]), 1..8u64)),
        faults in proptest::collection::vec(fault(), 0..3),
        layouts in proptest::array::uniform3(select(&LAYOUTS[..])),
        (moves, is_named) in any::<(bool, bool)>(),
        (logs, saves) in (1..8u64, select(&[0, 3600][..])),
    ) -> Case {
        let intervals = format!(".log_every_n_steps={logs} .resume_interval={saves}");
        Case {
            features, data, precision, steps, optimizer, schedule, stop, faults, layouts, moves,
            is_named, intervals,
        }
        .without_conflicts()
    }
}

impl Case {
    /// Takes out what Nilas refuses, and what rightly gives another result.
    fn without_conflicts(mut self) -> Self {
        // The size of an update is settled by the first checkpoint.
        self.moves &= self.stop.is_some();
        if self.moves {
            // Each rank keeps statistics of its own batches.
            self.features.retain(|feature| *feature != "norm=true");
        } else {
            self.layouts = [self.layouts[0]; 3];
        }
        if self.shards_parameters() {
            self.optimizer = "adamw";
        }
        // A manual step is made for each of a rank's batches, and can't be sharded.
        if self.steps == "manual=true" && (self.moves || self.shards_parameters()) {
            self.steps = "";
        }
        if matches!(self.stop, Some((Stop::MaxSteps | Stop::MaxEpochs, _))) {
            // In a version, a longer run is a new one. And these schedules stretch with the run.
            self.is_named = true;
            if ["one_cycle", "cosine"].contains(&self.schedule) {
                self.schedule = "closure";
            }
        }
        self
    }

    fn shards_parameters(&self) -> bool {
        self.layouts.iter().any(|(_, sharing)| *sharing == ".shard_parameters=true")
    }

    fn samples(&self) -> usize {
        18 * self.layouts[0].0
    }

    /// The settings of the start with this number.
    fn spec(&self, start: usize) -> String {
        let Self { data, precision, steps, optimizer, schedule, .. } = self;
        let (ranks, sharing) = self.layouts[start % self.layouts.len()];
        // A stream has no length for a schedule to take.
        let length = if *data == "stream=false" { "" } else { ".max_steps=16 .max_epochs=9" };
        // Only large weights are sharded.
        let width = if self.shards_parameters() { 260 } else { 6 };
        format!(
            "{} {data} {length} .precision='{precision}' {steps} optimizer={optimizer} \
             schedule={schedule} ranks={ranks} {sharing} width={width} samples={} lr=0.005 peak=0.008",
            self.features.join(" "),
            self.samples(),
        )
    }

    /// The relative error that the weights may have. `None` means that no bit may differ.
    fn tolerance(&self) -> Option<f64> {
        match self.precision {
            // Other ranks add gradients in another order.
            "16-mixed" | "bf16-mixed" | "bf16-true" if self.moves => Some(1e-2),
            _ if self.moves => Some(1e-4),
            // Burn's optimizers come back in f32.
            "64-true" if self.optimizer != "adamw" => Some(1e-6),
            _ => None,
        }
    }

    /// Makes the first start, which must end as planned.
    fn start_and_stop(&self, folder: &str, (stop, step): (Stop, u64)) -> Result<()> {
        let cause = match stop {
            Stop::Signal => format!("fault=on_step_end:{step}:15"),
            Stop::Request => format!("stop_at={step}"),
            Stop::EarlyStopping => "impatient=true".to_owned(),
            Stop::MaxTime => format!(".max_time=0.1 fault=on_step_end:{step}:sleep110"),
            Stop::MaxSteps => format!(".max_steps={step}"),
            Stop::MaxEpochs => ".max_epochs=1".to_owned(),
        };
        // A version is taken up again only if its program has failed.
        let exit = if self.is_named { 0 } else { 2 };
        let spec = format!("{} {} {cause} exit={exit}", self.spec(0), self.intervals);
        let outcome = attempt(folder, &spec)?;
        let expected = if stop == Stop::Signal { 143 } else { exit };
        ensure!(outcome.status == expected, "{spec}: {outcome}");
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let root = tempfile::tempdir_in(".")?;
        let folder =
            format!("{}/run{}", root.path().display(), if self.is_named { "" } else { "/*" });
        let lines: String = (0..self.samples()).map(|index| format!("{index}\n")).collect();
        std::fs::write("corpus.txt", lines)?;
        if let Some(stop) = self.stop {
            self.start_and_stop(&folder, stop)?;
        }
        let mut result = String::new();
        for start in 1..=self.faults.len() + 1 {
            let spec = format!("{} {} {}", self.spec(start), self.intervals, self.faults.join(" "));
            let outcome = attempt(&folder, &spec)?;
            let has_resumed = outcome.stderr.contains("Resuming at step");
            ensure!(has_resumed || self.stop.is_none(), "{spec}: {outcome}");
            ensure!(outcome.status == 0 || start <= self.faults.len(), "{spec}: {outcome}");
            if outcome.status == 0 {
                result = outcome.stdout;
                break;
            }
        }
        let expected = unbroken(&self.spec(0))?;
        let error = relative_error(&weights(&result)?, &weights(&expected)?);
        let [steps, expected_steps] = [&result, &expected].map(|text| text.rsplit(' ').next());
        ensure!(steps == expected_steps, "it made {steps:?} steps, not {expected_steps:?}");
        let is_right = self.tolerance().map_or(result == expected, |tolerance| error <= tolerance);
        ensure!(is_right, "the result differs, and the weights are off by {error:e}");
        Ok(())
    }
}

fn fault() -> impl Strategy<Value = String> {
    let in_step = select(
        &[
            "on_train_batch_start",
            "on_after_backward",
            "on_before_optimizer_step",
            "on_train_batch_end",
            "on_step_end",
        ][..],
    );
    let between = select(
        &[
            "on_train_epoch_start",
            "on_validation_batch_end",
            "on_validation_end",
            "on_train_epoch_end",
        ][..],
    );
    let moment = prop_oneof![(in_step, 0..10u64), (between, select(&[3, 4, 6, 12][..]))];
    // SIGHUP, SIGKILL, SIGUSR1 and SIGTERM.
    (moment, select(&["1", "9", "10", "15", "panic"][..]))
        .prop_map(|((hook, step), action)| format!("fault={hook}:{step}:{action}"))
}

fn any_mixture_of_features_and_stops_ends_as_the_unbroken_run() -> Result<()> {
    let outcome = properties(80).run(&case(), |case| {
        case.check().map_err(|error| TestCaseError::fail(format!("{error:#}")))
    });
    outcome.map_err(|failure| anyhow::anyhow!("{failure}"))
}

/// A run's settings, and a change that makes it another experiment.
const CHANGES: [(&str, &str); 27] = [
    ("optimizer=sgd", "optimizer=adam"),
    ("optimizer=sgd", "optimizer=momentum"),
    ("optimizer=adam", "optimizer=adamw"),
    ("optimizer=adamw", "decay=0.1"),
    ("schedule=none", "lr=0.01"),
    ("schedule=one_cycle", "peak=0.02"),
    ("schedule=closure", "peak=0.02"),
    ("schedule=none", "schedule=cosine"),
    ("thaw=false", "frozen=true"),
    ("", "init=2"),
    ("", ".seed=2"),
    ("", "shuffle=false"),
    ("", "average=0.9"),
    ("", "augment=0.1"),
    ("", "gain=2"),
    ("", "scale=2"),
    ("", "late_scale=2"),
    ("", "offset=0.5"),
    ("", "batch=2"),
    ("", "samples=40"),
    ("norm=false", "norm=true"),
    ("", ".gradient_clip_val=0.01"),
    ("", ".limit_train_batches=5"),
    ("", ".accumulate_grad_batches=3"),
    ("stream=true schedule=none", "offset=0.5"),
    ("stream=true schedule=none", "batch=2"),
    ("stream=true schedule=none", "buffer=8"),
];

fn notices(outcome: &Outcome) -> Vec<&str> {
    let is_notice =
        |line: &&str| line.contains("Resuming at step") || line.contains("already finished");
    outcome.stderr.lines().filter(is_notice).collect()
}

fn check_change(base: &str, change: &str, is_named: bool, is_finished: bool) -> Result<()> {
    let root = tempfile::tempdir_in(".")?;
    let folder = format!("{}/run{}", root.path().display(), if is_named { "" } else { "/*" });
    let what = format!("{base} changed by {change}, in {folder}");
    let stop = if is_finished { "" } else { "fault=on_step_end:7:10 fault=on_step_end:8:9" };
    let first = attempt(&folder, &format!("{base} {stop}"))?;
    assert_eq!(
        first.status,
        if is_finished {
            0
        } else if base.contains("ranks") {
            1
        } else {
            137
        },
        "{what}: {first}"
    );

    let changed = attempt(&folder, &format!("{base} {change}"))?;
    assert_eq!(notices(&changed), [""; 0], "{what}");
    if is_named {
        changed.failed(2, &["holds another run"]);
    } else {
        assert_eq!(changed.succeeded().stdout, unbroken(&format!("{base} {change}"))?, "{what}");
    }

    // The first run is still there, and says so. A version that ended normally is trained anew.
    let again = attempt(&folder, base)?.succeeded();
    let told = notices(&again);
    assert_eq!(told.len(), usize::from(is_named || !is_finished), "{what}: {again}");
    for line in told {
        assert!(line.contains("To start afresh"), "{what}: {again}");
        assert_eq!(line.contains("already finished"), is_finished, "{what}: {again}");
    }
    assert_eq!(again.stdout, unbroken(base)?, "{what}");
    Ok(())
}

fn one_changed_setting_never_gives_the_old_result_or_a_mix() -> Result<()> {
    let mut runner = properties(1);
    for (settings, change) in CHANGES {
        for (is_named, is_finished) in [(false, false), (false, true), (true, false), (true, true)]
        {
            // LoRA freezes a layer by itself.
            let others = FEATURES.into_iter().filter(|feature| *feature != "lora=true");
            let all: Vec<_> = others.chain(["ranks=2", ".precision=16"]).collect();
            let features = subsequence(all, 0..4).new_tree(&mut runner).unwrap();
            let features = proptest::strategy::ValueTree::current(&features).join(" ");
            check_change(&format!("{features} {settings}"), change, is_named, is_finished)?;
        }
    }
    Ok(())
}
