use std::collections::HashSet;
use std::str::FromStr;
use std::time::Duration;

use burn::tensor::Device;
use nilas_core::{Error, Result, ensure, gpu};

use crate::protocol::Placement;
use crate::{Group, supervisor};

/// Each rank has a socket to every other, and a process may open about a thousand files.
const MAX_RANKS: usize = 256;

/// What carries tensors between ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// NCCL for GPUs, and the built-in engine for CPUs.
    #[default]
    Auto,
    /// The built-in engine, over Unix sockets. GPU tensors pass through the host.
    Local,
    /// NVIDIA's NCCL.
    Nccl,
}

impl FromStr for Engine {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "local" => Ok(Self::Local),
            "nccl" => Ok(Self::Nccl),
            _ => Err(Error::invalid(format!(
                "there is no engine {name:?}; choose auto, local or nccl"
            ))),
        }
    }
}

/// The ranks to start, and how they talk.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub(crate) ranks: usize,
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

    /// What carries tensors.
    pub fn engine(self, engine: Engine) -> Self {
        Self { engine, ..self }
    }

    /// How long a rank waits for another before the job fails; 30 minutes by default.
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
    /// With one rank and no restarts, that is this process. Otherwise this process doesn't return unless the job
    /// can't start, and the code before this call runs once more in each rank. A second call in a
    /// rank gives the same group.
    pub fn launch(&self) -> Result<Group> {
        self.check()?;
        if self.ranks == 1 && self.max_restarts == 0 {
            return Ok(Group::alone(self.device(0)?));
        }
        match Placement::from_environment()? {
            Some(placement) => Group::join(self, &placement),
            None => std::process::exit(supervisor::supervise(self)?),
        }
    }

    pub(crate) fn uses_nccl(&self) -> bool {
        self.ranks > 1 && self.gpus.is_some() && self.engine != Engine::Local
    }

    pub(crate) fn shares_a_gpu(&self) -> bool {
        self.gpus
            .as_ref()
            .is_some_and(|gpus| gpus.iter().collect::<HashSet<_>>().len() < gpus.len())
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
        ensure!(!self.timeout.is_zero(), "a job's timeout must be above 0");
        for &index in self.gpus.iter().flatten() {
            gpu::describe(index)?;
        }
        if self.uses_nccl() {
            gpu::Nccl::check()?;
        }
        Ok(())
    }
}
