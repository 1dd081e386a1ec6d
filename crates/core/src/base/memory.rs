//! Sees that memory will run out before an allocation aborts the process, or the kernel kills it.

use super::error::{Error, Result};

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// What the machine and the process's control group have, where the system tells.
fn host_bytes() -> Option<u64> {
    let info = read("/proc/meminfo");
    let field = |name| {
        let line = info.lines().find_map(|line| line.strip_prefix(name))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    };
    let machine = field("MemTotal:")? + field("SwapTotal:").unwrap_or(0);
    let group = read("/proc/self/cgroup");
    let group = group.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    let limit = |folder: &std::path::Path| {
        read(&format!("/sys/fs/cgroup{}/memory.max", folder.display())).trim().parse().ok()
    };
    std::path::Path::new(group).ancestors().filter_map(limit).chain([machine]).min()
}

/// Fails if `what` needs more `bytes` of the host's memory than there can be.
pub fn check_memory(bytes: u64, what: impl FnOnce() -> String) -> Result<()> {
    /// Below this, looking isn't worth its time.
    const SMALL: u64 = 64 << 20;
    // Reserving touches no page, and fails under a limit on the address space.
    let can_reserve =
        || usize::try_from(bytes).is_ok_and(|len| Vec::<u8>::new().try_reserve(len).is_ok());
    if bytes < SMALL || (host_bytes().is_none_or(|most| bytes <= most) && can_reserve()) {
        return Ok(());
    }
    let size = indicatif::HumanBytes(bytes);
    Err(Error::invalid(format!(
        "{} needs {size} of memory, and this process can't get that much",
        what()
    )))
}
