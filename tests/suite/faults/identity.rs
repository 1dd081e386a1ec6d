//! Which saved run goes on. `properties` changes each setting in turn.

use std::process::Command;

use nilas_tests::{Result, Running, Suite, run, wait_until};
use rustix::process::Signal;

use super::experiment::{assert_resumes, attempt, command, unbroken};
use crate::logs::file_names;

pub fn register(suite: &mut Suite) {
    suite.test(a_named_folder_shows_the_difference);
    suite.test(runs_that_share_a_checkpoint_folder_resume_only_their_own);
    suite.test(with_logging_off_another_rate_is_refused);
    suite.test(a_run_that_was_rolled_back_goes_on_from_there);
    suite.test(another_accumulation_is_refused_or_applied);
    suite.test(the_furthest_of_two_starts_goes_on);
    suite.test(an_empty_or_lost_record_gives_way_to_the_checkpoints);
    suite.test(trials_are_no_fits);
    suite.test(a_rebuilt_program_resumes_and_says_that_it_has_changed);
    suite.test(an_unseeded_program_resumes);
}

const STOP_AT_8: &str = "fault=on_train_batch_start:7:15";

fn a_named_folder_shows_the_difference() -> Result<()> {
    attempt("run", &format!("stream=true {STOP_AT_8}"))?.failed(143, &["step 8"]);
    for (change, words) in [
        ("lr=0.5", "lr was 0.02 and is now 0.5"),
        ("batch=2", "was 3 and is now 2"),
        ("offset=1", "other values"),
        ("init=2", "starts from other values"),
    ] {
        attempt("run", &format!("stream=true {change}"))?.failed(2, &["another run", words]);
    }
    Ok(())
}

fn runs_that_share_a_checkpoint_folder_resume_only_their_own() -> Result<()> {
    let spec = |lr| format!("lr={lr} .checkpoint_dir='shared'");
    attempt("logs/*", &format!("{} {STOP_AT_8}", spec(0.02)))?.failed(143, &["step 8"]);
    attempt("logs/*", &format!("{} fault=on_step_end:3:15", spec(0.01)))?.failed(143, &["step 3"]);
    assert_eq!(attempt("named", &spec(0.03))?.succeeded().stdout, unbroken("lr=0.03")?);
    assert_eq!(assert_resumes("logs/*", &spec(0.02), 8)?, unbroken("lr=0.02")?);
    assert_eq!(assert_resumes("logs/*", &spec(0.01), 3)?, unbroken("lr=0.01")?);
    Ok(())
}

fn with_logging_off_another_rate_is_refused() -> Result<()> {
    attempt("", "")?.succeeded();
    attempt("", "lr=0.01")?.failed(2, &["another run", "lr was 0.02 and is now 0.01"]);
    Ok(())
}

fn a_run_that_was_rolled_back_goes_on_from_there() -> Result<()> {
    attempt("run", "fault=on_step_end:4:15")?.failed(143, &["step 4"]);
    std::fs::copy("run/checkpoints/resume/000001.ckpt", "step-4.ckpt")?;
    attempt("run", "")?.succeeded();
    let back = "lr=0.001 .resume='step-4.ckpt'";
    assert_eq!(attempt("run", &format!("{back} fault=on_train_batch_start:5:9"))?.status, 137);
    let expected = assert_resumes("elsewhere", back, 4)?;
    assert_ne!(expected, unbroken("")?, "the new rate wasn't applied");
    assert_eq!(assert_resumes("run", back, 4)?, expected);
    Ok(())
}

fn another_accumulation_is_refused_or_applied() -> Result<()> {
    attempt("run", "fault=on_step_end:6:15")?.failed(143, &["step 6"]);
    let more = ".accumulate_grad_batches=3";
    attempt("run", more)?.failed(2, &["accumulate_grad_batches was 1 and is now 3"]);
    let from_path = format!("{more} .resume='run/checkpoints/resume/000001.ckpt'");
    // Two epochs of two updates follow.
    assert!(assert_resumes("other", &from_path, 6)?.ends_with(" 10"));
    Ok(())
}

fn the_furthest_of_two_starts_goes_on() -> Result<()> {
    let first = Running::start(&mut command("logs/*", "fault=on_train_batch_start:13:19"))?;
    let is_held = || {
        std::fs::exists("logs.on_train_batch_start:13:19").unwrap()
            && file_names("logs/lightning_logs/version_0/checkpoints/resume")
                .is_ok_and(|names| names.iter().any(|name| name.ends_with(".ckpt")))
    };
    assert!(wait_until(std::time::Duration::from_secs(60), is_held));
    attempt("logs/*", "fault=on_step_end:2:15")?.failed(143, &["step 2"]);
    first.signal(Signal::KILL)?;
    first.finish()?;
    let outcome = attempt("logs/*", "")?.succeeded();
    assert!(outcome.stderr.contains("from logs/lightning_logs/version_0/"), "{outcome}");
    Ok(())
}

fn an_empty_or_lost_record_gives_way_to_the_checkpoints() -> Result<()> {
    for (folder, record) in
        [("logs/*", "logs/lightning_logs/version_0/run.json"), ("run", "run/run.json")]
    {
        attempt(folder, STOP_AT_8)?.failed(143, &["step 8"]);
        std::fs::write(record, "")?;
        let outcome = attempt(folder, "fault=on_step_end:10:15")?;
        assert!(
            outcome.stderr.contains("warning: ") && outcome.stderr.contains("run.json"),
            "{outcome}"
        );
        assert!(outcome.stderr.contains("Resuming at step 8 "), "{outcome}");
        std::fs::remove_file(record)?;
        assert_eq!(assert_resumes(folder, "", 10)?, unbroken("")?);
    }
    Ok(())
}

fn trials_are_no_fits() -> Result<()> {
    attempt("logs/*", &format!("lr_find=true {STOP_AT_8}"))?.failed(143, &["step 8"]);
    assert_eq!(assert_resumes("logs/*", "", 8)?, unbroken("")?);
    Ok(())
}

fn a_rebuilt_program_resumes_and_says_that_it_has_changed() -> Result<()> {
    // The changed executable stands for an edit that leaves the loss as it is.
    let own = command("logs/*", "");
    let mut bytes = std::fs::read(own.get_program())?;
    bytes.push(0);
    std::fs::copy(own.get_program(), "edited")?;
    std::fs::write("edited", bytes)?;
    let mut edited = Command::new("./edited");
    edited.envs(own.get_envs().filter_map(|(name, value)| Some((name, value?))));

    attempt("logs/*", STOP_AT_8)?.failed(143, &["step 8"]);
    let outcome = run(&mut edited)?.succeeded();
    assert!(outcome.stderr.contains("Resuming at step 8 "), "{outcome}");
    assert!(outcome.stderr.contains("the program or its arguments have changed"), "{outcome}");
    Ok(())
}

fn an_unseeded_program_resumes() -> Result<()> {
    for (folder, spec) in [("a/*", "unseeded=true"), ("b/*", "unseeded=true entropy=true width=40")]
    {
        attempt(folder, &format!("{spec} {STOP_AT_8}"))?.failed(143, &["step 8"]);
        assert_resumes(folder, spec, 8)?;
    }
    Ok(())
}
