//! The same run on any ranks and engine.

use std::process::Command;

use nilas_tests::{Need, Result, Suite, mpiexec, run};

use crate::{column, icevae};

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::OpenMpi], three_ranks_mpi_shards_and_accumulation_agree);
    suite.test(a_sharded_run_resumes_on_fewer_ranks);
}

fn train(out: &str, more: &str) -> Command {
    icevae(&format!("train --task tiny --accelerator cpu --max_steps 24 --out {out} {more}"))
}

fn error_of(out: &str, mut command: Command) -> Result<f64> {
    run(&mut command)?.succeeded();
    Ok(*column(out, "val_l1_loss")?.last().unwrap())
}

const SHARDED: &str = "--set shard_optimizer=true";

fn three_ranks_mpi_shards_and_accumulation_agree() -> Result<()> {
    let alone = error_of("alone", train("alone", "--accumulate_grad_batches 3"))?;
    let sharded = format!("--engine mpi {SHARDED}");
    for (out, command) in [
        ("ranks", train("ranks", "--devices 3")),
        ("mpi", mpiexec(Need::OpenMpi, 3, &train("mpi", "--devices 3 --engine mpi"))),
        ("shards", train("shards", &format!("--devices 3 {SHARDED}"))),
        ("parameters", train("parameters", "--devices 3 --set shard_parameters=true")),
        ("mpi-shards", mpiexec(Need::OpenMpi, 3, &train("mpi-shards", &sharded))),
    ] {
        let error = error_of(out, command)?;
        println!("{out}: {error} against {alone}");
        assert!((error - alone).abs() < 1e-3 * alone, "{out}: {error} against {alone}");
    }
    Ok(())
}

fn a_sharded_run_resumes_on_fewer_ranks() -> Result<()> {
    let unbroken = error_of(
        "three",
        train("three", &format!("--devices 3 {SHARDED} --checkpoint_every_n_steps 16")),
    )?;
    let from = "--resume three/checkpoints/epoch=0-step=16.ckpt";
    let outcome = run(&mut train("two", &format!("--devices 2 {SHARDED} {from}")))?.succeeded();
    assert!(outcome.stderr.contains("Resuming at step 16"), "{outcome}");
    let resumed = *column("two", "val_l1_loss")?.last().unwrap();
    assert!((resumed - unbroken).abs() < 1e-3 * unbroken, "{resumed} against {unbroken}");
    Ok(())
}
