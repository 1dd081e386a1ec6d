//! SIGTERM, SIGUSR1 and Ctrl-C, which a fit answers at its next step boundary.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag;

use crate::{Error, Result};

/// What has arrived since the ranks last agreed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::fit) struct Arrivals {
    /// The number of a signal that ends the run, or 0.
    pub ending: usize,
    pub save: bool,
}

#[derive(Default)]
struct Flags {
    /// While no fit listens, the signals do what they usually do.
    idle: Arc<AtomicBool>,
    interrupted: Arc<AtomicBool>,
    terminated: Arc<AtomicBool>,
    save: Arc<AtomicBool>,
    listeners: AtomicUsize,
}

impl Flags {
    /// Handlers run in the order of their registration, and can't be removed.
    fn register() -> std::io::Result<Self> {
        let flags = Self::default();
        flags.idle.store(true, SeqCst);
        for (signal, arrived) in
            [(SIGINT, &flags.interrupted), (SIGTERM, &flags.terminated), (SIGUSR1, &flags.save)]
        {
            flag::register_conditional_default(signal, Arc::clone(&flags.idle))?;
            if signal == SIGINT {
                flag::register_conditional_shutdown(signal, 128 + signal, Arc::clone(arrived))?;
            }
            flag::register(signal, Arc::clone(arrived))?;
        }
        Ok(flags)
    }
}

pub(super) struct Listener(&'static Flags);

impl Listener {
    pub fn new() -> Result<Self> {
        static FLAGS: OnceLock<std::io::Result<Flags>> = OnceLock::new();
        let flags = FLAGS.get_or_init(Flags::register).as_ref().map_err(Error::failed)?;
        if flags.listeners.fetch_add(1, SeqCst) == 0 {
            for flag in [&flags.interrupted, &flags.terminated, &flags.save, &flags.idle] {
                flag.store(false, SeqCst);
            }
        }
        Ok(Self(flags))
    }

    pub fn take(&self) -> Arrivals {
        let endings = [(SIGINT, &self.0.interrupted), (SIGTERM, &self.0.terminated)];
        let ending = endings.iter().find(|(_, arrived)| arrived.load(SeqCst));
        Arrivals {
            ending: ending.map_or(0, |(signal, _)| *signal as usize),
            save: self.0.save.swap(false, SeqCst),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.0.listeners.fetch_sub(1, SeqCst) == 1 {
            self.0.idle.store(true, SeqCst);
        }
    }
}

/// Under SLURM, asks once for the job to be queued again. SLURM then ends this one with SIGTERM.
pub(super) fn requeue() {
    static ASKED: AtomicBool = AtomicBool::new(false);
    let variable = |name| std::env::var(name).ok();
    let of_array = variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID"));
    let job = of_array.map(|(job, task)| format!("{job}_{task}")).or(variable("SLURM_JOB_ID"));
    let Some(job) = job.filter(|_| !ASKED.swap(true, SeqCst)) else { return };
    crate::notify(&match Command::new("scontrol").args(["requeue", &job]).status() {
        Ok(status) if status.success() => format!("Requeued the SLURM job {job}."),
        Ok(status) => format!("warning: scontrol requeue {job} failed ({status})"),
        Err(cause) => format!("warning: can't run scontrol to requeue the job {job}: {cause}"),
    });
}
