//! NCCL's report of a link that fails, with no watchdog to notice a lost rank first.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use burn::tensor::Tensor;
use nilas_core::gpu;
use nilas_kernels::device::Nccl;
use nilas_tests::{Need, Result, Running, Suite, program, wait_until};

use crate::support::{values, variable};

const RANKS: usize = 4;
const GROUP: usize = 2;
const PATIENCE: Duration = Duration::from_secs(240);

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], a_link_that_fails_between_shard_groups_is_an_error);
    suite.program(sum_until_the_other_group_is_lost);
}

fn publish(name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
    let unfinished = format!("{name}.part");
    std::fs::write(&unfinished, bytes)?;
    Ok(std::fs::rename(unfinished, name)?)
}

fn await_file(name: &str) -> Result<Vec<u8>> {
    ensure!(wait_until(PATIENCE, || Path::new(name).exists()), "nobody wrote {name}");
    Ok(std::fs::read(name)?)
}

/// The first group's own links stay whole, so only the communicator across the groups has an error.
fn a_link_that_fails_between_shard_groups_is_an_error() -> Result<()> {
    let start = |rank: usize| {
        let mut command = program(sum_until_the_other_group_is_lost);
        command.envs([("OWN_RANK", rank.to_string()), ("NCCL_HOSTID", format!("host-{rank}"))]);
        Running::start(command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]))
    };
    let mut ranks = (0..RANKS).map(start).collect::<Result<Vec<_>>>()?;
    for rank in 0..RANKS {
        assert_eq!(String::from_utf8(await_file(&format!("first-{rank}"))?)?, "4");
    }
    ranks.truncate(GROUP);
    publish("lost", "")?;
    for rank in 0..GROUP {
        let outcome = String::from_utf8(await_file(&format!("second-{rank}"))?)?;
        assert!(outcome.contains("NCCL"), "rank {rank}: {outcome}");
    }
    Ok(())
}

/// Writes the outcome of each of two sums to a file, and then waits to be killed.
fn sum_until_the_other_group_is_lost() -> Result<()> {
    let rank: usize = variable("OWN_RANK", 0);
    let device = gpu::open(0)?;
    for purpose in ["all", "within", "across"] {
        publish(&format!("{purpose}-{rank}"), Nccl::new_id()?)?;
    }
    let mut nccl = Nccl::join(&await_file("all-0")?, rank, RANKS, &device)?;
    let within = await_file(&format!("within-{}", rank - rank % GROUP))?;
    let across = await_file(&format!("across-{}", rank % GROUP))?;
    nccl.form_groups(GROUP, rank, [&within, &across])?;

    let mut start_sum = || nccl.start_sharded(GROUP, vec![(Tensor::ones([1024], &device), false)]);
    let sums = start_sum()?.finish()?;
    publish(&format!("first-{rank}"), values(sums[0].clone())[0].to_string())?;

    await_file("lost")?;
    let transfers = start_sum();
    let mut state = Ok(false);
    wait_until(PATIENCE / 4, || {
        state = transfers.as_ref().map_err(Clone::clone).and_then(|own| own.progress().is_done());
        !matches!(state, Ok(false))
    });
    let outcome = state.map_or_else(|error| error.to_string(), |done| format!("done: {done}"));
    publish(&format!("second-{rank}"), outcome)?;
    await_file("never").map(drop)
}
