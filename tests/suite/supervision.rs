//! Signals, and ranks or launchers that die or stall.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use nilas_tests::{Result, Running, Suite, run, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::logs::file_names;
use crate::resumable::command;
use crate::resume::results;

pub fn register(suite: &mut Suite) {
    suite.test(a_signal_to_any_process_saves_once_and_ends_the_job);
    suite.test(a_second_ctrl_c_exits_at_once);
    suite.test(sigusr1_saves_and_under_slurm_requeues);
    suite.test(a_dead_or_stalled_rank_is_named_with_step_and_operation);
    suite.test(a_killed_launcher_leaves_no_rank);
    suite.test(the_launcher_restarts_ranks_from_the_last_checkpoint);
}

fn three_ranks(folder: &str, settings: &str, faults: &str) -> Command {
    let mut command = command(folder, settings);
    command.envs([("RANKS", "3"), ("SAMPLES", "90"), ("FAULTS", faults)]);
    command
}

fn children(parent: Pid) -> Vec<Pid> {
    let tasks = std::fs::read_dir(format!("/proc/{parent}/task")).unwrap().flatten();
    let lists: String = tasks
        .map(|task| std::fs::read_to_string(task.path().join("children")).unwrap_or_default())
        .collect();
    lists.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)).collect()
}

/// The state's letter in `ps`; `None` once the process has ended.
fn state(process: Pid) -> Option<char> {
    let line = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    line.rsplit_once(") ")?.1.chars().next().filter(|state| *state != 'Z')
}

/// A job whose rank 1 has stopped itself in step 1, with its ranks and that one.
fn held(folder: &str) -> Result<(Running, Vec<Pid>, Pid)> {
    let job = Running::start(&mut three_ranks(folder, "", "1:1:19"))?;
    let stopped = || children(job.id()).into_iter().find(|rank| state(*rank) == Some('T'));
    assert!(wait_until(Duration::from_secs(60), || stopped().is_some()));
    let ranks = children(job.id());
    let stopped = stopped().unwrap();
    Ok((job, ranks, stopped))
}

fn all_end(ranks: &[Pid]) -> bool {
    wait_until(Duration::from_secs(10), || ranks.iter().all(|rank| state(*rank).is_none()))
}

fn a_signal_to_any_process_saves_once_and_ends_the_job() -> Result<()> {
    run(&mut three_ranks("rank", "", "0:2:2"))?.failed(130, &["saved at step 1"]);
    assert_eq!(file_names("rank/checkpoints/resume")?, [".lock", "000001.ckpt"]);
    assert!(std::fs::read_to_string("rank/report.html")?.contains("Ended at epoch 0, step 0"));

    // A terminal signals every process, and `kill` the launcher alone.
    for (folder, signal, status) in
        [("terminal", Signal::INT, 130), ("launcher", Signal::TERM, 143)]
    {
        let (job, ranks, stopped) = held(folder)?;
        job.signal(signal)?;
        ranks
            .iter()
            .filter(|_| folder == "terminal")
            .try_for_each(|rank| kill_process(*rank, signal))?;
        kill_process(stopped, Signal::CONT)?;
        job.finish()?.failed(status, &["saved at step"]);
        assert!(all_end(&ranks));
    }
    Ok(())
}

fn a_second_ctrl_c_exits_at_once() -> Result<()> {
    assert_eq!(run(command("alone", "").env("FAULTS", "0:0:2+2"))?.status, 130);
    assert_eq!(file_names("alone/checkpoints/resume")?, [".lock"]);

    let (job, ranks, _) = held("job")?;
    // Signals that arrive together count as one.
    assert!(wait_until(Duration::from_secs(10), || job.signal(Signal::INT).is_err()
        || state(job.id()).is_none()));
    assert!(job.finish()?.status == 130 && all_end(&ranks));
    Ok(())
}

fn sigusr1_saves_and_under_slurm_requeues() -> Result<()> {
    std::fs::write("scontrol", "#!/bin/sh\necho \"$@\" $(ls run/checkpoints/resume) >> calls\n")?;
    std::fs::set_permissions("scontrol", PermissionsExt::from_mode(0o755))?;
    let path = format!("{}:{}", std::env::current_dir()?.display(), std::env::var("PATH")?);
    let job = |folder| {
        let mut command = three_ranks(folder, "", "0:1:10 1:2:10");
        command.env("PATH", &path).env_remove("SLURM_JOB_ID").env_remove("SLURM_ARRAY_JOB_ID");
        command
    };
    run(&mut job("plain"))?.succeeded();
    assert!(!std::fs::exists("calls")?);
    run(job("run").env("SLURM_JOB_ID", "41"))?.succeeded();
    run(job("array").envs([
        ("SLURM_JOB_ID", "45"),
        ("SLURM_ARRAY_JOB_ID", "42"),
        ("SLURM_ARRAY_TASK_ID", "3"),
    ]))?
    .succeeded();
    assert!(std::fs::read_to_string("calls")?.starts_with("requeue 41 000001.ckpt\nrequeue 42_3 "));
    Ok(())
}

fn a_dead_or_stalled_rank_is_named_with_step_and_operation() -> Result<()> {
    let (job, ranks, stopped) = held("dead")?;
    kill_process(stopped, Signal::KILL)?;
    assert!(all_end(&ranks));
    job.finish()?.failed(1, &["rank 1 was killed", "step 1", "in the exchange of"]);
    let words = ["from rank 2", "step 4", "in the exchange of"];
    run(&mut three_ranks("stalled", "timeout = 3", "4:2:19"))?.failed(1, &words);
    Ok(())
}

fn a_killed_launcher_leaves_no_rank() -> Result<()> {
    let (job, ranks, _) = held("run")?;
    job.signal(Signal::KILL)?;
    assert!(ranks.len() == 3 && all_end(&ranks));
    Ok(())
}

fn the_launcher_restarts_ranks_from_the_last_checkpoint() -> Result<()> {
    let expected = results("unbroken", run(&mut three_ranks("unbroken", "", ""))?)?;
    let settings = "max_restarts = 3\ntimeout = 3\nresume = 'never'";
    let outcome = run(&mut three_ranks("run", settings, "0:0:9 5:1:6 8:2:19"))?;
    assert!(outcome.stderr.contains("Restarting the ranks (3 of 3)"), "{outcome}");
    assert_eq!(results("run", outcome)?, expected);

    let alone = |folder, faults| run(command(folder, "max_restarts = 1").env("FAULTS", faults));
    alone("once", "5:0:9")?.succeeded();
    assert_eq!(alone("twice", "2:0:9 5:0:9")?.status, 1);
    assert!(!alone("asked", "2:0:15")?.failed(143, &["step 3"]).stderr.contains("Restarting"));
    Ok(())
}
