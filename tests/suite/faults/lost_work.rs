//! Failures and signals, after which the run must be on disk.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nilas_core::{Context, Error, Logger, Metrics};
use nilas_data::StreamLoader;
use nilas_tests::{
    Need, Place, Result, Running, Suite, assert_fails, program, run, under, wait_until,
};

use super::experiment::{attempt, command, unbroken};
use super::walker::{Walker, crash_at, numbers, saving};
use crate::support::{quiet, variable};
use crate::toy::{script, watch};

pub fn register(suite: &mut Suite) {
    suite.test(a_signal_during_validation_is_answered_within_a_batch);
    suite.test(a_hangup_a_panic_or_a_missing_file_saves_first);
    suite.test(a_logger_that_fails_gets_its_rows_later);
    suite.test(a_log_that_could_not_be_marked_gets_each_row_once);
    suite.test(a_panic_reaches_on_exception_and_names_its_line);
    suite.test(an_error_keeps_its_source);
    suite.test_with(&[Need::Namespaces], a_full_log_disk_saves_first);
    suite.test(a_run_goes_on_without_standard_error);
    suite.test(catching_up_with_a_stream_is_progress);
    suite.program(read_a_slow_stream);
    suite.test(ranks_are_restarted_from_the_running_image);
}

fn assert_goes_on(folder: &str, spec: &str, step: u64) -> Result<()> {
    let outcome = attempt(folder, spec)?.succeeded();
    assert!(outcome.stderr.contains(&format!("Resuming at step {step} ")), "{outcome}");
    assert_eq!(outcome.stdout, unbroken(spec)?, "{folder}");
    Ok(())
}

fn a_signal_during_validation_is_answered_within_a_batch() -> Result<()> {
    for ranks in ["ranks=1", "ranks=2"] {
        // A validation that went on to its end would be killed there.
        let faults = "fault=on_validation_batch_end:6:15 fault=on_validation_epoch_end:6:9";
        attempt(ranks, &format!("{ranks} validation=40 {faults}"))?.failed(143, &["step 6"]);
        assert_goes_on(ranks, &format!("{ranks} validation=40"), 6)?;
    }
    Ok(())
}

fn a_hangup_a_panic_or_a_missing_file_saves_first() -> Result<()> {
    for ranks in [1, 2] {
        let spec = format!("ranks={ranks} shuffle=false norm=true");
        let missing = format!("missing={}", 4 * 3 * ranks);
        for (fault, status, words, step) in [
            ("fault=on_step_end:4:1", 129, "saved at step 4", 4),
            ("fault=on_train_batch_start:4:panic", 1, "on_train_batch_start", 4),
            ("fault=on_after_backward:4:panic", 1, "on_after_backward", 4),
            ("fault=on_before_optimizer_step:4:panic", 1, "on_before_optimizer_step", 4),
            ("fault=on_step_end:4:panic", 1, "on_step_end", 4),
            ("fault=on_validation_batch_end:6:panic", 1, "on_validation_batch_end", 6),
            ("fault=on_train_epoch_end:6:panic", 1, "on_train_epoch_end", 6),
            (&missing, 1, "absent.npy", 4),
        ] {
            let folder = format!("{ranks}-{fault}");
            let outcome = attempt(&folder, &format!("{spec} {fault}"))?;
            let is_told = outcome.stderr.contains(words)
                && outcome.stderr.contains(&format!("saved at step {step}"));
            assert!(outcome.status == status && is_told, "{fault}: {outcome}");
            assert_goes_on(&folder, &spec, step)?;
        }
    }
    Ok(())
}

/// Notes the steps of its rows, and fails at one.
struct Flaky(crate::toy::Notes<u64>, Option<u64>);

impl Logger for Flaky {
    fn log(&mut self, _: u64, step: u64, _: &Metrics) -> nilas_core::Result<()> {
        if Some(step) == self.1 {
            return Err(Error::failed("the server is down"));
        }
        self.0.borrow_mut().push(step);
        Ok(())
    }
}

fn a_logger_that_fails_gets_its_rows_later() -> Result<()> {
    let rows = crate::toy::Notes::default();
    let fit = |failure| -> nilas_core::Result<usize> {
        let builder = saving("run").resume_interval(Duration::from_secs(3600)).log_every_n_steps(1);
        let mut trainer = builder.max_epochs(1).logger(Flaky(rows.clone(), failure)).build()?;
        let mut task = Walker::new(trainer.device());
        trainer.fit(&mut task, &mut numbers(6), ())?;
        Ok(task.seen.len())
    };
    assert_fails(fit(Some(3)), &["the server is down", "saved at step 4"]);
    assert_eq!(fit(None)?, 2);
    assert_eq!(rows.take(), [0, 1, 2, 3, 4, 5]);
    Ok(())
}

fn a_log_that_could_not_be_marked_gets_each_row_once() -> Result<()> {
    let fit = |blocked_at: Option<u64>| {
        let block = script(move |hook, context, _: &mut Walker| {
            if hook == "on_step_end" && Some(context.progress().global_step) == blocked_at {
                std::fs::rename("run/metrics.csv", "aside").unwrap();
                std::fs::create_dir("run/metrics.csv").unwrap();
            }
        });
        let builder = saving("run").resume_interval(Duration::from_secs(3600)).log_every_n_steps(1);
        let mut trainer = builder.max_epochs(1).callback(block).build()?;
        trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(6), ())
    };
    for step in [3, 5] {
        assert_fails(fit(Some(step)), &["metrics.csv", &format!("saved at step {step}")]);
        std::fs::remove_dir("run/metrics.csv")?;
        std::fs::rename("aside", "run/metrics.csv")?;
    }
    // The run falls back to step 3, and the log has gone on since.
    std::fs::write("run/checkpoints/resume/000002.ckpt", "")?;
    fit(None)?;
    let rows = std::fs::read_to_string("run/metrics.csv")?;
    let steps: Vec<_> = rows.lines().filter_map(|row| row.rsplit(',').next()).collect();
    assert_eq!(steps, ["step", "0", "1", "2", "3", "4", "5"]);
    Ok(())
}

fn a_panic_reaches_on_exception_and_names_its_line() -> Result<()> {
    let (watcher, calls) =
        watch("on_exception", |context: &mut Context, _| context.progress().global_step);
    let mut trainer =
        quiet(Place::Cpu, 1).max_epochs(1).callback(crash_at(Some(2))).callback(watcher).build()?;
    let outcome = trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(4), ());
    assert_fails(outcome, &["a crash", "faults/walker.rs:"]);
    assert_eq!(calls.take(), [2]);
    Ok(())
}

fn an_error_keeps_its_source() -> Result<()> {
    let samples = nilas_data::from_fn(2, |_, _| Ok(std::fs::read("absent.npy")?.len() as f32));
    let mut trainer = saving("run").max_epochs(1).build()?;
    let outcome = trainer.fit(
        &mut Walker::new(trainer.device()),
        &mut nilas_data::DataLoader::new(samples),
        (),
    );
    let error = anyhow::Error::from(outcome.unwrap_err());
    let cause = error.chain().find_map(|cause| cause.downcast_ref::<std::io::Error>());
    assert_eq!(cause.map(std::io::Error::kind), Some(std::io::ErrorKind::NotFound), "{error}");
    Ok(())
}

fn a_full_log_disk_saves_first() -> Result<()> {
    // The rows fill the disk's last page at some step of the first epoch.
    let script = "mkdir logs && mount -t tmpfs -o size=1m tmpfs logs || exit 99
        \"$0\" & until [ -e logs.on_step_end:3:sleep500 ]; do sleep 0.01; done
        cat /dev/zero >logs/filler 2>/dev/null; wait $!; echo \"status $?\" >&2
        rm logs/filler; exec \"$0\"";
    let spec = "samples=3000 .max_epochs=1 .log_every_n_steps=1 .checkpoint_dir='elsewhere'";
    let mut launcher = Command::new("unshare");
    launcher.args(["--map-root-user", "--mount", "sh", "-c", script]);
    let inner = command("logs", &format!("{spec} fault=on_step_end:3:sleep500"));
    let outcome = run(&mut under(launcher, &inner))?.succeeded();
    let words = ["No space left", "The run is saved at step", "status 1", "Resuming at step"];
    assert!(words.iter().all(|word| outcome.stderr.contains(word)), "{outcome}");
    assert_eq!(outcome.stdout, unbroken(spec)?);
    Ok(())
}

fn a_run_goes_on_without_standard_error() -> Result<()> {
    // It warns of skipped updates, shows its progress and its model, and tells that it resumes.
    let spec = "diagnostics=true gain=1e4 .precision=16 .enable_progress_bar=true .enable_model_summary=true";
    let (reader, closed) = std::io::pipe()?;
    drop(reader);
    let full = std::fs::File::options().write(true).open("/dev/full")?;
    for (folder, stderr) in [("closed", Stdio::from(closed)), ("full", full.into())] {
        attempt(folder, &format!("{spec} fault=on_step_end:2:15"))?.failed(143, &["step 2"]);
        let output = command(folder, spec).stderr(stderr).output()?;
        assert!(output.status.success(), "{folder}: {}", output.status);
        assert!(String::from_utf8(output.stdout)?.ends_with(" 18"), "{folder}");
    }
    Ok(())
}

fn read_a_slow_stream() -> Result<()> {
    let builder = saving("run").devices(2).timeout(Duration::from_secs(2)).max_epochs(1);
    let mut trainer = builder.callback(crash_at(Some(variable("CRASH", 99)))).build()?;
    let slowly = |number| {
        std::thread::sleep(Duration::from_millis(100));
        Ok(number as f32)
    };
    let mut stream =
        StreamLoader::new(move |_| Ok((0..44).map(slowly))).timeout(Duration::from_secs(2));
    let report = trainer.fit(&mut Walker::new(trainer.device()), &mut stream, ())?;
    assert!(report.resumed_from.is_some() && report.progress.samples == 44);
    Ok(())
}

fn catching_up_with_a_stream_is_progress() -> Result<()> {
    let outcome = run(program(read_a_slow_stream).env("CRASH", "20"))?;
    assert!(outcome.stderr.contains("saved at step 20"), "{outcome}");
    run(&mut program(read_a_slow_stream))?.succeeded();
    Ok(())
}

fn ranks_are_restarted_from_the_running_image() -> Result<()> {
    let faults = "fault=on_step_end:7:sleep1000 fault=on_step_end:8:9";
    let own = command("run", &format!("ranks=2 .max_restarts=1 {faults}"));
    std::fs::copy(own.get_program(), "program")?;
    let mut copy = Command::new("./program");
    let job =
        Running::start(copy.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?)))))?;
    assert!(wait_until(Duration::from_secs(60), || std::fs::exists("run.on_step_end:7:sleep1000")
        .unwrap()));
    // As a linker does.
    std::fs::remove_file("program")?;
    std::fs::write("program", "#!/bin/sh\nexit 77\n")?;
    std::fs::set_permissions("program", std::fs::Permissions::from_mode(0o755))?;
    assert_eq!(job.finish()?.succeeded().stdout, unbroken("ranks=2")?);
    Ok(())
}
