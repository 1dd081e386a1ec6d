use std::collections::HashSet;
use std::os::unix::process::CommandExt;
use std::str::FromStr;
use std::sync::Mutex;
use std::time::Duration;

use burn::tensor::Device;
use nilas_core::{Error, Result, ensure, gpu};

use crate::launcher::{Launcher, Seat, Variables};
use crate::{Group, join, lock, supervisor};

/// Each rank has a socket to every other, and a process may open about a thousand files.
const MAX_RANKS: usize = 256;
const HOST_ID: &str = "NCCL_HOSTID";
const ONE_MACHINE: &str = "the built-in engine stays within one machine; across machines, use GPUs with NCCL, \
    or start CPU ranks with mpiexec or srun for the mpi engine";

/// What carries tensors between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// NCCL for GPUs. For CPUs, MPI under `mpiexec` or across machines, and otherwise the built-in engine.
    #[default]
    Auto,
    /// The built-in engine, over Unix sockets, for one machine. GPU tensors pass through the host.
    Local,
    /// NVIDIA's NCCL.
    Nccl,
    /// Open MPI or MPICH, for ranks that `mpiexec` or `srun` started. GPU tensors pass through the host.
    Mpi,
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "local" => Ok(Self::Local),
            "nccl" => Ok(Self::Nccl),
            "mpi" => Ok(Self::Mpi),
            _ => Err(Error::invalid(format!(
                "there is no engine {name:?}; choose auto, local, nccl or mpi"
            ))),
        }
    }
}

nilas_core::deserialize_by_parsing!(Engine);

/// The ranks to start, and how they talk.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    /// On each machine.
    pub(crate) ranks: usize,
    pub(crate) nodes: usize,
    /// Each rank's GPU, unless they are on the CPU.
    pub(crate) gpus: Option<Vec<usize>>,
    engine: Engine,
    pub(crate) timeout: Duration,
    pub(crate) max_restarts: u64,
}

impl Job {
    /// Ranks on the CPU, which share its cores equally unless `RAYON_NUM_THREADS` is set.
    pub fn cpu(ranks: usize) -> Self {
        Self {
            ranks,
            nodes: 1,
            gpus: None,
            engine: Engine::Auto,
            timeout: Duration::from_secs(30 * 60),
            max_restarts: 0,
        }
    }

    /// A rank on each of these GPUs. One that is named twice takes two ranks, which suits tests.
    pub fn gpus(indices: impl IntoIterator<Item = usize>) -> Self {
        let gpus: Vec<_> = indices.into_iter().collect();
        Self { ranks: gpus.len(), gpus: Some(gpus), ..Self::cpu(0) }
    }

    /// The number of machines, on each of which the program is started with its `NODE_RANK`, and with
    /// the `MASTER_ADDR` and `MASTER_PORT` of machine 0. An outside launcher makes this needless.
    pub fn num_nodes(self, nodes: usize) -> Self {
        Self { nodes, ..self }
    }

    /// What carries tensors.
    pub fn engine(self, engine: Engine) -> Self {
        Self { engine, ..self }
    }

    /// How long a rank may wait for another, or stay in one operation of a run, before the job fails;
    /// 30 minutes by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        // A year stands for "never", and can be added to the clock.
        Self { timeout: timeout.min(Duration::from_secs(365 * 24 * 3600)), ..self }
    }

    /// How often all ranks are started again after one has died, stalled or failed; never by default.
    /// Bad input and signals end the job all the same.
    pub fn max_restarts(self, max_restarts: u64) -> Self {
        Self { max_restarts, ..self }
    }

    /// Starts the ranks, and returns in each of them.
    ///
    /// With one rank and no restarts, or under an outside launcher, that is this process. Otherwise
    /// this process doesn't return unless the job can't start, and the code before this call runs once
    /// more in each rank. A second call in a rank gives the same group.
    pub fn launch(&self) -> Result<Group> {
        static JOINED: Mutex<Option<(Job, Group)>> = Mutex::new(None);
        self.check()?;
        let mut joined = lock(&JOINED);
        let is_lone = self.ranks == 1 && self.nodes == 1 && self.max_restarts == 0;
        match &*joined {
            Some((first, group)) if first == self => return Ok(group.clone()),
            Some(_) if is_lone => return join::alone(self),
            Some((first, _)) => {
                return Err(Error::invalid(format!(
                    "this program's ranks were launched as {first:?}, and can't become {self:?}"
                )));
            }
            None => {}
        }
        // Our supervisor starts ranks for one job. A lone job beside it is each rank's own.
        if is_lone && Variables::REAL.text(supervisor::protocol::FOLDER).is_some() {
            return join::alone(self);
        }
        let Some(seat) = Seat::detect(self, &Variables::REAL)? else {
            if is_lone {
                return join::alone(self);
            }
            ensure!(
                self.nodes == 1 || self.gpus.is_some() || self.engine == Engine::Mpi,
                "{ONE_MACHINE}"
            );
            self.engine_for(&Seat::own(self, Default::default(), 0, &Variables::REAL)?)?;
            std::process::exit(supervisor::supervise(self)?)
        };
        if !matches!(seat.launcher, Launcher::Own(_)) {
            self.adapt_to(&seat)?;
        }
        Ok(joined.insert((self.clone(), join::join(self, &seat)?)).1.clone())
    }

    /// Does for an outside launcher's rank what our supervisor would have done.
    fn adapt_to(&self, seat: &Seat) -> Result<()> {
        let variables = self.nccl_variables(seat);
        if variables.iter().any(|(name, _)| *name == HOST_ID && std::env::var_os(name).is_none()) {
            // Changing the environment of a process that has threads isn't safe.
            let unset = variables.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
            return Err(supervisor::this_program()?.envs(unset).exec().into());
        }
        let asked = self.ranks.saturating_mul(self.nodes);
        let given = seat.ranks;
        if seat.rank == 0 && (!given.is_multiple_of(asked) || (self.nodes > 1 && asked != given)) {
            nilas_core::internal::warn(format!(
                "the program asks for {asked} ranks, and runs on the {given} that its launcher started"
            ));
        }
        if seat.rank == 0 && self.max_restarts > 0 {
            nilas_core::internal::warn(
                "max_restarts has no effect under an outside launcher; use that launcher's own restarts",
            );
        }
        Ok(())
    }

    /// Never `Auto`.
    pub(crate) fn engine_for(&self, seat: &Seat) -> Result<Engine> {
        let engine = match self.engine {
            _ if seat.ranks == 1 => return Ok(Engine::Local),
            Engine::Auto if self.gpus.is_some() => Engine::Nccl,
            Engine::Auto if seat.launcher == Launcher::Mpiexec => Engine::Mpi,
            Engine::Auto if seat.launcher == Launcher::Srun && !seat.one_machine => Engine::Mpi,
            Engine::Auto => Engine::Local,
            chosen => chosen,
        };
        match engine {
            Engine::Nccl => nilas_kernels::device::Nccl::check()?,
            Engine::Mpi => ensure!(
                matches!(seat.launcher, Launcher::Mpiexec | Launcher::Srun),
                "the mpi engine needs ranks that mpiexec or srun started, as in: mpiexec -n {} PROGRAM",
                seat.ranks
            ),
            _ => ensure!(seat.one_machine, "{ONE_MACHINE}"),
        }
        Ok(engine)
    }

    /// What NCCL needs to be told, unless the user has set it.
    pub(crate) fn nccl_variables(&self, seat: &Seat) -> Vec<(&'static str, String)> {
        let Some(gpus) =
            self.gpus.as_ref().filter(|_| matches!(self.engine, Engine::Auto | Engine::Nccl))
        else {
            return Vec::new();
        };
        let mut variables = Vec::new();
        let is_local = seat.one_machine || seat.is_on_loopback();
        if is_local {
            variables.push(("NCCL_SOCKET_IFNAME", "lo".into()));
        }
        // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        if gpus.iter().collect::<HashSet<_>>().len() < gpus.len() || (is_local && !seat.one_machine)
        {
            variables.extend([
                (HOST_ID, format!("nilas-rank-{}", seat.rank)),
                ("NCCL_IB_DISABLE", "1".into()),
            ]);
        }
        variables
    }

    /// Which of the job's devices a rank takes.
    pub(crate) fn device_number(&self, seat: &Seat) -> Result<usize> {
        let count = self.gpus.as_ref().map_or(usize::MAX, Vec::len);
        // SLURM can show each task only the GPU that is its own.
        if count == 1 && seat.launcher == Launcher::Srun {
            return Ok(0);
        }
        ensure!(
            seat.local_rank < count,
            "its machine has more than {count} ranks, and the job names only {count} GPUs; name one for each rank"
        );
        Ok(seat.local_rank)
    }

    pub(crate) fn device(&self, rank: usize) -> Result<Device> {
        self.gpus.as_ref().map_or(Ok(Device::flex()), |gpus| Ok(gpu::open(gpus[rank])?))
    }

    /// Finds in one process what every rank would fail on.
    fn check(&self) -> Result<()> {
        ensure!(
            (1..=MAX_RANKS).contains(&self.ranks),
            "a job takes 1 to {MAX_RANKS} devices, not {}",
            self.ranks
        );
        ensure!(
            self.gpus.is_some() || self.engine != Engine::Nccl,
            "the nccl engine needs GPUs, and this job is on the CPU"
        );
        ensure!(self.nodes > 0, "num_nodes must be at least 1");
        ensure!(self.nodes == 1 || self.engine != Engine::Local, "{ONE_MACHINE}");
        ensure!(!self.timeout.is_zero(), "a job's timeout must be above 0");
        for &index in self.gpus.iter().flatten() {
            gpu::describe(index)?;
        }
        Ok(())
    }
}
