//! `cargo xtask compat`: checks the two promises to users of each release. Its programs build and
//! run on today's crates after the changelog's upgrade steps, and what it stored opens and resumes.

mod build;
mod runs;

use anyhow::{Context, Result};

use self::build::{Crates, STORING_EXAMPLES, build, copy_programs};
use self::runs::{Case, stderr_of};
use crate::cargo;

struct Release {
    commit: &'static str,
    version: &'static str,
    /// The kinds of run that it could store.
    cases: &'static [Case],
}

const RELEASES: [Release; 2] = [
    Release {
        commit: "aaef310",
        version: "0.1.0",
        cases: &[Case::NamedFolder, Case::VersionFolder],
    },
    Release {
        commit: "3ff95da",
        version: "0.1.0",
        cases: &[
            Case::NamedFolder,
            Case::VersionFolder,
            Case::Sharded,
            Case::ShardedAtItsLimit,
            Case::Stream,
        ],
    },
];
/// Examples that end by themselves within seconds.
const SHORT_EXAMPLES: [&str; 6] =
    ["quickstart", "classifier", "gan", "precision-alone", "data-alone", "distributed-alone"];

pub fn run() -> Result<()> {
    let target = cargo::target_directory()?;
    let targets = STORING_EXAMPLES.map(|name| format!("--bin={name}"));
    let todays = cargo::build(&targets.each_ref().map(String::as_str), cargo::Kind::Development)?;
    let kept = tempfile::tempdir()?;
    let todays = copy_programs(todays, kept.path())?;
    for Release { commit, version, cases } in RELEASES {
        let released = build(commit, version, Crates::Released, &target)?;
        let rebuilt = build(commit, version, Crates::Todays, &target)?;
        for name in SHORT_EXAMPLES {
            stderr_of(&rebuilt[name], "", tempfile::tempdir()?.path())?;
        }
        println!("The examples of {commit} build on today's crates, and the short ones run.");
        for case in cases {
            let name = case.example();
            let stored = case.store(&released[name])?;
            let later = [("Its own", &rebuilt), ("Today's", &todays)];
            for (whose, programs) in later {
                let what = format!("{whose} {name} on today's crates");
                let outcome = stored
                    .resume(&programs[name])
                    .with_context(|| format!("{what} fails with {commit}'s {}", case.title()))?;
                println!("{what} resumes {commit}'s {}; {outcome}.", case.title());
            }
        }
    }
    Ok(())
}
