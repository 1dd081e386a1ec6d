//! Ranks that stall, leave, fail or get out of step, on each engine.

use std::process::Command;

use burn::tensor::Tensor;
use nilas_core::Error;
use nilas_tests::{Need, Place, Result, Suite, mpiexec, program, run};
use rustix::process::{Signal, getpid, kill_process};

use super::{launch, on_cpus, on_gpu};
use crate::support::{quiet, values, variable};
use crate::toy::{Toy, loader, script};

pub fn register(suite: &mut Suite) {
    suite.program(misbehave);
    suite.test(the_built_in_engine_names_the_rank_at_fault);
    suite.test_with(&[Need::OpenMpi], open_mpi_names_the_rank_at_fault);
    suite.test_with(&[Need::Mpich], mpich_names_the_rank_at_fault);
    suite.test_with(&[Need::Gpu], nccl_names_a_rank_that_hangs);
    suite.test_with(&[Need::Gpu], nccl_names_a_rank_that_is_stopped_or_killed);
    suite.program(stall_alone);
    suite.test(the_stall_of_an_only_rank_is_named);
}

fn inflict(fault: &str) {
    match fault {
        "hang" => std::thread::sleep(std::time::Duration::MAX),
        "stop" => kill_process(getpid(), Signal::STOP).unwrap(),
        "kill" => kill_process(getpid(), Signal::KILL).unwrap(),
        "leave" => std::process::exit(0),
        _ => {}
    }
}

/// The rank `CULPRIT` meets `FAULT` just before a sum, which on NCCL the others have already queued.
pub fn misbehave() -> Result<()> {
    let group = launch()?;
    let fault = variable("FAULT", String::new());
    let ones = || Tensor::<1>::ones([1000], group.device());
    values(group.all_reduce(ones())?);
    let is_culprit = group.rank() == variable("CULPRIT", 1);
    match fault.as_str() {
        "fail" if is_culprit => {
            return Err(group.abort(Error::failed("the disk is on fire")).into());
        }
        "stray" if is_culprit => group.barrier()?,
        _ => {}
    }
    let mut runner = nilas_core::Runner::new(group.device());
    runner.ranks = nilas_core::Ranks::clone(&group);
    runner.options.max_epochs = Some(2);
    runner.callbacks.push(Box::new(script(move |hook, context, _: &mut Toy| {
        if is_culprit && hook == "on_before_backward" && context.progress().global_step == 2 {
            inflict(&fault);
        }
    })));
    runner.fit(&mut Toy::new(&runner.device.clone()), &mut loader(24, 2), ())?;
    Ok(())
}

fn faults_are_named(job: impl Fn() -> Command, more: &[(&str, &[&str])]) -> Result<()> {
    let common: [(&str, &[&str]); 4] = [
        ("hang", &["rank 1", "step 2"]),
        ("leave", &["rank 1", "step 2"]),
        ("fail", &["rank 1: the disk is on fire"]),
        ("stray", &["out of step", "a barrier"]),
    ];
    for (fault, words) in common.iter().chain(more) {
        let outcome = run(job().envs([("FAULT", *fault), ("TIMEOUT", "6")]))?;
        // MPICH's mpiexec exits with the signal that it ended the other ranks by.
        let status =
            if outcome.stdout.contains("BAD TERMINATION") { outcome.status.max(1) } else { 1 };
        outcome.failed(status, words);
    }
    Ok(())
}

fn the_built_in_engine_names_the_rank_at_fault() -> Result<()> {
    faults_are_named(
        || on_cpus(misbehave, 3),
        &[("kill", &["rank 1 was killed"]), ("stop", &["nothing has been heard", "rank 1"])],
    )?;
    run(on_cpus(misbehave, 3).envs([("FAULT", "stop"), ("CULPRIT", "0"), ("TIMEOUT", "6")]))?
        .failed(1, &["from rank 0", "step 2"]);
    Ok(())
}

fn mpi_names_the_rank_at_fault(mpi: Need) -> Result<()> {
    faults_are_named(
        || mpiexec(mpi, 3, &program(misbehave)),
        &[("stop", &["nothing has been heard", "rank 1", "step 2"])],
    )
}

fn open_mpi_names_the_rank_at_fault() -> Result<()> {
    mpi_names_the_rank_at_fault(Need::OpenMpi)
}

fn mpich_names_the_rank_at_fault() -> Result<()> {
    mpi_names_the_rank_at_fault(Need::Mpich)
}

/// Long enough for a busy machine to compile the kernels in.
const GPU_TIMEOUT: (&str, &str) = ("TIMEOUT", "40");

fn nccl_names_a_rank_that_hangs() -> Result<()> {
    run(on_gpu(misbehave, 2).envs([("FAULT", "hang"), GPU_TIMEOUT]))?
        .failed(1, &["rank 1", "step 2"]);
    Ok(())
}

fn nccl_names_a_rank_that_is_stopped_or_killed() -> Result<()> {
    run(on_gpu(misbehave, 2).envs([("FAULT", "stop"), GPU_TIMEOUT]))?
        .failed(1, &["nothing has been heard", "rank 1", "step 2"]);
    run(on_gpu(misbehave, 2).envs([("FAULT", "kill"), GPU_TIMEOUT]))?
        .failed(1, &["rank 1 was killed"]);
    Ok(())
}

fn stall_alone() -> Result<()> {
    let stall = script(|hook, context, _: &mut Toy| {
        if hook == "on_after_backward"
            && context.progress().global_step == 3
            && std::fs::create_dir(variable("FAULT", String::new())).is_ok()
        {
            // A pulse has to tell the supervisor where this is.
            std::thread::sleep(std::time::Duration::from_millis(700));
            inflict(&variable("FAULT", String::new()));
        }
    });
    let builder = quiet(Place::Cpu, 1)
        .toml("timeout = 2\nmax_epochs = 1")?
        .max_restarts(variable("RESTARTS", 0));
    let mut trainer = builder.callback(stall).build()?;
    trainer.fit(&mut Toy::new(trainer.device()), &mut loader(24, 2), ())?;
    // Outside a stage, the program may take its time.
    std::thread::sleep(std::time::Duration::from_secs(5));
    Ok(())
}

fn the_stall_of_an_only_rank_is_named() -> Result<()> {
    run(program(stall_alone).env("FAULT", "hang"))?
        .failed(1, &["rank 0, at step 3, in on_after_backward", "no progress for 2s"]);
    // Only a supervisor can see a process that is stopped.
    let outcome = run(program(stall_alone).envs([("FAULT", "stop"), ("RESTARTS", "1")]))?;
    outcome.failed(
        0,
        &["rank 0 has been stopped for 2s, at step 3, in on_after_backward", "Restarting"],
    );
    Ok(())
}
