//! SIGTERM, SIGHUP, SIGUSR1 and Ctrl-C, which a fit answers after its current step or batch.

use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::flag;

use super::job_status::note_interruption;
use crate::base::notice::{notify, warn};
use crate::{Error, Result};

/// What has arrived since the ranks last agreed.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Arrivals {
    /// The number of a signal that ends the run, or 0.
    pub ending: usize,
    pub save: bool,
}

impl Arrivals {
    pub fn any(self) -> bool {
        self.ending > 0 || self.save
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            ending: if self.ending > 0 { self.ending } else { other.ending },
            save: self.save || other.save,
        }
    }
}

/// Whether SIGHUP was ignored when this was first asked, as it is under `nohup`. It then stays so.
pub fn ignores_hangups() -> bool {
    static IGNORES: OnceLock<bool> = OnceLock::new();
    *IGNORES.get_or_init(|| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
        let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
        // Where the system doesn't tell, a handler might undo `nohup`.
        mask.is_none_or(|mask| mask & (1 << (SIGHUP - 1)) != 0)
    })
}

#[derive(Default)]
struct Flags {
    /// While no fit listens, the signals do what they usually do.
    idle: Arc<AtomicBool>,
    interrupted: Arc<AtomicBool>,
    terminated: Arc<AtomicBool>,
    hung_up: Arc<AtomicBool>,
    save: Arc<AtomicBool>,
    listeners: AtomicUsize,
}

impl Flags {
    /// Handlers run in the order of their registration, and can't be removed.
    fn register() -> std::io::Result<Self> {
        let flags = Self::default();
        flags.idle.store(true, SeqCst);
        let mut handled = vec![
            (SIGINT, &flags.interrupted),
            (SIGTERM, &flags.terminated),
            (SIGUSR1, &flags.save),
        ];
        if !ignores_hangups() {
            handled.push((SIGHUP, &flags.hung_up));
        }
        for (signal, arrived) in handled {
            flag::register_conditional_default(signal, Arc::clone(&flags.idle))?;
            if signal == SIGINT {
                flag::register_conditional_shutdown(signal, 128 + signal, Arc::clone(arrived))?;
            }
            flag::register(signal, Arc::clone(arrived))?;
        }
        Ok(flags)
    }
}

pub(crate) struct SignalListener(&'static Flags);

impl SignalListener {
    pub fn new() -> Result<Self> {
        static FLAGS: OnceLock<std::io::Result<Flags>> = OnceLock::new();
        let flags = FLAGS.get_or_init(Flags::register).as_ref().map_err(Error::failed)?;
        if flags.listeners.fetch_add(1, SeqCst) == 0 {
            for flag in
                [&flags.interrupted, &flags.terminated, &flags.hung_up, &flags.save, &flags.idle]
            {
                flag.store(false, SeqCst);
            }
        }
        Ok(Self(flags))
    }

    pub fn has_any(&self) -> bool {
        let Flags { interrupted, terminated, hung_up, save, .. } = self.0;
        [interrupted, terminated, hung_up, save].iter().any(|arrived| arrived.load(SeqCst))
    }

    pub fn take(&self) -> Arrivals {
        let endings = [
            (SIGINT, &self.0.interrupted),
            (SIGTERM, &self.0.terminated),
            (SIGHUP, &self.0.hung_up),
        ];
        let ending = endings.iter().find(|(_, arrived)| arrived.load(SeqCst));
        Arrivals {
            ending: ending.map_or(0, |(signal, _)| *signal as usize),
            save: self.0.save.swap(false, SeqCst),
        }
    }
}

impl Drop for SignalListener {
    fn drop(&mut self) {
        if self.0.listeners.fetch_sub(1, SeqCst) == 1 {
            self.0.idle.store(true, SeqCst);
        }
    }
}

/// Under SLURM, asks once for the job to be queued again. SLURM then ends this one with SIGTERM.
pub(crate) fn requeue() {
    static ASKED: AtomicBool = AtomicBool::new(false);
    let variable = |name| std::env::var(name).ok();
    let of_array = variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID"));
    let job = of_array.map(|(job, task)| format!("{job}_{task}")).or(variable("SLURM_JOB_ID"));
    let Some(job) = job.filter(|_| !ASKED.swap(true, SeqCst)) else { return };
    match Command::new("scontrol").args(["requeue", &job]).status() {
        Ok(status) if status.success() => {
            note_interruption();
            notify(format!("Requeued the SLURM job {job}."));
        }
        Ok(status) => warn(format!("scontrol requeue {job} failed ({status})")),
        Err(cause) => warn(format!("can't run scontrol to requeue the job {job}: {cause}")),
    }
}
