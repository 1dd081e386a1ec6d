//! The MPI engine. All its calls are made on one thread, and none of them blocks on a peer.

#[allow(unsafe_code)]
mod ffi;
mod request;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::tensor::DType;
use nilas_core::{Error, Result, ensure};

use super::{HostEngine, frame};
use crate::launcher::Variables;
use crate::watch::Watch;

/// MPI counts in 32 bits.
const MOST_BYTES: usize = 1 << 26;

pub(crate) struct Library(ffi::Library);

struct Mpi {
    world: Box<dyn ffi::World>,
    watch: Arc<Watch>,
}

impl Library {
    /// The one that goes with the launcher, or that `NILAS_MPI_LIBRARY` names.
    pub fn load(variables: &Variables) -> Result<Self> {
        let open_mpi = ["libmpi.so.40"];
        let mpich = ["libmpich.so.12", "libmpi.so.12", "libmpi_abi.so.1"];
        let chosen = variables.text("NILAS_MPI_LIBRARY");
        let files = match &chosen {
            Some(file) => vec![file.as_str()],
            None if variables.text("OMPI_COMM_WORLD_SIZE").is_some() => open_mpi.into(),
            None if variables.text("PMI_SIZE").is_some() => mpich.into(),
            None => [&open_mpi[..], &mpich].concat(),
        };
        let mut causes = Vec::new();
        let library = files
            .into_iter()
            .find_map(|file| ffi::Library::open(file).map_err(|cause| causes.push(cause)).ok());
        library.map(Self).ok_or_else(|| Error::failed(format!(
            "MPI can't be loaded ({}); install it, add its folder to LD_LIBRARY_PATH, or set NILAS_MPI_LIBRARY to its file", causes.join("; ")
        )))
    }

    /// Starts MPI on this thread. It must see the job that the launcher described.
    pub fn start(self, seat: [usize; 2], watch: Arc<Watch>) -> Result<Box<dyn HostEngine>> {
        let world = self.0.start()?;
        let [rank, ranks] = world.place();
        let [own, all] = seat;
        ensure!(
            [rank, ranks] == seat,
            "the launcher made this rank {own} of {all}, and MPI makes it rank {rank} of {ranks}; use the \
             mpiexec that belongs to the library (NILAS_MPI_LIBRARY), or srun with --mpi=pmix or --mpi=pmi2"
        );
        Ok(Box::new(Mpi { world, watch }))
    }
}

/// What to do between polls. Once all ranks are known to be there, each poll moves data.
fn pause(watch: &Watch, all_are_there: bool) -> impl FnMut(Option<Error>) -> ControlFlow<()> {
    let start = Instant::now();
    move |failure| {
        if let Some(error) = failure {
            watch.record(error, false);
        }
        match start.elapsed() {
            waited if all_are_there || waited < Duration::from_micros(200) => {
                std::thread::yield_now()
            }
            waited => std::thread::sleep((waited / 16).min(Duration::from_millis(1))),
        }
        if watch.has_failed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

fn check_len(shard: &[u8]) -> Result<()> {
    ensure!(
        i32::try_from(shard.len()).is_ok(),
        "a shard of {} bytes is above MPI's limit of 2 GiB",
        shard.len()
    );
    Ok(())
}

impl HostEngine for Mpi {
    fn exchange(&mut self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut rounds = 0;
        frame::exchange(purpose, message, |own| {
            rounds += 1;
            self.world.all_gather(own, &mut pause(&self.watch, rounds > 1))
        })
    }

    fn sum(&mut self, purpose: &str, values: &mut [u8], dtype: DType) -> Result<()> {
        self.exchange(purpose, &[])?;
        values
            .chunks_mut(MOST_BYTES)
            .try_for_each(|part| self.world.sum(part, dtype, &mut pause(&self.watch, true)))
    }

    fn broadcast(&mut self, purpose: &str, values: &mut [u8], root: usize) -> Result<()> {
        self.exchange(purpose, &[])?;
        values
            .chunks_mut(MOST_BYTES)
            .try_for_each(|part| self.world.broadcast(part, root, &mut pause(&self.watch, true)))
    }

    fn gather(
        &mut self,
        purpose: &str,
        group: usize,
        shard: &[u8],
        whole: &mut [u8],
    ) -> Result<()> {
        check_len(shard)?;
        self.exchange(purpose, &[])?;
        self.world.gather_shards(group, shard, whole, &mut pause(&self.watch, true))
    }

    fn scatter(
        &mut self,
        purpose: &str,
        group: usize,
        whole: (&[u8], DType),
        shard: &mut [u8],
    ) -> Result<()> {
        check_len(shard)?;
        self.exchange(purpose, &[])?;
        self.world.scatter_sum(group, whole, shard, &mut pause(&self.watch, true))
    }

    fn close(&mut self) {
        self.world.finalize();
    }
}
