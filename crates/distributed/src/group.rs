use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::{Device, Tensor};
use nilas_core::gpu::Nccl;
use nilas_core::{Collective, Error, Result, SingleRank, ensure};

use crate::lifeline::Lifeline;
use crate::mesh::Mesh;
use crate::protocol::{Placement, Report, rank_socket};
use crate::{Job, local};

/// Values in one NCCL call: 25 MiB, as in PyTorch.
const NCCL_BUCKET: usize = (25 << 20) / size_of::<f32>();

/// One rank's end of a job. Clones are handles on the same connections.
#[derive(Clone)]
pub struct Group {
    rank: usize,
    ranks: usize,
    restarts: u64,
    device: Device,
    /// A job of one has none.
    links: Option<Arc<Mutex<Links>>>,
}

struct Links {
    mesh: Mesh,
    nccl: Option<Nccl>,
    lifeline: Lifeline,
    /// Set once this rank has been chosen to report the job's failure.
    failed: bool,
    step: Option<u64>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Group {
    /// Where this rank computes.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How often the job has been started again.
    pub fn restarts(&self) -> u64 {
        self.restarts
    }

    pub(crate) fn alone(device: Device) -> Self {
        Self { rank: 0, ranks: 1, restarts: 0, device, links: None }
    }

    pub(crate) fn join(job: &Job, placement: &Placement) -> Result<Self> {
        static JOINED: Mutex<Option<(Job, Group)>> = Mutex::new(None);
        let mut joined = lock(&JOINED);
        if let Some((first, group)) = &*joined {
            ensure!(
                first == job,
                "this program's ranks were launched as {first:?}, and can't become {job:?}"
            );
            return Ok(group.clone());
        }
        let rank = placement.rank;
        ensure!(
            rank < job.ranks,
            "this process was started as rank {rank}, but it asks for a job of {}",
            job.ranks
        );

        let (mut lifeline, socket) =
            (Lifeline::connect(placement)?, rank_socket(&placement.folder, rank));
        let listener =
            UnixListener::bind(&socket).map_err(|cause| Error::writing(&socket, cause))?;
        lifeline.report(&Report::Arrived(rank))?;
        let mesh = Mesh::connect(placement, job.ranks, &listener, job.timeout)?;
        // The last rank's try succeeds, so that even a killed job leaves no folder behind.
        let _ = std::fs::remove_file(&socket).and_then(|()| std::fs::remove_dir(&placement.folder));

        let mut links = Links { mesh, nccl: None, lifeline, failed: false, step: None };
        let device = links.open_device(job).map_err(|error| links.abort(error))?;
        let group = Self {
            rank,
            ranks: job.ranks,
            restarts: placement.restarts,
            device,
            links: Some(Arc::new(Mutex::new(links))),
        };
        Ok(joined.insert((job.clone(), group)).1.clone())
    }

    /// Runs a collective. Its failure is the job's.
    fn with_links<T>(
        links: &Mutex<Links>,
        operation: impl FnOnce(&mut Links) -> Result<T>,
    ) -> Result<T> {
        let mut links = lock(links);
        if links.failed {
            return Err(Error::failed("the job has already failed"));
        }
        operation(&mut links).map_err(|error| {
            let error = links
                .step
                .into_iter()
                .fold(error, |error, step| error.context(format!("at step {step}")));
            links.abort(error)
        })
    }
}

impl Links {
    fn open_device(&mut self, job: &Job) -> Result<Device> {
        let rank = self.mesh.rank;
        let device = job.device(rank)?;
        if job.uses_nccl() {
            let id = if rank == 0 { Nccl::new_id()? } else { Vec::new() };
            let id = self.mesh.exchange("NCCL's identifier", |_| &id)?.swap_remove(0);
            self.nccl = Some(Nccl::join(&id, rank, job.ranks, &device)?);
        }
        Ok(device)
    }

    fn abort(&mut self, error: Error) -> Error {
        if std::mem::replace(&mut self.failed, true) {
            return error;
        }
        let error = error.context(format!("rank {}", self.mesh.rank));
        // With no supervisor to ask, this error is as good as any.
        let _ = self.lifeline.report(&Report::Failed {
            message: error.to_string(),
            status: error.exit_status(),
            bystander: self.mesh.lost_a_peer,
        });
        error
    }
}

impl Collective for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.ranks
    }

    fn all_gather(&mut self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Some(links) = &self.links else { return SingleRank.all_gather(purpose, message) };
        Self::with_links(links, |links| links.mesh.exchange(purpose, |_| message))
    }

    fn all_reduce(&mut self, values: Tensor<1>) -> Result<Tensor<1>> {
        let Some(links) = &self.links else { return Ok(values) };
        Self::with_links(links, |links| match &mut links.nccl {
            Some(nccl) => Ok(nccl.all_reduce(values, NCCL_BUCKET)?),
            None => local::all_reduce(&mut links.mesh, values),
        })
    }

    fn broadcast(&mut self, values: Tensor<1>, root: usize) -> Result<Tensor<1>> {
        ensure!(root < self.ranks, "there is no rank {root} in a job of {}", self.ranks);
        let Some(links) = &self.links else { return Ok(values) };
        Self::with_links(links, |links| match &mut links.nccl {
            Some(nccl) => Ok(nccl.broadcast(values, root)?),
            None => local::broadcast(&mut links.mesh, values, root),
        })
    }

    fn note_step(&mut self, step: u64) {
        self.links.iter().for_each(|links| lock(links).step = Some(step));
    }

    fn abort(&mut self, error: Error) -> Error {
        match &self.links {
            Some(links) => lock(links).abort(error),
            None => error,
        }
    }
}
