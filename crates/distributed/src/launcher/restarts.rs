//! Reads from the environment whether the job has been started again, and which job it is.
//!
//! Launchers nest: SLURM may requeue a script that runs a lone process, torchrun or our own launcher.

use std::path::PathBuf;

use super::Variables;
use crate::supervisor::protocol::RESTARTS;

/// The number of restarts, by all launchers together.
pub(crate) fn restarts(variables: &Variables) -> u64 {
    let count = |name| variables.text(name)?.parse::<u64>().ok();
    let counts = [RESTARTS, "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"].map(count);
    counts.into_iter().flatten().fold(0, u64::saturating_add)
}

/// The outermost launcher's id for the job, with the program's name, since a script may run several.
pub(crate) fn job_id(variables: &Variables) -> Option<String> {
    let has_supervisor = variables.has(RESTARTS) || variables.has("TORCHELASTIC_RUN_ID");
    let job = match variables.text("SLURM_JOB_ID") {
        Some(id) => format!("SLURM job {id}"),
        None if has_supervisor => format!("launcher {}", std::os::unix::process::parent_id()),
        None => return None,
    };
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    Some(format!("{} in {job}", program.file_name().unwrap_or_default().display()))
}
