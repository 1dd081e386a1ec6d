//! Reads from the environment who started this process, and as which rank.

pub(crate) mod restarts;
mod slurm;

use std::path::PathBuf;
use std::str::FromStr;

use nilas_core::{Error, Result, ensure};

use crate::Job;
use crate::supervisor::protocol::{FOLDER, LOCAL_RANK};

/// Lightning's, where no variable gives one.
const DEFAULT_PORT: u16 = 12910;
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
/// It bounds what a variable can make rank 0 allocate.
const MAX_WORLD: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Launcher {
    /// Our supervisor, with the folder of its sockets.
    Own(PathBuf),
    Torchrun,
    Srun,
    Mpiexec,
}

/// A rank's place in a job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Seat {
    pub launcher: Launcher,
    pub rank: usize,
    pub ranks: usize,
    pub local_rank: usize,
    /// This machine's number, where the launcher gives one.
    pub node: Option<usize>,
    pub one_machine: bool,
    /// Rank 0's machine, and the port for the rendezvous, as far as they are known.
    pub host: Option<String>,
    pub port: Option<u16>,
    /// What tells this job from others. All its ranks have the same.
    pub identity: String,
}

/// The environment, in which an empty variable is an absent one.
pub(crate) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub const REAL: Variables<'static> = Variables(&|name| std::env::var(name).ok());

    pub fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    /// The first of `names` that is set.
    fn number<N: FromStr>(&self, names: &[&str]) -> Result<Option<N>> {
        let Some((name, text)) = names.iter().find_map(|name| Some((name, self.text(name)?)))
        else {
            return Ok(None);
        };
        let wrong = |_| {
            Error::invalid(format!(
                "the variable {name} is {text:?}, which is no whole number in its range"
            ))
        };
        text.parse().map(Some).map_err(wrong)
    }

    fn needed<N: FromStr>(&self, name: &str, reason: &str) -> Result<N> {
        self.number(&[name])?
            .ok_or_else(|| Error::invalid(format!("{reason}, but {name} isn't set")))
    }

    fn joined(&self, names: &[&str]) -> String {
        names.iter().filter_map(|name| self.text(name)).collect::<Vec<_>>().join(" ")
    }
}

impl Seat {
    /// `None` if this process is to start the ranks itself.
    pub fn detect(job: &Job, variables: &Variables) -> Result<Option<Self>> {
        let seat = if let Some(folder) = variables.text(FOLDER) {
            let local_rank = variables.needed(LOCAL_RANK, &format!("{FOLDER} is set"))?;
            ensure!(
                local_rank < job.ranks,
                "this process was started as rank {local_rank}, but it asks for a job of {}",
                job.ranks
            );
            Self::own(job, folder.into(), local_rank, variables)?
        } else {
            // A launcher that started one process leaves the ranks to us.
            let Some(seat) = outside(job, variables)?.filter(|seat| seat.ranks != 1) else {
                return Ok(None);
            };
            seat
        };
        let Self { rank, ranks, .. } = seat;
        ensure!(
            rank < ranks && ranks <= MAX_WORLD,
            "the launcher's variables make this rank {rank} of {ranks}"
        );
        // For a cluster on which the usual port is closed or taken.
        Ok(Some(Self { port: variables.number(&["NILAS_PORT"])?.or(seat.port), ..seat }))
    }

    /// The seat that our supervisor gives to the rank of this number on its machine.
    pub fn own(
        job: &Job,
        folder: PathBuf,
        local_rank: usize,
        variables: &Variables,
    ) -> Result<Self> {
        let nodes = job.nodes;
        let seat = Self::new(Launcher::Own(folder), local_rank, job.ranks, local_rank);
        if nodes == 1 {
            return Ok(seat);
        }
        let node: usize = variables.number(&["NODE_RANK", "GROUP_RANK"])?.ok_or_else(|| {
            Error::invalid(format!("num_nodes is {nodes}, but NODE_RANK isn't set; give each machine its number, from 0"))
        })?;
        ensure!(
            node < nodes,
            "NODE_RANK is {node}, but num_nodes is {nodes}; the numbers start at 0"
        );
        ensure!(nodes <= MAX_WORLD, "num_nodes is {nodes}, above the limit of {MAX_WORLD}");
        // Not the executable's path, which changes when its file is rebuilt.
        let program = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
        Ok(Self {
            rank: node * job.ranks + local_rank,
            ranks: nodes * job.ranks,
            node: Some(node),
            one_machine: false,
            host: Some(variables.text("MASTER_ADDR").unwrap_or("127.0.0.1".into())),
            port: Some(variables.number(&["MASTER_PORT"])?.unwrap_or(DEFAULT_PORT)),
            identity: format!(
                "{} {}",
                program.file_name().unwrap_or_default().display(),
                variables.joined(&["SLURM_JOB_ID"])
            ),
            ..seat
        })
    }

    fn new(launcher: Launcher, rank: usize, ranks: usize, local_rank: usize) -> Self {
        Self {
            launcher,
            rank,
            ranks,
            local_rank,
            node: None,
            one_machine: true,
            host: None,
            port: None,
            identity: String::new(),
        }
    }

    /// Whether all its "machines" are this one, as in a test.
    pub fn is_on_loopback(&self) -> bool {
        let is_loopback = |host: &String| {
            host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
        };
        self.host.as_ref().is_some_and(is_loopback)
    }
}

/// Whether this process is one of several ranks that `srun` started.
pub fn is_rank_of_srun() -> bool {
    let seat = outside(&Job::cpu(1), &Variables::REAL).ok().flatten();
    seat.is_some_and(|seat| seat.launcher == Launcher::Srun && seat.ranks > 1)
}

/// `mpiexec` comes before SLURM, since inside an allocation its ranks inherit their daemon's variables.
fn outside(job: &Job, variables: &Variables) -> Result<Option<Seat>> {
    const MPI: [[&str; 4]; 3] = [
        [
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ],
        ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        [
            "MV2_COMM_WORLD_RANK",
            "MV2_COMM_WORLD_SIZE",
            "MV2_COMM_WORLD_LOCAL_RANK",
            "MV2_COMM_WORLD_LOCAL_SIZE",
        ],
    ];
    if variables.has("TORCHELASTIC_RUN_ID") {
        return torchrun(variables).map(Some);
    }
    // Whoever numbers the machines by hand starts one launcher on each.
    if job.nodes > 1 && variables.has("NODE_RANK") {
        return Ok(None);
    }
    match MPI.iter().find(|names| variables.has(names[0]) && variables.has(names[2])) {
        Some(names) => mpiexec(names, variables).map(Some),
        None => slurm::detect(variables),
    }
}

fn torchrun(variables: &Variables) -> Result<Seat> {
    let [rank, ranks, local_rank] = ["RANK", "WORLD_SIZE", "LOCAL_RANK"]
        .map(|name| variables.needed(name, "torchrun started this process"));
    let seat = Seat::new(Launcher::Torchrun, rank?, ranks?, local_rank?);
    let port: u16 = variables.number(&["MASTER_PORT"])?.unwrap_or(DEFAULT_PORT);
    Ok(Seat {
        node: variables.number(&["GROUP_RANK"])?,
        one_machine: variables.number(&["LOCAL_WORLD_SIZE"])?.unwrap_or(seat.ranks) == seat.ranks,
        host: Some(variables.text("MASTER_ADDR").unwrap_or("127.0.0.1".into())),
        // torchrun itself listens on the port that it names. Its c10d rendezvous takes one of those that
        // Linux hands out, where any connection may hold the next.
        port: Some(if port < FIRST_EPHEMERAL_PORT { port + 1 } else { 15_000 + port % 10_000 }),
        // Its agents count restarts separately, so that count is no part of this.
        identity: variables.joined(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"]),
        ..seat
    })
}

fn mpiexec(names: &[&str; 4], variables: &Variables) -> Result<Seat> {
    let [rank, ranks, local_rank, local_ranks] =
        names.map(|name| variables.needed(name, "mpiexec started this process"));
    let seat = Seat::new(Launcher::Mpiexec, rank?, ranks?, local_rank?);
    Ok(Seat {
        one_machine: local_ranks? == seat.ranks,
        host: variables.text("MASTER_ADDR"),
        port: variables.number(&["MASTER_PORT"])?,
        identity: variables.joined(&["PMIX_NAMESPACE", "MASTER_PORT"]),
        ..seat
    })
}

#[cfg(test)]
mod tests;
