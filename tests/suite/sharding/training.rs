//! A sharded run trains what an unsharded one does.

use std::process::Command;

use nilas_tests::{Need, Place, Result, Suite, mpiexec, run};

use super::job::{Ending, job};
use crate::support::assert_close;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(a_sharded_run_matches_an_unsharded_one);
    suite.on_each_device(so_it_does_in_other_precisions);
    suite.on_each_device(pairs_of_ranks_can_each_hold_a_copy);
    suite.test_with(&[Need::OpenMpi], open_mpi_carries_shards);
    suite.test_with(&[Need::Mpich], mpich_carries_shards);
    suite.test(the_bytes_sent_are_those_of_the_formula);
    suite.test(what_sharding_cant_do_is_an_error);
}

/// Each step's change of the weights is compared, since the weights themselves hardly move.
fn compare(
    start: impl Fn(&str) -> Command,
    (features, sharded): (&str, &str),
    tolerance: f64,
) -> Result<Ending> {
    let end = |features: &str, epochs: &str| {
        Ok::<_, anyhow::Error>(Ending::of(run(start(features).env("EPOCHS", epochs))?))
    };
    let (first, whole) = (end(features, "0")?.flat(), end(features, "2")?);
    let found = end(&format!("{features} {sharded}"), "2")?;
    let change = |ending: &Ending| {
        ending.flat().iter().zip(&first).map(|(now, first)| now - first).collect::<Vec<_>>()
    };
    assert_close(
        &format!("the change with {features}"),
        &change(&found),
        &change(&whole),
        tolerance,
    );
    assert_eq!((found.metrics.len(), found.skipped_updates), (5, whole.skipped_updates));
    for (found, whole) in found.metrics.iter().zip(&whole.metrics) {
        assert_close(&format!("a metric with {features}"), &[*found], &[*whole], tolerance);
    }
    Ok(found)
}

fn a_sharded_run_matches_an_unsharded_one(place: Place) -> Result<()> {
    for (ranks, features, accumulate) in [
        (2, "", "1"),
        (3, "detours clipping", "2"),
        (3, "recompute detours averaging", "1"),
        (2, "lora recompute clipping", "3"),
    ] {
        let start = |features: &str| {
            let mut command = job(place, ranks, features);
            command.env("ACCUMULATE", accumulate);
            command
        };
        compare(start, (features, "shards"), 1e-4)?;
    }
    Ok(())
}

fn so_it_does_in_other_precisions(place: Place) -> Result<()> {
    let start = |features: &str| job(place, 2, features);
    assert!(
        compare(start, ("16-mixed overflow recompute clipping", "shards"), 5e-3)?.skipped_updates
            > 0
    );
    compare(start, ("bf16-mixed bf16-gradients lora", "shards"), 4e-2)?;
    if place == Place::Cpu {
        compare(start, ("bf16-true", "shards"), 4e-2)?;
        compare(start, ("64-true clipping", "shards"), 1e-5)?;
    }
    Ok(())
}

fn pairs_of_ranks_can_each_hold_a_copy(place: Place) -> Result<()> {
    compare(
        |features| job(place, 4, features),
        ("recompute detours clipping", "shards pairs"),
        1e-4,
    )
    .map(drop)
}

fn mpi_carries_shards(mpi: Need) -> Result<()> {
    for (ranks, sharded) in [(2, "shards"), (3, "shards"), (4, "shards pairs")] {
        let start = |features: &str| mpiexec(mpi, ranks, &job(Place::Cpu, 1, features));
        compare(start, ("mpi recompute detours clipping", sharded), 1e-4)?;
    }
    let start = |ranks, root: &str| {
        mpiexec(mpi, ranks, job(Place::Cpu, 1, "mpi shards saving").env("ROOT", root))
    };
    super::checkpoints::assert_resumes_to_the_bit(|root| start(3, root), "FAIL_AT")
}

fn open_mpi_carries_shards() -> Result<()> {
    mpi_carries_shards(Need::OpenMpi)
}

fn mpich_carries_shards() -> Result<()> {
    mpi_carries_shards(Need::Mpich)
}

/// Counted by the system, as what a rank writes to its sockets in one step.
fn the_bytes_sent_are_those_of_the_formula() -> Result<()> {
    let (ranks, width) = (3.0, 300.0);
    let [blocks, table] = [3.0 * 2.0 * width * (width + 14.0), 41.0 * width];
    for (features, bytes) in [
        ("", 8.0 * (blocks + table)),
        ("bf16-mixed", 6.0 * blocks + 8.0 * table),
        ("bf16-mixed recompute", 8.0 * (blocks + table)),
        ("bf16-mixed recompute bf16-gradients", 6.0 * (blocks + table)),
    ] {
        let mut command = job(Place::Cpu, ranks as usize, &format!("shards traffic {features}"));
        let outcome = run(command.env("WIDTH", width.to_string()).env("EPOCHS", "1"))?.succeeded();
        let sent: Vec<f64> = outcome
            .stdout
            .lines()
            .filter_map(|line| line.strip_prefix("sent ")?.parse().ok())
            .collect();
        let share = (sent[2] - sent[1]) / (bytes * (ranks - 1.0) / ranks);
        assert!((1.0..1.02).contains(&share), "{features}: {share} of the formula, {sent:?}");
    }
    Ok(())
}

fn what_sharding_cant_do_is_an_error() -> Result<()> {
    for (ranks, features, words) in [
        (2, "sgd", "needs one of Nilas's optimizers"),
        (3, "pairs", "doesn't divide 3 ranks"),
        (2, "replacement", "detour.weight is sharded, and a step has replaced"),
        (2, "saving apart", "all machines must share the run's folder"),
        (2, "lone-use", "in which all ranks must take part"),
        (2, "teacher", "words.weight is sharded, and a step has replaced or frozen"),
    ] {
        run(&mut job(Place::Cpu, ranks, &format!("shards {features}")))?.failed(1, &[words]);
    }
    Ok(())
}
