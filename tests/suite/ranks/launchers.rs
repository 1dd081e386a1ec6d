//! Our launcher on several machines, torchrun and SLURM.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use nilas_tests::{Need, Outcome, Result, Running, Suite, mpiexec, program, run, wait_until};
use nilas_trainer::{Accelerator, Trainer};

use super::conformance::{assert_conforms, conform};
use super::failures::misbehave;
use super::{free_port, launch, on_cpus, on_gpu, torchrun};

pub fn register(suite: &mut Suite) {
    suite.program(count_off);
    suite.test(slurms_tasks_form_a_job_and_many_jobs_start_at_once);
    suite.test(the_rendezvous_names_the_missing_and_turns_strays_away);
    suite.test(a_task_that_dies_is_named_once);
    suite.test(what_cant_work_is_refused_at_once);
    suite.test_with(&[Need::Python], torchruns_ranks_form_a_job);
    suite.test_with(&[Need::OpenMpi], mpiexecs_ranks_can_take_the_built_in_engine);
    suite.test_with(&[Need::Gpu], two_launcher_groups_form_one_nccl_job);
    suite.program(count_with_a_trainer);
    suite.test_with(&[Need::Gpu], slurms_tasks_may_each_see_their_own_gpu_alone);
    suite.test_with(&[Need::Gpu], nccl_may_be_told_not_to_block);
    suite.test_with(&[Need::Gpu], a_launcher_group_hears_of_the_others_failure);
    suite.test_with(&[Need::Gpu, Need::Python], torchruns_ranks_form_an_nccl_job);
    suite.test_with(&[Need::Gpu, Need::Python], two_torchrun_agents_form_an_nccl_job);
}

/// Prints the `TAG` and the local rank of each rank. Asking for the job twice is no error.
fn count_off() -> Result<()> {
    let _ = launch()?;
    let group = launch()?;
    let all = group.all_gather_object(format!(
        "{}{}",
        std::env::var("TAG").unwrap_or_default(),
        group.local_rank()
    ))?;
    if group.rank() == 0 {
        println!("{}", all.join(" "));
    }
    Ok(())
}

/// With the variables that `srun` gives a task on one machine.
fn task(mut command: Command, job: u32, rank: usize, ranks: usize) -> Result<Running> {
    let job = std::process::id() * 100 + job;
    command.envs([
        ("SLURM_JOB_NAME", "ice"),
        ("SLURM_NODELIST", "node[07]"),
        ("SLURM_NODEID", "0"),
        ("SLURM_STEP_ID", "0"),
    ]);
    command.env("SLURM_JOB_ID", job.to_string()).env("SLURM_NTASKS", ranks.to_string());
    command.env("TMPDIR", std::env::current_dir()?);
    Running::start(
        command.envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, rank.to_string()))),
    )
}

fn with(mut command: Command, name: &str, value: impl ToString) -> Command {
    command.env(name, value.to_string());
    command
}

/// As one, with the highest status.
fn finish(all: impl IntoIterator<Item = Result<Running>>) -> Result<Outcome> {
    let mut sum = Outcome { status: 0, stdout: String::new(), stderr: String::new() };
    for running in all.into_iter().collect::<Result<Vec<_>>>()? {
        let Outcome { status, stdout, stderr } = running.finish()?;
        sum.status = sum.status.max(status);
        sum.stdout = sum.stdout + &stdout;
        sum.stderr = sum.stderr + &stderr;
    }
    Ok(sum)
}

fn slurms_tasks_form_a_job_and_many_jobs_start_at_once() -> Result<()> {
    let tasks = (0..18).map(|index| {
        task(with(program(count_off), "TAG", index / 3), index / 3, index as usize % 3, 3)
    });
    let own = (6..12).map(|job| Running::start(&mut with(on_cpus(count_off, 3), "TAG", job)));
    let expected: String = (0..12).map(|job| format!("{job}0 {job}1 {job}2\n")).collect();
    assert_eq!(finish(tasks.chain(own))?.succeeded().stdout, expected);
    assert_eq!(std::fs::read_dir(".")?.count(), 0, "sockets were left behind");
    Ok(())
}

fn the_rendezvous_names_the_missing_and_turns_strays_away() -> Result<()> {
    let brief = || with(program(count_off), "TIMEOUT", 3);
    finish([0, 2].map(|rank| task(brief(), 0, rank, 4)))?
        .failed(1, &["ranks 1, 3 didn't join the job within 3s"]);
    finish([task(brief(), 1, 1, 2)])?.failed(1, &["rank 0 hasn't opened the rendezvous"]);

    let first = task(program(count_off), 2, 0, 2);
    // The socket's file is there a moment before it takes calls.
    let call_hub = || {
        let mut folders = std::fs::read_dir(".").ok()?.flatten();
        folders.find_map(|folder| UnixStream::connect(folder.path().join("hub")).ok())
    };
    assert!(wait_until(Duration::from_secs(60), || call_hub().is_some()));
    let mut stray = call_hub().unwrap();
    stray.write_all(b"{\"rank\": 1}\n")?;
    finish([task(program(count_off), 2, 1, 3)])?
        .failed(1, &["refused", "a job of 2, and rank 1 one of 3"]);
    assert_eq!(finish([first, task(program(count_off), 2, 1, 2)])?.succeeded().stdout, "0 1\n");
    Ok(())
}

fn a_task_that_dies_is_named_once() -> Result<()> {
    for culprit in [0, 2] {
        let doomed = || with(with(program(misbehave), "FAULT", "kill"), "CULPRIT", culprit);
        finish([0, 1, 2].map(|rank| task(doomed(), culprit, rank, 3)))?
            .failed(137, &[&format!("rank {culprit}"), "step 2"]);
    }
    Ok(())
}

fn what_cant_work_is_refused_at_once() -> Result<()> {
    let several = "TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1";
    for (variables, words) in [
        ("NODES=2 NODE_RANK=0", "the built-in engine stays within one machine"),
        ("NODES=2 ENGINE=local", "the built-in engine stays within one machine"),
        (several, "the built-in engine stays within one machine"),
        ("NODES=0", "at least 1"),
        ("RANKS=2 ENGINE=mpi", "mpiexec -n 2"),
        ("TORCHELASTIC_RUN_ID=a RANK=x", "RANK is \"x\""),
        (
            "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 NILAS_MPI_LIBRARY=absent.so",
            "MPI can't be loaded",
        ),
    ] {
        run(program(count_off).envs(variables.split(' ').filter_map(|pair| pair.split_once('='))))?
            .failed(1, &[words]);
    }
    Ok(())
}

fn torchruns_ranks_form_a_job() -> Result<()> {
    let arguments =
        format!("--nproc-per-node=3 --master-addr=127.0.0.1 --master-port={}", free_port()?);
    assert_eq!(run(&mut torchrun(&program(count_off), &arguments))?.succeeded().stdout, "0 1 2\n");
    Ok(())
}

fn mpiexecs_ranks_can_take_the_built_in_engine() -> Result<()> {
    let outcome = run(mpiexec(Need::OpenMpi, 3, &program(count_off)).env("ENGINE", "local"))?;
    assert_eq!(outcome.succeeded().stdout, "0 1 2\n");
    Ok(())
}

fn node(mut command: Command, number: usize, port: u16) -> Result<Running> {
    command
        .envs([("NODES", "2"), ("MASTER_ADDR", "127.0.0.1")])
        .env("MASTER_PORT", port.to_string());
    Running::start(command.env("NODE_RANK", number.to_string()))
}

fn two_launcher_groups_form_one_nccl_job() -> Result<()> {
    let port = free_port()?;
    assert_eq!(
        finish([1, 0].map(|number| node(on_gpu(count_off, 2), number, port)))?.succeeded().stdout,
        "0 1 0 1\n"
    );
    finish([0, 1].map(|number| node(on_gpu(conform, 1), number, port)))
        .map(|outcome| assert_conforms(outcome, 2))
}

fn count_with_a_trainer() -> Result<()> {
    let builder = Trainer::<crate::toy::Toy>::builder().accelerator(Accelerator::Cuda).devices(2);
    let trainer = builder.enable_logging(false).enable_checkpointing(false).build()?;
    println!("{}", trainer.world_size());
    Ok(())
}

/// As under `--gpus-per-task=1`. Both have the same one here, which NCCL allows only to different hosts.
fn slurms_tasks_may_each_see_their_own_gpu_alone() -> Result<()> {
    let tasks = [0, 1].map(|rank| {
        let mut command = with(program(count_with_a_trainer), "NCCL_HOSTID", rank);
        command.envs([
            ("CUDA_VISIBLE_DEVICES", "0"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
        ]);
        task(command, 0, rank, 2)
    });
    assert_eq!(finish(tasks)?.succeeded().stdout, "2\n2\n");
    Ok(())
}

/// The watchdog's thread and the rank's own then both ask NCCL for its state.
fn nccl_may_be_told_not_to_block() -> Result<()> {
    run(on_gpu(conform, 2).env("NCCL_COMM_BLOCKING", "0"))
        .map(|outcome| assert_conforms(outcome, 2))
}

fn a_launcher_group_hears_of_the_others_failure() -> Result<()> {
    let port = free_port()?;
    // Between machines every message goes through NCCL, so rank 0 waits inside it.
    let hanging = || with(with(on_gpu(misbehave, 1), "FAULT", "hang"), "TIMEOUT", 40);
    for group in [0, 1].map(|number| node(hanging(), number, port)) {
        group?.finish()?.failed(1, &["rank 1", "step 2", "40s"]);
    }
    Ok(())
}

fn torchruns_ranks_form_an_nccl_job() -> Result<()> {
    let arguments =
        format!("--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={}", free_port()?);
    run(&mut torchrun(&on_gpu(conform, 2), &arguments)).map(|outcome| assert_conforms(outcome, 2))
}

fn two_torchrun_agents_form_an_nccl_job() -> Result<()> {
    let shared = format!(
        "--nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={}",
        free_port()?
    );
    let agents = [0, 1].map(|node| {
        Running::start(&mut torchrun(
            &on_gpu(count_off, 1),
            &format!("{shared} --node-rank={node}"),
        ))
    });
    assert_eq!(finish(agents)?.succeeded().stdout, "0 0\n");
    Ok(())
}
