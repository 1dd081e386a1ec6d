//! Runs that are broken off and started again.

use std::process::Command;

use nilas_tests::{Need, Outcome, Result, Suite, python, run};

use crate::logs::file_names;
use crate::resumable::command;
use crate::support::assert_close;

pub fn register(suite: &mut Suite) {
    suite.test(a_run_killed_or_stopped_at_any_step_ends_as_the_unbroken_one);
    suite.test(so_do_two_ranks_with_burns_optimizer);
    suite.test(no_skipped_sample_is_read);
    suite.test(four_ranks_resume_on_two_with_the_same_updates);
    suite.test(a_finished_run_does_nothing_and_says_so);
    suite.test(the_newest_version_with_the_same_settings_goes_on);
    suite.test(a_named_checkpoint_starts_another_folder);
    suite.test_with(&[Need::Python], tensorboard_sees_each_step_once);
    suite.test_with(&[Need::Python], so_does_one_that_is_running);
    suite.test_with(&[Need::Gpu], a_gpus_run_resumes_on_a_gpu_and_on_the_cpu);
    suite.test(a_checkpoint_of_each_format_resumes);
}

const EVERY_STEP: &str = "resume_interval = 0";
/// The first batch, of 3 samples, is hashed, and then tried at two positions before and after `setup`.
const READ_AT_EACH_START: usize = 5 * 3;

/// The weights, the logs and the names of the best checkpoints.
pub fn results(folder: &str, outcome: Outcome) -> Result<Vec<String>> {
    let read = |name| std::fs::read_to_string(format!("{folder}/{name}"));
    let page = read("report.html")?;
    let curves = page[page.find("<main>").unwrap()..].to_owned();
    let names = file_names(&format!("{folder}/checkpoints"))?.join(" ");
    Ok(vec![
        outcome.succeeded().stdout,
        read("metrics.csv")?,
        read("metrics.jsonl")?,
        curves,
        names,
    ])
}

fn weights(outcome: Outcome) -> Result<Vec<f32>> {
    Ok(serde_json::from_str(&outcome.succeeded().stdout)?)
}

fn resume_from_every_step(settings: &str, variables: &[(&str, &str)], rank: usize) -> Result<()> {
    let command = |folder: &str, fault: &str| {
        let mut command = command(folder, settings);
        command.envs(variables.iter().copied()).env("FAULTS", fault);
        command
    };
    let expected = results("unbroken", run(&mut command("unbroken", ""))?)?;
    let steps: u64 = expected[1]
        .trim_end()
        .rsplit('\n')
        .next()
        .unwrap()
        .split(',')
        .rev()
        .nth(2)
        .unwrap()
        .parse()?;
    assert!((8..30).contains(&steps), "it should stop early, not at step {steps}");
    for (step, signal) in (0..=steps).flat_map(|step| [(step, 9), (step, 15)]) {
        let folder = format!("{step}-{signal}");
        let fault = format!("{step}:{rank}:{signal}");
        let broken = run(&mut command(&folder, &fault))?;
        assert_eq!(
            broken.status,
            if signal == 15 || rank == 0 { 128 + signal } else { 1 },
            "{fault}: {broken}"
        );
        let resumed = run(&mut command(&folder, &fault))?;
        assert!(
            signal == 9 || resumed.stderr.contains(&format!("Resuming at step {} ", step + 1)),
            "{resumed}"
        );
        for (found, expected) in results(&folder, resumed)?.iter().zip(&expected) {
            assert_eq!(found, expected, "after {fault}");
        }
    }
    Ok(())
}

fn a_run_killed_or_stopped_at_any_step_ends_as_the_unbroken_one() -> Result<()> {
    resume_from_every_step("", &[], 0)
}

fn so_do_two_ranks_with_burns_optimizer() -> Result<()> {
    let variables = [("RANKS", "2"), ("BURN", "true"), ("SAMPLES", "60"), ("WORKERS", "2")];
    resume_from_every_step(EVERY_STEP, &variables, 1)
}

fn no_skipped_sample_is_read() -> Result<()> {
    let reads = |outcome: Outcome| outcome.stderr.matches('<').count();
    let read = || run(command("run", "max_epochs = 1").env("FAULTS", "2:0:15")).map(reads);
    assert_eq!((read()?, read()?), (READ_AT_EACH_START + 18, READ_AT_EACH_START + 12));
    Ok(())
}

fn four_ranks_resume_on_two_with_the_same_updates() -> Result<()> {
    let settings = "precision = 32\naccumulate_grad_batches = 1\nlimit_train_batches = 5";
    let on = |folder, ranks, fault| {
        run(command(folder, settings).envs([
            ("RANKS", ranks),
            ("FAULTS", fault),
            ("SAMPLES", "90"),
            ("PLAIN", "true"),
        ]))
    };
    let indices = |folder| -> Result<Vec<serde_json::Value>> {
        let rows = std::fs::read_to_string(format!("{folder}/metrics.jsonl"))?;
        let rows = rows.lines().map(|row| serde_json::from_str::<serde_json::Value>(row).unwrap());
        Ok(rows
            .map(|row| serde_json::json!([row["epoch"], row["step"], row["indices"], row["lr"]]))
            .collect())
    };
    let expected = weights(on("unbroken", "4", "")?)?;
    on("run", "4", "1:3:15")?.failed(143, &["saved at step 2"]);
    on("run", "3", "7:0:15")?.failed(143, &["saved at step 8"]);
    assert_close("the weights", &weights(on("run", "2", "")?)?, &expected, 1e-4);
    assert_eq!(indices("run")?, indices("unbroken")?);
    Ok(())
}

fn a_finished_run_does_nothing_and_says_so() -> Result<()> {
    let first = results("run", run(&mut command("run", "max_epochs = 1"))?)?;
    let again = run(&mut command("run", "max_epochs = 1"))?;
    assert!(
        again.stderr.contains("already finished, at step 5")
            && again.stderr.matches('<').count() == READ_AT_EACH_START,
        "{again}"
    );
    assert_eq!(results("run", again)?, first);
    // With a higher limit it goes on.
    let longer = results("run", run(&mut command("run", ""))?)?;
    assert_eq!(longer, results("unbroken", run(&mut command("unbroken", ""))?)?);
    assert_eq!(file_names("run/checkpoints/resume")?.len(), 3, "the lock, and two checkpoints");
    Ok(())
}

fn the_newest_version_with_the_same_settings_goes_on() -> Result<()> {
    // A fault leaves its mark in there.
    std::fs::create_dir("logs")?;
    let versions_after = |command: &mut Command| -> Result<usize> {
        run(command)?;
        Ok(file_names("logs/lightning_logs")?.len())
    };
    assert_eq!(versions_after(command("logs/*", "").env("FAULTS", "").env("WIDTH", "3"))?, 1);
    assert_eq!(versions_after(command("logs/*", "").env("FAULTS", "4:0:15"))?, 2);
    assert_eq!(versions_after(&mut command("logs/*", "max_epochs = 1"))?, 3);
    let again = run(command("logs/*", "").env("WORKERS", "2"))?;
    assert!(again.stderr.contains("version_1/checkpoints/resume"), "{again}");
    assert_eq!(versions_after(&mut command("logs/*", "resume = 'never'"))?, 4);
    Ok(())
}

fn a_named_checkpoint_starts_another_folder() -> Result<()> {
    run(command("first", "").env("FAULTS", "4:0:15"))?.failed(143, &["step 5"]);
    let newest = file_names("first/checkpoints/resume")?.pop().unwrap();
    let settings = format!("resume = 'first/checkpoints/resume/{newest}'");
    run(command("second", &settings).env("FAULTS", "7:0:15"))?.failed(143, &["step 8"]);
    let outcome = run(&mut command("second", &settings))?;
    assert!(outcome.stderr.contains("Resuming at step 8 from second/"), "{outcome}");
    assert_eq!(weights(outcome)?, weights(run(&mut command("unbroken", ""))?)?);
    run(&mut command("third", "resume = 'absent.ckpt'"))?.failed(2, &["absent.ckpt"]);
    Ok(())
}

fn tensorboard_sees_each_step_once() -> Result<()> {
    for fault in ["0:0:9", "3:0:9", "8:0:9", ""] {
        run(command("run", "").env("FAULTS", fault))?;
    }
    let script = "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator as Events\n\
                  print([event.step for event in Events('run').Reload().Scalars('loss_step')])";
    let steps: Vec<usize> = serde_json::from_str(&python(script, &[])?)?;
    assert!(steps.len() > 8 && steps.iter().copied().eq(0..steps.len()), "{steps:?}");
    Ok(())
}

fn so_does_one_that_is_running() -> Result<()> {
    run(command("run", "").env("FAULTS", "8:0:9"))?;
    run(Command::new("cp").args(["-R", "run", "before"]))?.succeeded();
    run(&mut command("run", ""))?.succeeded();
    // It has read the first start's file as that was, and then finds the second's.
    let script = "
import glob, shutil
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
events = EventAccumulator('before', tensor_size_guidance={'scalars': 0}).Reload()
shutil.copy(max(glob.glob('run/events.*')), 'before')
print([event.step for event in events.Reload().Tensors('loss_step')])";
    let steps: Vec<usize> = serde_json::from_str(&python(script, &[])?)?;
    assert!(steps.len() > 8 && steps.iter().copied().eq(0..steps.len()), "{steps:?}");
    Ok(())
}

/// A GPU's sums aren't in one order, and Burn draws other numbers on it than on the CPU.
fn a_gpus_run_resumes_on_a_gpu_and_on_the_cpu() -> Result<()> {
    let on = |folder, gpu: bool, fault| {
        let variables = [("FAULTS", fault), ("PLAIN", "true"), ("RANKS", "2"), ("SAMPLES", "60")];
        run(command(folder, "").envs(variables).env("ON_GPU", gpu.to_string()))
    };
    let expected = weights(on("unbroken", true, "")?)?;
    on("run", true, "2:1:15")?.failed(143, &["step 3"]);
    on("run", true, "6:0:15")?.failed(143, &["step 7"]);
    run(Command::new("cp").args(["-R", "run", "moved"]))?.succeeded();
    assert_close("the weights on the GPU", &weights(on("run", true, "")?)?, &expected, 1e-3);
    assert_close("the weights on the CPU", &weights(on("moved", false, "")?)?, &expected, 1e-2);
    Ok(())
}

/// These files are never to be made again: every release must go on from them.
fn a_checkpoint_of_each_format_resumes() -> Result<()> {
    for version in ["1", "2"] {
        let stored = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("formats").join(version);
        std::fs::create_dir_all(format!("{version}/checkpoints/resume"))?;
        for (name, place) in [
            ("step-7.ckpt", "checkpoints/resume/000001.ckpt"),
            ("run.json", "run.json"),
            ("metrics.csv", "metrics.csv"),
        ] {
            std::fs::copy(stored.join(name), format!("{version}/{place}"))?;
        }
        let rows = std::fs::read_to_string(stored.join("metrics.csv"))?;
        let outcome = run(command(version, "").env("PLAIN", "true"))?;
        assert!(outcome.stderr.contains("Resuming at step 7 "), "{outcome}");
        let continued = std::fs::read_to_string(format!("{version}/metrics.csv"))?;
        assert!(continued.starts_with(&rows) && continued.len() > rows.len(), "{continued}");
        let expected: Vec<f32> =
            serde_json::from_slice(&std::fs::read(stored.join("final-weights.json"))?)?;
        assert_close("the weights", &weights(outcome)?, &expected, 1e-3);
    }
    Ok(())
}
