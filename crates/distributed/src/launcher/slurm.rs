//! SLURM's variables.

use nilas_core::{Error, Result};

use super::{DEFAULT_PORT, Launcher, Seat, Variables};

/// Steps from this number on are SLURM's own, such as the shell of `salloc`.
const SPECIAL_STEPS: u64 = 0xffff_fff0;

pub(super) fn detect(variables: &Variables) -> Result<Option<Seat>> {
    let is = |name, words: &[&str]| {
        variables.text(name).is_some_and(|text| words.contains(&text.as_str()))
    };
    // A batch script and an allocation's shell are told the number of tasks too, and are none of them.
    let is_script = is("ENVIRONMENT", &["BATCH"]) && !variables.has("SLURM_STEP_ID");
    // Lightning takes a job of either name for a shell. But `salloc` names every job so, and the steps
    // that are started in it have ranks. Only the shell's own step has a terminal.
    let has_terminal =
        || variables.has("SLURM_PTY_PORT") && std::fs::File::open("/dev/tty").is_ok();
    let is_shell = is("SLURM_JOB_NAME", &["bash", "interactive"])
        && (!variables.has("SLURM_STEP_ID") || has_terminal());
    if !variables.has("SLURM_NTASKS") || !variables.has("SLURM_PROCID") || is_script || is_shell {
        return Ok(None);
    }
    let step: u64 = variables.number(&["SLURM_STEP_ID"])?.unwrap_or(0);
    if step >= SPECIAL_STEPS {
        return Ok(None);
    }
    let [rank, ranks, local_rank] = ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"]
        .map(|name| variables.needed(name, "srun started this process"));
    let seat = Seat::new(Launcher::Srun, rank?, ranks?, local_rank?);
    let list = ["SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"]
        .iter()
        .find_map(|name| variables.text(name));
    let hosts = list.as_deref().map(Hosts::parse).transpose()?;
    let nodes: Option<usize> = variables.number(&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"])?;
    let job: Option<u64> = variables.number(&["SLURM_JOB_ID"])?;
    // Lightning's port, moved for each step so that steps can share a machine.
    let usual =
        job.map_or(DEFAULT_PORT, |job| 15_000 + ((job % 10_000 + step % 10_000) % 10_000) as u16);
    Ok(Some(Seat {
        node: variables.number(&["SLURM_NODEID"])?,
        one_machine: nodes
            .map_or(hosts.as_ref().is_none_or(|hosts| !hosts.has_more), |nodes| nodes == 1),
        host: variables.text("MASTER_ADDR").or(hosts.map(|hosts| hosts.first)),
        port: Some(variables.number(&["MASTER_PORT"])?.unwrap_or(usual)),
        identity: variables.joined(&[
            "SLURM_JOB_ID",
            "SLURM_STEP_ID",
            "SLURM_RESTART_COUNT",
            "MASTER_PORT",
        ]),
        ..seat
    }))
}

/// What we need of a list such as `rack[1-2]-n[03-06,09],gpu7`.
struct Hosts {
    first: String,
    has_more: bool,
}

impl Hosts {
    fn parse(list: &str) -> Result<Self> {
        let wrong =
            || Error::invalid(format!("SLURM's node list {list:?} can't be read; set MASTER_ADDR"));
        let mut hosts = Self { first: String::new(), has_more: false };
        let mut rest = list;
        loop {
            let (name, after) =
                rest.split_at(rest.find(['[', ']', ',', ' ']).unwrap_or(rest.len()));
            hosts.first += name;
            let Some(after) = after.strip_prefix('[') else {
                hosts.has_more |= !after.is_empty();
                return if hosts.first.is_empty() || after.starts_with(']') {
                    Err(wrong())
                } else {
                    Ok(hosts)
                };
            };
            let (numbers, after) = after.split_once(']').ok_or_else(wrong)?;
            let first = numbers.split([',', '-']).next().unwrap_or_default();
            if first.is_empty() || !first.bytes().all(|byte| byte.is_ascii_digit()) {
                return Err(wrong());
            }
            hosts.first += first;
            hosts.has_more |= first != numbers;
            rest = after;
        }
    }
}
