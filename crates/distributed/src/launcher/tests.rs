use super::*;

fn detect(job: Job, environment: &str) -> Result<Option<Seat>> {
    let pairs: Vec<_> =
        environment.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
    let find = |name: &str| {
        pairs.iter().rfind(|(known, _)| *known == name).map(|(_, value)| value.to_string())
    };
    Seat::detect(&job, &Variables(&find))
}

/// Rank, ranks, local rank, and the address of the rendezvous unless the job is on one machine.
fn place(environment: &str) -> (Launcher, [usize; 3], Option<String>) {
    let seat = detect(Job::cpu(1), environment).unwrap().unwrap();
    let address = (!seat.one_machine)
        .then(|| format!("{}:{}", seat.host.unwrap_or_default(), seat.port.unwrap_or(0)));
    (seat.launcher, [seat.rank, seat.ranks, seat.local_rank], address)
}

const SRUN: &str = "SLURM_NTASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_JOB_ID=987654 SLURM_JOB_NAME=ice";

#[test]
fn slurms_node_lists_give_their_first_host() {
    for (list, first) in [
        ("a,b", "a"),
        ("node[01-04]", "node01"),
        ("node[7,9-12],gpu1", "node7"),
        ("gpu-a.example,gpu[2-3]", "gpu-a.example"),
        ("rack[1-2]-n[003-006,009],gpu7", "rack1-n003"),
        ("n[10-11]-ib", "n10-ib"),
    ] {
        let expected = (Launcher::Srun, [5, 8, 1], Some(format!("{first}:22654")));
        assert_eq!(place(&format!("{SRUN} SLURM_NODELIST={list}")), expected);
    }
    assert_eq!(place(&format!("{SRUN} SLURM_NODELIST=n[07]")).2, None);
    for list in ["n[1-", "n[]", "n]1", ",a", "n[x]"] {
        let error = detect(Job::cpu(1), &format!("{SRUN} SLURM_NODELIST={list}")).unwrap_err();
        assert!(error.to_string().contains("node list"), "{error}");
    }
}

#[test]
fn a_slurm_step_has_its_own_hosts_and_port() {
    let step = format!(
        "{SRUN} SLURM_NODELIST=n[1-9] SLURM_STEP_NODELIST=n[4-5] SLURM_STEP_ID=2 ENVIRONMENT=BATCH"
    );
    assert_eq!(place(&step).2.unwrap(), "n4:22656");
    assert_eq!(place(&format!("{step} MASTER_ADDR=m MASTER_PORT=7")).2.unwrap(), "m:7");
    assert_eq!(place(&format!("{step} SLURM_NNODES=9 SLURM_STEP_NUM_NODES=1")).2, None);
}

#[test]
fn scripts_shells_and_lone_tasks_launch_their_own_ranks() {
    for more in [
        "ENVIRONMENT=BATCH",
        "SLURM_JOB_NAME=bash",
        "SLURM_JOB_NAME=interactive",
        "SLURM_STEP_ID=4294967290",
        "SLURM_NTASKS=1 SLURM_PROCID=0",
        "SLURM_PROCID=",
    ] {
        assert_eq!(detect(Job::cpu(2), &format!("{SRUN} {more}")).unwrap(), None, "{more}");
    }
    assert_eq!(detect(Job::cpu(2).num_nodes(2), &format!("{SRUN} NODE_RANK=1")).unwrap(), None);
}

#[test]
fn torchrun_and_mpiexec_win_inside_an_allocation() {
    let torchrun = "TORCHELASTIC_RUN_ID=x RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=m MASTER_PORT=29500";
    assert_eq!(
        place(&format!("{SRUN} {torchrun}")),
        (Launcher::Torchrun, [3, 4, 1], Some("m:29501".into()))
    );
    assert_eq!(place(&format!("{torchrun} NILAS_PORT=9")).2.unwrap(), "m:9");
    let hydra = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3";
    assert_eq!(place(&format!("{SRUN} {hydra}")), (Launcher::Mpiexec, [2, 3, 2], None));
    // These are what `srun --mpi=pmi2` adds.
    assert_eq!(place(&format!("{SRUN} PMI_RANK=5 PMI_SIZE=8")).0, Launcher::Srun);
}

#[test]
fn our_launcher_numbers_ranks_by_machine() {
    let rank =
        |more| detect(Job::cpu(4).num_nodes(3), &format!("{FOLDER}=/f {LOCAL_RANK}=1 {more}"));
    let seat = rank("NODE_RANK=2 MASTER_ADDR=m").unwrap().unwrap();
    assert_eq!((seat.rank, seat.ranks, seat.local_rank, seat.port), (9, 12, 1, Some(12910)));
    for (more, word) in [
        ("", "NODE_RANK isn't set"),
        ("NODE_RANK=3", "num_nodes is 3"),
        ("NODE_RANK=0 MASTER_PORT=70000", "MASTER_PORT"),
    ] {
        assert!(rank(more).unwrap_err().to_string().contains(word), "{more}");
    }
    assert!(detect(Job::cpu(1), &format!("{SRUN} SLURM_PROCID=8")).is_err());
}

#[test]
fn a_step_that_srun_starts_under_salloc_has_ranks() {
    for name in ["interactive", "bash"] {
        assert_eq!(
            place(&format!("{SRUN} SLURM_JOB_NAME={name} SLURM_STEP_ID=0")).0,
            Launcher::Srun
        );
    }
}

#[test]
fn beside_a_port_that_torchrun_was_handed_we_take_one_that_no_connection_gets() {
    let torchrun =
        "TORCHELASTIC_RUN_ID=x RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=m";
    for (theirs, ours) in [(12_910, "m:12911"), (41_235, "m:16235"), (65_535, "m:20535")] {
        assert_eq!(place(&format!("{torchrun} MASTER_PORT={theirs}")).2.unwrap(), ours);
    }
}
