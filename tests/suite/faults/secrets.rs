//! Credentials in URLs, which nothing that Nilas writes or prints may hold.

use std::process::Command;

use nilas_core::Error;
use nilas_tests::{Result, Suite, run};

use super::experiment::{assert_resumes, attempt};

pub fn register(suite: &mut Suite) {
    suite.test(a_password_in_a_setting_reaches_no_file_or_message);
    suite.test(each_form_of_credentials_is_redacted_and_nothing_else);
}

fn a_password_in_a_setting_reaches_no_file_or_message() -> Result<()> {
    let spec = |password: &str, host: &str| {
        format!("all_loggers=true url=https://bob:{password}@{host}.invalid/data")
    };
    let stop = "fault=on_step_end:8:15";
    attempt("run", &format!("{} {stop}", spec("hunter2", "a")))?.failed(143, &["step 8"]);
    let words = ["https://***@a.invalid/data", "https://***@b.invalid/data"];
    let moved = attempt("run", &spec("hunter2", "b"))?.failed(2, &words);
    let misplaced = attempt("", ".checkpoint_dir='s3://bob:hunter2@a.invalid/runs'")?;
    assert!(!format!("{moved}{}", misplaced.failed(2, &["URL"])).contains("hunter"));
    // A new password makes no new run.
    assert_resumes("run", &spec("hunter3", "a"), 8)?;

    let files_with = |text| run(Command::new("grep").args(["-rlF", text, "run"]));
    assert_eq!(files_with("hunter")?.stdout, "");
    let redacted = files_with("***@a.invalid")?.stdout;
    for name in ["run.json", "hparams.yaml", "report.html", "tfevents", ".ckpt"] {
        assert!(redacted.contains(name), "{name} isn't among {redacted}");
    }
    Ok(())
}

fn each_form_of_credentials_is_redacted_and_nothing_else() -> Result<()> {
    let shown = |text: &str| Error::failed(text).to_string();
    for (text, expected) in [
        ("https://bob:pw@host/", "https://***@host/"),
        ("git+https://ghp_token@host/repo@v2", "git+https://***@host/repo@v2"),
        ("redis://:pw@host:6379/0", "redis://***@host:6379/0"),
        ("postgres://bob:p@ss@host/db", "postgres://***@host/db"),
        ("s3://KEY:ab/c+d@bucket/runs", "s3://***@bucket/runs"),
        ("https://bob:p#s?s@host", "https://***@host"),
        ("http://a:b@one/x,http://c:d@two/y", "http://***@one/x,http://***@two/y"),
        (
            "http://host/?X-Amz-Signature=ab&part=2&token=cd",
            "http://host/?X-Amz-Signature=***&part=2&token=***",
        ),
        ("can't read \"https://bob:pw@host\": no", "can't read \"https://***@host\": no"),
    ] {
        assert_eq!([shown(text), shown(expected)], [expected; 2]);
    }
    for harmless in [
        "https://host:8080/models/gpt@v2",
        "https://[::1]:80/a@b?tokenizer=gpt2&max_tokens=5",
        "abfss://container@account.invalid/data",
        "file:///home/bob@work/data",
        "see https://host or write to bob@host",
    ] {
        assert_eq!(shown(harmless), harmless);
    }
    assert_eq!(Error::failed("no").context("ftp://a:b@host").to_string(), "ftp://***@host: no");
    Ok(())
}
