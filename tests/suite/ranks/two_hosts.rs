//! Two network namespaces joined by one link, as two machines.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use nilas_tests::{Need, Result, Running, Suite, program, run, under, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use crate::resumable::command;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Namespaces, Need::Mpich], two_hosts_train_lose_their_link_and_resume);
    suite.program(as_the_first_host);
}

const TIMEOUT: Duration = Duration::from_secs(16);

fn two_hosts_train_lose_their_link_and_resume() -> Result<()> {
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--uts", "--mount"]);
    run(&mut under(unshare, &program(as_the_first_host)))?.succeeded();
    Ok(())
}

fn shell(script: &str) -> Result<()> {
    run(Command::new("sh").args(["-ec", script]))?.succeeded();
    Ok(())
}

fn script(name: &str, text: &str) -> Result<()> {
    std::fs::write(name, format!("#!/bin/sh\n{text}\n"))?;
    Ok(std::fs::set_permissions(name, PermissionsExt::from_mode(0o755))?)
}

fn read(name: &str) -> String {
    std::fs::read_to_string(name).unwrap_or_default()
}

fn as_the_first_host() -> Result<()> {
    let second = Running::start(Command::new("unshare").args([
        "--net",
        "--uts",
        "--mount",
        "sh",
        "-ec",
        "hostname second; mount -t sysfs sysfs /sys; touch made; exec sleep 600",
    ]))?;
    assert!(wait_until(Duration::from_secs(30), || std::fs::exists("made").unwrap()));
    let there = format!("nsenter --target {} --net --uts --mount --wd", second.id());
    shell(&format!(
        "hostname first; mount -t sysfs sysfs /sys; ip link add wire type veth peer name wire netns {}
         ip link set lo up; ip address add 10.9.0.1/24 dev wire; ip link set wire up
         {there} sh -ec 'ip link set lo up; ip address add 10.9.0.2/24 dev wire; ip link set wire up'",
        second.id()
    ))?;
    // UCX passes over a link that isn't running yet.
    let await_link = || {
        shell(&format!(
            "for side in '' '{there}'; do until $side grep -q up /sys/class/net/wire/operstate; do sleep 0.1; done; done"
        ))
    };
    await_link()?;
    script(
        "ssh",
        &format!(
            "while [ \"${{1#-}}\" != \"$1\" ]; do shift; done; shift; exec {there} sh -c \"$*\""
        ),
    )?;
    // Each host keeps its own output, which mpiexec would send over the link.
    script(
        "keep",
        "\"$@\" >out.$PMI_RANK 2>err.$PMI_RANK & echo $! >pid.$PMI_RANK; wait $!; s=$?; echo $s >status.$PMI_RANK; exit $s",
    )?;
    let settings = format!("resume_interval = 0\ntimeout = {}", TIMEOUT.as_secs());
    let job = |folder, faults| {
        let mut mpiexec = Command::new(Need::Mpich.path());
        mpiexec.args(
            "-launcher ssh -launcher-exec ./ssh -iface wire -hosts 10.9.0.1,10.9.0.2 -n 2 ./keep"
                .split(' '),
        );
        // Both hosts have one kernel, so UCX would find its way through shared memory.
        mpiexec.envs([
            ("MASTER_ADDR", "10.9.0.1"),
            ("UCX_TLS", "tcp,self"),
            ("UCX_NET_DEVICES", "wire"),
            ("FAULTS", faults),
        ]);
        let _ = shell("rm -f status.* pid.*");
        Running::start(&mut under(mpiexec, &command(folder, &settings)))
    };
    let expected = run(command("one-machine", &settings).env("RANKS", "2"))?.succeeded().stdout;

    // Rank 1 holds still in step 4 while the link is cut.
    let broken = job("run", "4:1:19")?;
    let is_stopped = || read(&format!("/proc/{}/stat", read("pid.1").trim())).contains(") T ");
    assert!(
        wait_until(Duration::from_secs(120), is_stopped),
        "{}{}{}",
        read("err.0"),
        read("err.1"),
        broken.finish()?
    );
    shell("ip link set wire down")?;
    kill_process(Pid::from_raw(read("pid.1").trim().parse()?).unwrap(), Signal::CONT)?;
    let have_ended = wait_until(TIMEOUT, || read("status.0") == "1\n" && read("status.1") == "1\n");
    for (rank, peer) in [(0, "rank 1"), (1, "rank 0")] {
        let errors = read(&format!("err.{rank}"));
        let is_clear = ["error: ", "step 4", "link is down", &format!("from {peer}")]
            .iter()
            .all(|word| errors.contains(word));
        assert!(have_ended && is_clear, "rank {rank}: {errors}");
    }
    drop(broken);

    shell("ip link set wire up").and_then(|()| await_link())?;
    let outcome = job("run", "")?.finish()?;
    assert!(
        outcome.status == 0 && read("err.0").contains("Resuming at step"),
        "{outcome}{}",
        read("err.0")
    );
    assert_eq!(read("out.0"), expected);
    Ok(())
}
