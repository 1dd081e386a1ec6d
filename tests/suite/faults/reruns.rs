//! What a program gets when it is run again: a new run, a resumed one, or a finished fit's result.

use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};

use burn::module::{Module, Param};
use burn::tensor::{Distribution, Tensor, TensorData};
use nilas_core::{
    BatchSource, Batches, Context, Optimization, Resume, Seed, Share, Stateful, Task, files,
};
use nilas_tests::{Outcome, Result, Suite, assert_fails, run};

use super::experiment::{assert_resumes, attempt, command, unbroken};
use super::walker::{Walker, crash_at, numbers, saving, scalar, sgd};
use crate::logs::file_names;
use crate::support::values;
use crate::toy::{INPUTS, watch};

pub fn register(suite: &mut Suite) {
    suite.test(a_program_that_ended_normally_starts_a_new_version);
    suite.test(a_finished_fit_is_reused_once_if_its_job_was_interrupted);
    suite.test(a_requeued_job_reuses_its_fit_though_it_exited_with_0);
    suite.test(a_job_that_is_killed_in_its_third_fold_keeps_the_first_two);
    suite.test(folds_that_clone_an_unseeded_model_resume);
    suite.test(a_sweep_over_clones_reuses_only_the_trials_that_are_the_same);
    suite.test(a_second_stage_is_another_run_after_another_first_stage);
    suite.test(a_restarted_job_may_make_many_fits);
    suite.test(a_loss_that_changes_without_any_setting_is_another_run);
    suite.test(a_step_that_draws_from_no_seed_resumes);
    suite.test(trying_the_step_changes_no_draw_of_a_start_hook);
    suite.test(trying_the_step_leaves_a_shared_state_as_it_was);
    suite.test(a_restarted_job_never_starts_its_run_afresh);
    suite.test(a_replaced_pretrained_file_is_another_run);
    suite.test(a_fresh_start_beside_an_unfinished_run_says_why);
    suite.test(a_fit_that_follows_a_validation_resumes);
    suite.test(contents_tell_data_apart_where_both_runs_have_them);
    suite.test(a_named_checkpoint_continues_on_corrected_data);
    suite.test(a_signal_promises_no_resume_under_never);
}

const STOP_AT_8: &str = "fault=on_step_end:8:15";

fn versions(root: &str) -> Result<usize> {
    Ok(file_names(&format!("{root}/lightning_logs"))?.len())
}

fn count(outcome: &Outcome, words: &str) -> usize {
    outcome.stderr.matches(words).count()
}

/// Asserts that the run started at step 0, and that one line gave all of `words` as the reason.
#[track_caller]
fn assert_starts_afresh(outcome: Outcome, words: &[&str]) -> String {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    let lines = outcome.stderr.lines().filter(|line| line.starts_with("Starting afresh: "));
    assert!(lines.map(has_all).eq([true]), "expected {words:?}: {outcome}");
    assert_eq!(
        count(&outcome, "Resuming at") + count(&outcome, "already finished"),
        0,
        "{outcome}"
    );
    outcome.succeeded().stdout
}

fn a_program_that_ended_normally_starts_a_new_version() -> Result<()> {
    for (root, base) in [("one", "ranks=1"), ("two", "ranks=2"), ("shared", ".checkpoint_dir='c'")]
    {
        for spec in [base.to_owned(), base.to_owned(), format!("{base} scale=2")] {
            let outcome = attempt(&format!("{root}/*"), &spec)?.succeeded();
            assert_eq!((outcome.stdout, outcome.stderr), (unbroken(&spec)?, String::new()));
        }
        assert_eq!(versions(root)?, 3);
    }
    Ok(())
}

fn a_finished_fit_is_reused_once_if_its_job_was_interrupted() -> Result<()> {
    for (root, base, ending) in [
        ("failed", "", "exit=3"),
        ("killed", "", "fault=on_fit_end:18:9"),
        ("second-rank", "ranks=2", "exit=3"),
    ] {
        let folder = format!("{root}/*");
        assert_ne!(attempt(&folder, &format!("{base} {ending}"))?.status, 0);
        assert_starts_afresh(attempt(&folder, &format!("{base} scale=2"))?, &["another loss"]);
        for reuses in [1, 0] {
            let outcome = attempt(&folder, base)?.succeeded();
            assert_eq!(count(&outcome, "already finished"), reuses, "{root}: {outcome}");
            assert_eq!(outcome.stdout, unbroken(base)?);
        }
        assert_eq!(versions(root)?, 3);
    }
    Ok(())
}

fn a_requeued_job_reuses_its_fit_though_it_exited_with_0() -> Result<()> {
    std::fs::write("scontrol", "#!/bin/sh\n")?;
    std::fs::set_permissions("scontrol", PermissionsExt::from_mode(0o755))?;
    let mut job = command("logs/*", "fault=on_step_end:17:10");
    job.env("PATH", std::env::current_dir()?).env("SLURM_JOB_ID", "41");
    assert_eq!(count(&run(&mut job)?.succeeded(), "Requeued"), 1);
    assert_eq!(count(&run(job.env("SLURM_RESTART_COUNT", "1"))?, "already finished"), 1);
    assert_eq!(versions("logs")?, 1);
    Ok(())
}

fn a_job_that_is_killed_in_its_third_fold_keeps_the_first_two() -> Result<()> {
    let spec = "folds=5 faulty_fold=3 fault=on_step_end:7:10 fault=on_step_end:8:9";
    assert_eq!(attempt("logs/*", spec)?.status, 137);
    let outcome = run(command("logs/*", spec).env("SLURM_RESTART_COUNT", "1"))?.succeeded();
    let told = ["already finished", "Resuming at step 7 ", "Starting afresh"];
    assert_eq!(told.map(|words| count(&outcome, words)), [2, 1, 0], "{outcome}");
    assert_eq!((outcome.stdout, versions("logs")?), (unbroken("")?.repeat(5), 5));
    assert_eq!(attempt("logs/*", spec)?.succeeded().stderr, "");
    assert_eq!(versions("logs")?, 10);
    Ok(())
}

fn folds_that_clone_an_unseeded_model_resume() -> Result<()> {
    let spec = "unseeded=true entropy=true width=64 model=cloned folds=3 faulty_fold=3";
    attempt("logs/*", &format!("{spec} {STOP_AT_8}"))?.failed(143, &["step 8"]);
    let outcome = attempt("logs/*", spec)?.succeeded();
    let told = ["already finished", "Resuming at step 8 "];
    assert_eq!(told.map(|words| count(&outcome, words)), [2, 1], "{outcome}");
    Ok(())
}

fn a_sweep_over_clones_reuses_only_the_trials_that_are_the_same() -> Result<()> {
    let spec = |scale| format!("model=cloned folds=2 optimizer=sgd later_scale={scale}");
    assert_eq!(attempt("logs/*", &format!("{} exit=3", spec(2)))?.status, 3);
    let outcome = attempt("logs/*", &spec(3))?.succeeded();
    assert_eq!(count(&outcome, "already finished"), 1, "{outcome}");
    assert_eq!(outcome.stdout, unbroken(&spec(3))?);
    Ok(())
}

fn a_second_stage_is_another_run_after_another_first_stage() -> Result<()> {
    // Without a seed, the two first stages' results look like two draws of one initializer.
    let spec = |clip| format!("unseeded=true width=64 model=kept folds=2 first_clip={clip}");
    let stopped = format!("{} faulty_fold=2 {STOP_AT_8}", spec(1.0));
    attempt("logs/*", &stopped)?.failed(143, &["step 8"]);
    let outcome = attempt("logs/*", &spec(0.01))?.succeeded();
    assert_eq!(count(&outcome, "Resuming at"), 0, "{outcome}");
    assert_eq!(outcome.stdout, unbroken(&spec(0.01))?);
    assert_eq!(assert_resumes("logs/*", &spec(1.0), 8)?, unbroken(&spec(1.0))?);
    Ok(())
}

fn a_restarted_job_may_make_many_fits() -> Result<()> {
    let mut job = command("logs/*", "folds=67 .max_steps=1 .limit_val_batches=0");
    let outcome = run(job.envs([("SLURM_JOB_ID", "41"), ("SLURM_RESTART_COUNT", "1")]))?;
    assert_eq!((outcome.succeeded().stderr, versions("logs")?), (String::new(), 67));
    Ok(())
}

fn a_loss_that_changes_without_any_setting_is_another_run() -> Result<()> {
    for (number, (base, change)) in [
        ("", "scale=1.01"),
        ("", "late_scale=2"),
        ("setup_scale=1", "setup_scale=2"),
        // The adapter starts at zero, so the first step's loss would be the same.
        ("lora=true", "alpha=8"),
        ("manual=true norm=true", "scale=2"),
        ("adaptive=true", "scale=2"),
        ("stream=true", "scale=2"),
        (".precision='bf16-mixed'", "scale=2"),
        ("ranks=2 width=260 .shard_parameters=true", "scale=2"),
    ]
    .into_iter()
    .enumerate()
    {
        let changed = format!("{base} {change}");
        let (version, named) = (format!("{number}/*"), format!("{number}-named"));
        for folder in [&version, &named] {
            attempt(folder, &format!("{base} {STOP_AT_8}"))?.failed(143, &["step 8"]);
        }
        attempt(&named, &changed)?.failed(2, &["another loss"]);
        let result =
            assert_starts_afresh(attempt(&version, &changed)?, &["step 8", "another loss"]);
        assert_eq!(result, unbroken(&changed)?, "{changed}");
        assert_eq!(assert_resumes(&version, base, 8)?, unbroken(base)?, "{base}");
    }
    // It is seen whatever weights the program draws, and on other ranks.
    let unseeded = "unseeded=true entropy=true width=260 samples=36";
    attempt("drawn/*", &format!("{unseeded} {STOP_AT_8}"))?.failed(143, &["step 8"]);
    let changed = format!("{unseeded} scale=2 ranks=2 .shard_parameters=true");
    assert_starts_afresh(attempt("drawn/*", &changed)?, &["another loss"]);
    Ok(())
}

fn a_step_that_draws_from_no_seed_resumes() -> Result<()> {
    for (folder, spec) in [("logs/*", "jitter=true"), ("named", "jitter=true ranks=2")] {
        attempt(folder, &format!("{spec} {STOP_AT_8}"))?.failed(143, &["step 8"]);
        assert_resumes(folder, spec, 8)?;
    }
    Ok(())
}

fn trying_the_step_changes_no_draw_of_a_start_hook() -> Result<()> {
    for hook in ["setup", "on_fit_start"] {
        let draws = |saves: bool| -> Result<_> {
            let (watcher, draws) = watch(hook, |context, _: &mut Walker| {
                values(Tensor::<1>::random([4], Distribution::Default, context.device()))
            });
            let builder = saving(hook).enable_checkpointing(saves).max_epochs(1);
            let mut trainer = builder.callback(watcher).build()?;
            let mut task = Walker::new(trainer.device());
            trainer.fit(&mut task, &mut numbers(2), ())?;
            assert_eq!((task.seen, task.count.val().into_scalar::<i64>()), (vec![0.0, 1.0], 2));
            Ok(draws.take())
        };
        assert_eq!(draws(false)?, draws(true)?, "{hook}");
    }
    Ok(())
}

/// Its clones share the samples that it has seen, as they would a queue of negatives.
#[derive(Module, Debug)]
struct Remembering {
    weight: Param<Tensor<1>>,
    #[module(skip)]
    memory: Arc<Mutex<Vec<f32>>>,
}

impl Task for Remembering {
    type Batch = Tensor<1>;

    fn training_step(
        &mut self,
        batch: Tensor<1>,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        let mut memory = self.memory.lock().expect("no panic");
        memory.extend(values(batch));
        Ok(self.weight.val() * memory.len() as f32)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(sgd(1.0))
    }

    fn stateful(&mut self) -> Option<&mut dyn Stateful> {
        Some(self)
    }
}

impl Stateful for Remembering {
    fn state(&self) -> nilas_core::Result<serde_json::Value> {
        Ok(serde_json::to_value(&*self.memory)?)
    }

    fn restore(&mut self, state: serde_json::Value) -> nilas_core::Result<()> {
        *self.memory.lock().expect("no panic") = serde_json::from_value(state)?;
        Ok(())
    }
}

fn trying_the_step_leaves_a_shared_state_as_it_was() -> Result<()> {
    let mut trainer = saving("run").max_epochs(1).build()?;
    let mut task = Remembering { weight: scalar(0.0, trainer.device()), memory: Arc::default() };
    trainer.fit(&mut task, &mut numbers(3), ())?;
    assert_eq!(task.state()?, serde_json::json!([0.0, 1.0, 2.0]));
    assert_eq!(values(task.weight.val()), [-6.0]);
    Ok(())
}

fn a_restarted_job_never_starts_its_run_afresh() -> Result<()> {
    let start = |spec: &str, job: &str, restarts: &str| {
        run(command("logs/*", spec)
            .envs([("SLURM_JOB_ID", job), ("SLURM_RESTART_COUNT", restarts)]))
    };
    start(STOP_AT_8, "41", "0")?.failed(143, &["step 8"]);
    start("scale=2", "41", "1")?.failed(2, &["restarted", "another loss", "set resume to"]);
    start("lr=0.5", "41", "1")?.failed(2, &["restarted", "lr was 0.02 and is now 0.5"]);
    assert_eq!(versions("logs")?, 1);
    // Another job of the sweep was requeued before it had begun.
    assert_starts_afresh(start("scale=2", "42", "1")?, &["another loss"]);
    let outcome = start(".resume='never'", "41", "2")?.succeeded();
    assert_eq!(count(&outcome, "Resuming at step 8 "), 1, "{outcome}");
    Ok(())
}

fn a_replaced_pretrained_file_is_another_run() -> Result<()> {
    const WIDTH: usize = 64;
    // Each file looks like another draw of the same initializer.
    let write = |seed| {
        let mut rng = Seed(seed).rng();
        let mut draw = |len| (0..len).map(|_| 0.1 * rng.normal()).collect::<Vec<_>>();
        let weight = TensorData::new(draw(INPUTS * WIDTH), [INPUTS, WIDTH]);
        let bias = TensorData::new(draw(WIDTH), [WIDTH]);
        let tensors = [("weight".to_owned(), weight), ("bias".to_owned(), bias)];
        files::write_tensors("first.safetensors".as_ref(), &tensors, &[])
    };
    // The other layer is drawn anew on each start.
    let spec = format!("unseeded=true entropy=true width={WIDTH} pretrained=first.safetensors");
    write(1)?;
    attempt("logs/*", &format!("{spec} {STOP_AT_8}"))?.failed(143, &["step 8"]);
    write(2)?;
    assert_starts_afresh(attempt("logs/*", &spec)?, &["first.bias starts from other values"]);
    write(1)?;
    assert_resumes("logs/*", &spec, 8).map(drop)
}

fn a_fresh_start_beside_an_unfinished_run_says_why() -> Result<()> {
    attempt("logs/*", &format!("url=d {STOP_AT_8}"))?.failed(143, &["step 8"]);
    attempt("logs/*", "url=e lr=0.5 fault=on_step_end:2:15")?.failed(143, &["step 2"]);
    let path = "logs/lightning_logs/version_0/checkpoints/resume/000002.ckpt";
    let words = ["version_0 ", "step 8", r#""d""#, r#""d/""#, &format!("set resume to {path}")];
    assert_starts_afresh(attempt("logs/*", "url=d/")?, &words);
    assert_eq!(assert_resumes("logs/*", &format!("url=d/ .resume='{path}'"), 8)?, unbroken("")?);

    // Only the checkpoints have reached the new machine.
    let shared = ".checkpoint_dir='shared'";
    attempt("old/*", &format!("{shared} {STOP_AT_8}"))?.failed(143, &["step 8"]);
    std::fs::remove_dir_all("old")?;
    let outcome = attempt("new/*", &format!("{shared} lr=0.5"))?;
    assert_starts_afresh(outcome, &["shared/resume ", "lr was 0.02"]);
    assert_resumes("new/*", shared, 8).map(drop)
}

fn a_fit_that_follows_a_validation_resumes() -> Result<()> {
    attempt("logs/*", &format!("validate_first=true {STOP_AT_8}"))?.failed(143, &["step 8"]);
    assert_eq!(versions("logs")?, 1);
    assert_eq!(assert_resumes("logs/*", "validate_first=true", 8)?, unbroken("")?);
    Ok(())
}

/// A source with this hash of its contents.
struct Hashed<S>(S, Option<u64>);

impl<S: BatchSource> BatchSource for Hashed<S> {
    type Batch = S::Batch;

    fn batch_count(&self) -> Option<usize> {
        self.0.batch_count()
    }

    fn contents(&mut self) -> nilas_core::Result<Option<u64>> {
        Ok(self.1)
    }

    fn batches(&mut self, share: &Share) -> nilas_core::Result<Batches<'_, S::Batch>> {
        self.0.batches(share)
    }
}

fn contents_tell_data_apart_where_both_runs_have_them() -> Result<()> {
    let fit = |train, validation, crash| -> nilas_core::Result<usize> {
        let mut trainer = saving("run").max_epochs(1).callback(crash_at(crash)).build()?;
        let mut task = Walker::new(trainer.device());
        let mut validation = Hashed(numbers(1), validation);
        trainer.fit(&mut task, &mut Hashed(numbers(6), train), &mut validation)?;
        Ok(task.seen.len())
    };
    assert_fails(fit(Some(1), Some(1), Some(2)), &["a crash"]);
    assert_fails(fit(Some(2), Some(1), None), &["the training data has other contents"]);
    assert_fails(fit(None, None, Some(4)), &["a crash", "saved at step 4"]);
    assert_eq!(fit(Some(2), Some(1), None)?, 2);
    assert_fails(fit(Some(2), Some(2), None), &["validation data 1 has other contents"]);

    // A checkpoint of other data doesn't take over an unrelated run's folder.
    let fit = |folder, samples, resume| {
        let mut trainer = saving(folder).max_epochs(2).resume(resume).build()?;
        trainer.fit(&mut Walker::new(trainer.device()), &mut numbers(samples), ())
    };
    fit("first", 3, Resume::Auto)?;
    fit("second", 4, Resume::Auto)?;
    let foreign = Resume::From("first/checkpoints/epoch=1-step=6.ckpt".into());
    assert_fails(fit("second", 3, foreign), &["holds another run", "training data"]);
    Ok(())
}

fn a_named_checkpoint_continues_on_corrected_data() -> Result<()> {
    let write = |last_line: &[u8]| {
        let lines: String = (0..239).map(|index| format!("{index}\n")).collect();
        std::fs::write("corpus.txt", [lines.as_bytes(), last_line].concat())
    };
    let spec = "corpus=corpus.txt buffer=0 .max_epochs=1";
    for folder in ["logs/*", "named"] {
        write(b"caf\xe9\n")?;
        let failure = attempt(folder, spec)?;
        assert!(failure.status != 0 && failure.stderr.contains("UTF-8"), "{failure}");
        let saved = failure.stderr.split("The run is saved at step ").nth(1).expect("a checkpoint");
        let (step, path) = saved.split_once(", in ").expect("its path");
        let path = path.split_whitespace().next().expect("its path");

        write(b"239\n")?;
        match folder {
            "named" => drop(attempt(folder, spec)?.failed(2, &[path])),
            _ => drop(assert_starts_afresh(attempt(folder, spec)?, &["training data", path])),
        }
        let outcome = attempt(folder, &format!("{spec} .resume='{path}'"))?.succeeded();
        let words = [&format!("Resuming at step {step} "), "the training data"];
        assert!(words.iter().all(|word| outcome.stderr.contains(word)), "{outcome}");
        let expected = unbroken(spec)?;
        assert_eq!(outcome.stdout.rsplit(' ').next(), expected.rsplit(' ').next(), "the steps");
    }
    Ok(())
}

fn a_signal_promises_no_resume_under_never() -> Result<()> {
    attempt("auto", STOP_AT_8)?.failed(143, &["the same command resumes"]);
    let outcome = attempt("never", &format!(".resume='never' {STOP_AT_8}"))?;
    outcome.failed(143, &["set resume to never/checkpoints/resume/000002.ckpt"]);
    Ok(())
}
