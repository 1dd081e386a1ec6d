//! Runs of the experiment that an earlier release stored. These files are never to be made again.

use std::process::Command;

use nilas_core::Checkpoint;
use nilas_tests::{Result, Suite, run};

use super::experiment::{assert_resumes, attempt, unbroken, weights};
use crate::support::assert_close;

pub fn register(suite: &mut Suite) {
    suite.test(a_sharded_run_that_max_steps_stopped_within_an_epoch_resumes);
    suite.test(a_stored_stream_resumes_whatever_its_first_batch_was);
    suite.test(a_stored_finished_fit_is_reused_by_name_or_before_an_unfinished_one);
}

/// Copies a run of `tests/formats` to `folder`.
fn unpack(stored: &str, folder: &str) -> Result<()> {
    let stored = format!("{}/formats/{stored}/.", env!("CARGO_MANIFEST_DIR"));
    std::fs::create_dir_all(folder)?;
    run(Command::new("cp").args(["-R", &stored, folder]))?.succeeded();
    Ok(())
}

fn a_sharded_run_that_max_steps_stopped_within_an_epoch_resumes() -> Result<()> {
    let spec = "ranks=2 width=260 .shard_parameters=true";
    let expected = unbroken(spec)?;
    attempt("new", &format!("{spec} .max_steps=4"))?.succeeded();
    assert_eq!(assert_resumes("new", spec, 4)?, expected);

    // Its second part lacks the tensors from before the stop.
    unpack("3/stopped-sharded", "old")?;
    Checkpoint::read("old/checkpoints/resume/000002.ckpt")?;
    let resumed = assert_resumes("old", spec, 4)?;
    assert_close("the weights", &weights(&resumed)?, &weights(&expected)?, 1e-4);
    Ok(())
}

fn a_stored_stream_resumes_whatever_its_first_batch_was() -> Result<()> {
    unpack("2/stream", "logs/lightning_logs/version_0")?;
    std::fs::rename("logs/lightning_logs/version_0/corpus.txt", "corpus.txt")?;
    let spec = "corpus=corpus.txt .max_epochs=1";
    run(Command::new("cp").args(["-R", "logs", "shifted"]))?.succeeded();
    assert_resumes("logs/*", spec, 7)?;
    // The offset changes the first batch, as another order of the records does.
    assert_resumes("shifted/*", &format!("{spec} offset=1"), 7).map(drop)
}

fn a_stored_finished_fit_is_reused_by_name_or_before_an_unfinished_one() -> Result<()> {
    // That release stored this password.
    let spec = "url=https://bob:hunter2@example.invalid/data";
    for folder in ["named", "both/lightning_logs/version_0", "first/lightning_logs/version_0"] {
        unpack("2/two-fits", folder)?;
    }
    assert!(attempt("named", spec)?.succeeded().stderr.contains("already finished"));
    assert!(!attempt("named", "url=elsewhere")?.failed(2, &["***@"]).stderr.contains("hunter2"));

    let outcome = attempt("both/*", &format!("{spec} second_fit=true"))?.succeeded();
    let words = ["already finished", "Resuming at step 4 "];
    assert!(words.iter().all(|word| outcome.stderr.contains(word)), "{outcome}");

    std::fs::remove_file("first/lightning_logs/version_0/run-2.json")?;
    assert_eq!(attempt("first/*", spec)?.succeeded().stderr, "");
    Ok(())
}
