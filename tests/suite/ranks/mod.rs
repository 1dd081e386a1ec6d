//! Several ranks: their engines, their launchers, and how they fail.

mod conformance;
mod failures;
mod launchers;
mod links;
mod training;
mod two_hosts;

use std::process::Command;

use nilas_distributed::{Group, Job};
use nilas_tests::{Need, Result, Suite, isolated, program, under};

use crate::support::variable;

pub fn register(suite: &mut Suite) {
    conformance::register(suite);
    failures::register(suite);
    launchers::register(suite);
    links::register(suite);
    training::register(suite);
    two_hosts::register(suite);
}

/// The job that `RANKS`, `NODES`, `ON_GPU`, `ENGINE` and `TIMEOUT` describe.
fn launch() -> Result<Group> {
    let ranks = variable("RANKS", 1);
    let job = if variable("ON_GPU", false) { Job::gpus(vec![0; ranks]) } else { Job::cpu(ranks) };
    let job = job.num_nodes(variable("NODES", 1)).engine(variable("ENGINE", Default::default()));
    Ok(job.timeout(std::time::Duration::from_secs(variable("TIMEOUT", 120))).launch()?)
}

fn on_cpus<F>(body: F, ranks: usize) -> Command {
    let mut command = program(body);
    command.env("RANKS", ranks.to_string());
    command
}

fn on_gpu<F>(body: F, ranks: usize) -> Command {
    let mut command = on_cpus(body, ranks);
    command.env("ON_GPU", "true");
    command
}

fn torchrun(command: &Command, arguments: &str) -> Command {
    let mut torchrun = isolated(Need::Python.path());
    torchrun.args(["-m", "torch.distributed.run", "--no-python"]).args(arguments.split(' '));
    under(torchrun, command)
}

/// A port that was free a moment ago, as was the next.
fn free_port() -> Result<u16> {
    loop {
        let first = std::net::TcpListener::bind("127.0.0.1:0")?;
        let port = first.local_addr()?.port();
        if std::net::TcpListener::bind(("127.0.0.1", port.saturating_add(1))).is_ok() {
            return Ok(port);
        }
    }
}
