//! What holds for any mixture of features.

use nilas_tests::{Outcome, Result, Suite};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::experiment::{attempt, unbroken};
use crate::support::properties;

pub fn register(suite: &mut Suite) {
    suite.test(breaks_saves_signals_and_logging_change_no_bit);
    suite.test(one_changed_setting_never_gives_the_old_result_or_a_mix);
}

const FEATURES: [&str; 9] = [
    "norm=true",
    "average=0.5",
    "thaw=true",
    "counter=true",
    "noisy=true",
    "ranks=2",
    ".precision=16",
    ".gradient_clip_val=0.5",
    ".val_check_interval=4",
];

fn features() -> impl Strategy<Value = String> {
    let steps = select(&["", "manual=true", ".accumulate_grad_batches=2"][..]);
    let optimizer = select(&["adamw", "momentum", "adam"][..]);
    let schedule = select(&["none", "one_cycle", "cosine", "closure", "plateau"][..]);
    (subsequence(&FEATURES[..], 0..=FEATURES.len()), any::<bool>(), steps, optimizer, schedule)
        .prop_map(|(features, stream, steps, optimizer, schedule)| {
            // A stream has no length for a schedule to take.
            let length = if stream { "stream=true .max_steps=16 .max_epochs=9" } else { "" };
            format!(
                "{} {length} {steps} optimizer={optimizer} schedule={schedule}",
                features.join(" ")
            )
        })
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

fn breaks_saves_signals_and_logging_change_no_bit() -> Result<()> {
    let faults = proptest::collection::vec(fault(), 0..4);
    let cases = (features(), faults, 1..8u64, select(&[0, 3600][..]));
    let outcome = properties(120).run(&cases, |(features, faults, log_interval, save_interval)| {
        let folder = tempfile::tempdir_in(".")?;
        let folder = format!("{}/run", folder.path().display());
        let spec = format!(
            "{features} {} .log_every_n_steps={log_interval} .resume_interval={save_interval}",
            faults.join(" ")
        );
        let mut outcome = attempt(&folder, &spec).unwrap();
        for _ in &faults {
            if outcome.status != 0 {
                outcome = attempt(&folder, &spec).unwrap();
            }
        }
        prop_assert_eq!(&outcome.stdout, &unbroken(&features).unwrap(), "{}", outcome);
        Ok(())
    });
    outcome.map_err(|failure| anyhow::anyhow!("{failure}"))
}

/// A run's settings, and a change that makes it another experiment.
const CHANGES: [(&str, &str); 25] = [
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

    // The first run is still there, and says so.
    let again = attempt(&folder, base)?.succeeded();
    let told = notices(&again);
    assert!(told.len() == 1 && told[0].contains("To start afresh"), "{what}: {again}");
    assert_eq!(told[0].contains("already finished"), is_finished, "{what}: {again}");
    assert_eq!(again.stdout, unbroken(base)?, "{what}");
    Ok(())
}

fn one_changed_setting_never_gives_the_old_result_or_a_mix() -> Result<()> {
    let mut runner = properties(1);
    for (settings, change) in CHANGES {
        for (is_named, is_finished) in [(false, false), (false, true), (true, false), (true, true)]
        {
            let features = subsequence(&FEATURES[..], 0..4).new_tree(&mut runner).unwrap();
            let features = proptest::strategy::ValueTree::current(&features).join(" ");
            check_change(&format!("{features} {settings}"), change, is_named, is_finished)?;
        }
    }
    Ok(())
}
