//! From a seat to a group: the rendezvous, and then the engines.

use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use nilas_core::{Error, Ranks, Result, ensure};
use nilas_kernels::device::Nccl;

use crate::engine::comm_thread::CommThread;
use crate::engine::mesh::{self, Mesh};
use crate::engine::mpi;
use crate::engine::nccl::WatchedNccl;
use crate::launcher::{Launcher, Seat, Variables};
use crate::links::Links;
use crate::rendezvous::{Address, Hub, Invitation, hub_socket};
use crate::supervisor::lifeline::Lifeline;
use crate::supervisor::protocol::{Report, socket_parent};
use crate::watch::Watch;
use crate::{Engine, Group, Job};

/// What has to be told when the process exits. The communication thread is MPI's.
static AT_EXIT: OnceLock<(Arc<Watch>, Option<Arc<CommThread>>)> = OnceLock::new();

extern "C" fn leave() {
    // A launcher can crash, or report success, when a job fails with a rank inside `MPI_Finalize`.
    if let Some((watch, mpi)) = AT_EXIT.get()
        && watch.leave(mpi.is_some())
        && let Some(mpi) = mpi
    {
        let _ = mpi
            .send(|engine| {
                engine.close();
                Ok(())
            })
            .recv();
    }
}

pub(crate) fn alone(job: &Job) -> Result<Group> {
    let links = Links {
        ranks: 1,
        local_rank: 0,
        watch: Watch::start([0, 1], job.timeout, None)?,
        comm_thread: None,
        nccl: None,
    };
    Ok(Group { ranks: Ranks::new(links), device: job.device(0)? })
}

pub(crate) fn join(job: &Job, seat: &Seat) -> Result<Group> {
    let engine = job.engine_for(seat)?;
    let place = [seat.rank, seat.ranks];
    // mpiexec gives no address to meet at, so its ranks learn one through MPI.
    let has_no_address =
        seat.launcher == Launcher::Mpiexec && (seat.host.is_none() || seat.port.is_none());
    let library = (engine == Engine::Mpi || has_no_address)
        .then(|| mpi::Library::load(&Variables::REAL))
        .transpose()?;
    let lifeline = match &seat.launcher {
        Launcher::Own(folder) => Some(Lifeline::connect(folder)?),
        _ => None,
    };
    lifeline.iter().try_for_each(|lifeline| lifeline.report(&Report::Arrived(seat.local_rank)))?;
    let watch = Watch::start(place, job.timeout, lifeline)?;
    let start_mpi = |library: mpi::Library| {
        let for_engine = Arc::clone(&watch);
        CommThread::start(&watch, move || library.start(place, for_engine)).map(Arc::new)
    };
    let comm_thread = library.map(start_mpi).transpose()?;
    let mut links = Links {
        ranks: seat.ranks,
        local_rank: seat.local_rank,
        watch: Arc::clone(&watch),
        comm_thread: comm_thread.clone(),
        nccl: None,
    };
    let device = connect(job, seat, engine, &mut links).map_err(|error| watch.fail(error))?;
    // Handlers run from the last to the first, so the GPU's libraries still work in ours.
    if AT_EXIT.set((watch, comm_thread)).is_ok() {
        crate::exit::call_at_exit(leave);
    }
    let ranks = Ranks::new(links);
    if !matches!(seat.launcher, Launcher::Own(_)) {
        share_cores(&ranks)?;
    }
    Ok(Group { ranks, device })
}

fn connect(
    job: &Job,
    seat: &Seat,
    engine: Engine,
    links: &mut Links,
) -> Result<burn::tensor::Device> {
    let place = [seat.rank, seat.ranks];
    let watch = Arc::clone(&links.watch);
    if seat.ranks == 1 {
        return job.device(0);
    }
    let invitation = invite(job, seat, engine, links)?;
    let listen = |folder: &PathBuf| {
        let socket = mesh::rank_socket(folder, seat.rank);
        let taken = |cause| {
            Error::invalid(format!(
                "can't listen at {}: {cause}; does the job already have a rank {}?",
                socket.display(),
                seat.rank
            ))
        };
        mesh::listen(&socket).map_err(taken).map(|listener| (listener, socket.clone()))
    };
    let folder = match &invitation.address {
        Address::Folder(folder) => Some(folder.clone()),
        Address::Network(..) => None,
    };
    let listener = folder.as_ref().map(listen).transpose()?;
    let machine = seat
        .node
        .filter(|_| !seat.one_machine)
        .map_or(host_name(), |node| format!("{} (node {node})", host_name()));
    let nccl_id = invitation
        .accept(place, machine, job.timeout)
        .and_then(|connection| watch.meet(connection));
    let mesh = match (&nccl_id, folder.as_ref().zip(listener.as_ref())) {
        (Ok(_), Some((folder, (listener, _)))) if engine != Engine::Mpi => {
            Some(Mesh::connect(folder, place, listener, job.timeout))
        }
        _ => None,
    };
    if let Some((folder, (_, socket))) = folder.zip(listener) {
        // The last rank's try succeeds, so that even a killed job leaves no folder behind.
        let _ = (seat.rank == 0).then(|| std::fs::remove_file(hub_socket(&folder)));
        let _ = std::fs::remove_file(socket).and_then(|()| std::fs::remove_dir(folder));
    }
    let nccl_id = nccl_id?;
    if let Some(mesh) = mesh.transpose()? {
        links.comm_thread = Some(Arc::new(CommThread::start(&watch, || Ok(Box::new(mesh)))?));
    }
    let device = job.device(job.device_number(seat)?)?;
    if engine == Engine::Nccl {
        links.nccl = Some(watch.attend("NCCL's first words", 1, || {
            WatchedNccl::join(&nccl_id, place, &device, &watch)
        })?);
    }
    Ok(device)
}

/// Where the ranks meet. Rank 0 opens the hub there.
fn invite(job: &Job, seat: &Seat, engine: Engine, links: &Links) -> Result<Invitation> {
    let secret = Variables::REAL.text("NILAS_JOB_TOKEN");
    let through_mpi = links.comm_thread.is_some();
    let own = || -> Result<Invitation> {
        let identity = if through_mpi {
            format!("{:032x}", rand::random::<u128>())
        } else {
            seat.identity.clone()
        };
        let token = format!(
            "{:032x}",
            xxhash_rust::xxh3::xxh3_128(format!("{identity} {secret:?}").as_bytes())
        );
        let address = match &seat.launcher {
            Launcher::Own(folder) if seat.one_machine => Address::Folder(folder.clone()),
            _ if seat.one_machine => Address::Folder(private_folder(&token)?),
            _ if through_mpi => Address::Network(
                seat.host.clone().unwrap_or_else(host_name),
                seat.port.unwrap_or(0),
            ),
            _ => {
                let (host, port) =
                    seat.host.clone().zip(seat.port.filter(|&port| port > 0)).ok_or_else(|| {
                        Error::invalid(
                            "the ranks have nowhere to meet; set MASTER_ADDR and MASTER_PORT",
                        )
                    })?;
                if seat.rank == 0 && secret.is_none() && !seat.is_on_loopback() {
                    nilas_core::internal::warn(
                        "the job's token can be guessed; on a network that others use, set NILAS_JOB_TOKEN",
                    );
                }
                Address::Network(host, port)
            }
        };
        let mut invitation = Invitation { address, token };
        if seat.rank == 0 {
            let nccl_id = if engine == Engine::Nccl { Nccl::new_id()? } else { Vec::new() };
            Hub::open(&mut invitation, seat.ranks, nccl_id, job.timeout)?;
        }
        Ok(invitation)
    };
    if !through_mpi {
        return own();
    }
    let message = serde_json::to_vec(&(seat.rank == 0).then(own))?;
    let all = nilas_core::Collective::exchange(links, "MPI's first words", &message)?;
    serde_json::from_slice::<Result<Invitation>>(&all[0])?
}

/// The same for all ranks of a job, whichever makes it first.
fn private_folder(token: &str) -> Result<PathBuf> {
    let user = rustix::process::getuid().as_raw();
    let folder = socket_parent().join(format!("nilas-{user}-{}", &token[..12]));
    let _ = std::fs::DirBuilder::new().mode(0o700).create(&folder);
    let found = folder.symlink_metadata().map_err(|cause| Error::writing(&folder, cause))?;
    ensure!(
        found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0,
        "{} isn't this user's alone; set TMPDIR to another folder",
        folder.display()
    );
    Ok(folder)
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Divides the cores between the ranks that an outside launcher has put on the same ones.
fn share_cores(ranks: &Ranks) -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let own = (
        host_name(),
        status.lines().find(|line| line.starts_with("Cpus_allowed_list")).map(str::to_owned),
    );
    let sharers =
        ranks.all_gather_object(own.clone())?.iter().filter(|other| **other == own).count();
    if Variables::REAL.text("RAYON_NUM_THREADS").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // It fails only if the program has made its own choice.
        let _ =
            rayon::ThreadPoolBuilder::new().num_threads((cores / sharers).max(1)).build_global();
    }
    Ok(())
}
