//! State that must come back when a run resumes.

use burn::module::Module;
use nilas_core::*;
use nilas_tests::{Place, Result, Suite, assert_fails};
use serde_json::{Value, json};

use super::experiment::{attempt, unbroken, weights};
use super::walker::{Walker, crash_at, numbers, saving, scalar};
use crate::logs::file_names;
use crate::support::quiet;
use crate::toy::script;

pub fn register(suite: &mut Suite) {
    suite.test(a_start_hook_never_overwrites_restored_state);
    suite.test(integer_and_boolean_weights_are_saved_and_loaded);
    suite.test(integer_and_boolean_weights_are_broadcast);
    suite.test(a_run_stopped_within_an_epoch_goes_on_within_it);
    suite.test(an_average_of_batch_statistics_is_the_same_whatever_comes_between);
    suite.test(an_epoch_hook_draws_alike_and_what_it_would_lose_is_told);
    suite.test(what_an_epoch_hook_sets_holds_for_the_rest_of_a_resumed_epoch);
    suite.test(state_that_cannot_come_back_is_refused_before_step_0);
    suite.test(a_run_resumes_in_another_precision);
    suite.test(a_stopped_run_goes_on_once_the_reason_is_gone);
    suite.test(a_run_touches_only_files_that_it_wrote);
    suite.test(a_file_that_a_killed_start_saved_at_the_resumed_step_is_replaced);
}

fn a_start_hook_never_overwrites_restored_state() -> Result<()> {
    for (start, precision) in
        [("setup", "32"), ("setup", "bf16"), ("on_fit_start", "32"), ("on_train_start", "bf16")]
    {
        let folder = format!("{start}-{precision}");
        let fit = |crash| -> nilas_core::Result<[f32; 2]> {
            let pretrained = script(move |hook, context, task: &mut Walker| {
                if hook == start {
                    task.first = task.first.clone().map(|_| scalar(10.0, context.device()).val());
                    task.second = task.second.clone().freeze();
                } else if hook == "on_train_epoch_start" && context.progress().epoch == 1 {
                    task.second = task.second.clone().unfreeze();
                }
            });
            let mut trainer = saving(&folder)
                .precision(precision.parse()?)
                .max_epochs(2)
                .callback(pretrained)
                .callback(crash_at(crash))
                .build()?;
            let mut task = Walker::new(trainer.device());
            trainer.fit(&mut task, &mut numbers(4), ())?;
            Ok(task.weights())
        };
        assert_fails(fit(Some(5)), &["a crash"]);
        assert_eq!(fit(None)?, [2.0, -4.0], "after {start}");
        assert_eq!(fit(None)?, [2.0, -4.0], "finished, after {start}");
    }
    Ok(())
}

fn discrete(task: &Walker) -> (i64, bool) {
    (task.count.val().into_scalar(), task.is_odd.val().int().into_scalar::<i64>() == 1)
}

fn integer_and_boolean_weights_are_saved_and_loaded() -> Result<()> {
    let fit = |crash| -> nilas_core::Result<_> {
        let mut trainer = saving("run").max_epochs(2).callback(crash_at(crash)).build()?;
        let mut task = Walker::new(trainer.device());
        let report = trainer.fit(&mut task, &mut numbers(4), ())?;
        Ok((task, report.best_model_path.unwrap()))
    };
    assert_fails(fit(Some(5)), &["a crash"]);
    let (task, last) = fit(None)?;
    assert_eq!(discrete(&task), (8, false));
    let mut loaded = Walker::new(&task.first.val().device());
    Checkpoint::read(last)?.load_weights(&mut loaded)?;
    assert_eq!(discrete(&loaded), (8, false));
    Ok(())
}

fn integer_and_boolean_weights_are_broadcast() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 2).max_epochs(1).build()?;
    let mut task = Walker::new(trainer.device());
    if trainer.rank() == 0 {
        // No `f32` holds this.
        task.count = task.count.map(|count| count + 16_777_217);
        task.is_odd = task.is_odd.map(|is_odd| is_odd.bool_not());
    }
    trainer.fit(&mut task, &mut numbers(4), ())?;
    assert_eq!(discrete(&task), (16_777_219, true));
    Ok(())
}

fn a_run_stopped_within_an_epoch_goes_on_within_it() -> Result<()> {
    for cause in ["max_steps", "a request"] {
        let seen = |is_first: bool| -> Result<Vec<f32>> {
            let mut builder =
                saving(cause).max_steps(if is_first && cause == "max_steps" { 4 } else { 8 });
            if is_first {
                builder = builder.callback(script(move |hook, context, _: &mut Walker| {
                    if hook == "on_step_end"
                        && context.progress().global_step == 4
                        && cause != "max_steps"
                    {
                        context.request_stop("enough");
                    }
                }));
            }
            let mut trainer = builder.build()?;
            let mut task = Walker::new(trainer.device());
            trainer.fit(&mut task, &mut numbers(6), &mut numbers(1))?;
            Ok(task.seen)
        };
        assert_eq!(seen(true)?, [0.0, 1.0, 2.0, 3.0]);
        assert_eq!(seen(false)?, [4.0, 5.0, 0.0, 1.0], "stopped by {cause}");
    }
    // The stop's own validation and end of the epoch leave no trace, in an average or a schedule.
    let spec = "norm=true average=0.5 schedule=plateau";
    attempt("run", &format!("{spec} .max_steps=8"))?.succeeded();
    assert_eq!(attempt("run", spec)?.succeeded().stdout, unbroken(spec)?);
    Ok(())
}

fn an_average_of_batch_statistics_is_the_same_whatever_comes_between() -> Result<()> {
    let spec = "norm=true average=0.5";
    let expected = unbroken(spec)?;
    for (folder, change) in [("usr1", "fault=on_step_end:3:10"), ("logged", ".log_every_n_steps=1")]
    {
        assert_eq!(attempt(folder, &format!("{spec} {change}"))?.stdout, expected, "{change}");
    }
    attempt("resumed", &format!("{spec} fault=on_step_end:3:15"))?.failed(143, &["step 3"]);
    assert_eq!(attempt("resumed", spec)?.stdout, expected);
    Ok(())
}

fn an_epoch_hook_draws_alike_and_what_it_would_lose_is_told() -> Result<()> {
    attempt("run", "noisy=true fault=on_step_end:8:15")?.failed(143, &["step 8"]);
    let outcome = attempt("run", "noisy=true")?;
    let words = ["warning: ", "on_train_epoch_start", "the task", "`stateful`"];
    assert!(words.iter().all(|word| outcome.stderr.contains(word)), "{outcome}");
    assert_eq!(outcome.stdout, unbroken("noisy=true")?);
    Ok(())
}

fn what_an_epoch_hook_sets_holds_for_the_rest_of_a_resumed_epoch() -> Result<()> {
    let spec = "annealed=true .accumulate_grad_batches=2";
    attempt("whole", spec)?.succeeded();
    attempt("run", &format!("{spec} fault=on_step_end:4:15"))?.failed(143, &["step 4"]);
    assert_eq!(attempt("run", spec)?.succeeded().stdout, unbroken(spec)?);
    assert_eq!(std::fs::read("run/metrics.csv")?, std::fs::read("whole/metrics.csv")?);
    Ok(())
}

struct Best(f64);

impl Stateful for Best {
    fn state(&self) -> nilas_core::Result<Value> {
        Ok(json!({ "best": self.0 }))
    }

    fn restore(&mut self, state: Value) -> nilas_core::Result<()> {
        self.0 = serde_json::from_value(state["best"].clone())?;
        Ok(())
    }
}

impl<T> Callback<T> for Best {
    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("best", self))
    }
}

fn state_that_cannot_come_back_is_refused_before_step_0() -> Result<()> {
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!({ "in": inner }));
    for (folder, best, depth, words) in [
        ("infinite", f64::INFINITY, 1, "infinity"),
        ("nan", f64::NAN, 1, "NaN"),
        ("deep", 0.0, 130, "hyperparameters"),
        ("fine", 0.0, 100, ""),
    ] {
        let fit = || -> nilas_core::Result<_> {
            let mut trainer = saving(folder).max_epochs(1).callback(Best(best)).build()?;
            let mut task =
                Walker { hyperparameters: nested(depth), ..Walker::new(trainer.device()) };
            let outcome = trainer.fit(&mut task, &mut numbers(2), ());
            Ok((outcome, task.seen.len()))
        };
        let (outcome, steps) = fit()?;
        if words.is_empty() {
            assert!(outcome.is_ok() && fit()?.0?.resumed_from.is_some());
        } else {
            assert_fails(outcome, &[words]);
            assert_eq!(steps, 0, "{folder}");
        }
    }
    Ok(())
}

fn a_run_resumes_in_another_precision() -> Result<()> {
    for (number, optimizer) in ["optimizer=adamw", "optimizer=adam"].into_iter().enumerate() {
        let spec = format!("{optimizer} norm=true average=0.5");
        let expected = weights(&unbroken(&spec)?)?;
        for precision in ["64-true", "bf16-true", "16-mixed"] {
            let folder = format!("{number}-{precision}");
            attempt(&folder, &format!("{spec} fault=on_step_end:17:15"))?.failed(143, &["step 17"]);
            let outcome =
                attempt(&folder, &format!("{spec} .precision='{precision}'"))?.succeeded();
            assert!(
                outcome.stderr.contains(&format!("was 32-true and is now {precision}")),
                "{outcome}"
            );
            // One step is left, whose dropout draws differently in another type.
            crate::support::assert_close(&folder, &weights(&outcome.stdout)?, &expected, 0.03);
        }
    }
    Ok(())
}

fn a_stopped_run_goes_on_once_the_reason_is_gone() -> Result<()> {
    let steps = |patience: Option<u32>| -> Result<u64> {
        let mut builder = saving("run").max_epochs(12);
        if let Some(patience) = patience {
            builder = builder.callback(EarlyStopping::new("distance").patience(patience));
        }
        let mut trainer = builder.build()?;
        let report =
            trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(1), &mut numbers(1))?;
        Ok(report.progress.global_step)
    };
    assert_eq!([steps(Some(2))?, steps(Some(2))?, steps(Some(5))?, steps(None)?], [6, 6, 9, 12]);
    Ok(())
}

fn a_run_touches_only_files_that_it_wrote() -> Result<()> {
    let fit = |folder: &str, epochs, resume: Resume| -> Result<FitReport> {
        let best = ModelCheckpoint::new()
            .monitor("distance")
            .filename("{step}")
            .save_top_k(2)
            .save_last(true);
        let mut trainer =
            saving(folder).max_epochs(epochs).resume(resume).callback(best).build()?;
        Ok(trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(1), &mut numbers(1))?)
    };
    // The ranking starts anew in the other folder.
    for (first, second, saved, best_step) in [("a", "b", 2, 4), ("c", "d", 4, 5)] {
        fit(first, saved, Resume::Auto)?;
        let own = file_names(&format!("{first}/checkpoints"))?;
        let strangers = (1..=6).map(|step| format!("step={step}.ckpt")).chain(["last.ckpt".into()]);
        let strangers: Vec<_> =
            strangers.map(|name| format!("{second}/checkpoints/{name}")).collect();
        for path in &strangers {
            files::write(path.as_ref(), b"a stranger's")?;
        }
        let report = fit(second, 6, Resume::From(format!("{first}/checkpoints/last.ckpt").into()))?;
        let best = Checkpoint::read(report.best_model_path.unwrap())?;
        assert_eq!(
            (best.progress().global_step, report.best_model_score),
            (best_step, Some(best_step as f64 - 4.0))
        );
        for path in &strangers {
            assert_eq!(std::fs::read(path)?, b"a stranger's", "{path}");
        }
        assert_eq!(file_names(&format!("{first}/checkpoints"))?, own);
    }
    Ok(())
}

fn a_file_that_a_killed_start_saved_at_the_resumed_step_is_replaced() -> Result<()> {
    // Step 6 is saved before its validation, and again at the end of the epoch with a named file.
    let faults = "fault=on_step_end:6:10 fault=on_train_epoch_end:6:15";
    attempt("run", faults)?.failed(143, &["step 6"]);
    // As if the kill had come between the named file and the one to resume from.
    std::fs::remove_file("run/checkpoints/resume/000002.ckpt")?;
    attempt("run", "")?.succeeded();
    assert_eq!(file_names("run/checkpoints")?, ["epoch=2-step=18.ckpt", "resume"]);
    Ok(())
}
