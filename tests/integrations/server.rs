//! Real servers on loopback.

use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;

use nilas_tests::{Result, wait_until};
use rustix::process::{Pid, Signal, kill_process_group};

pub mod proxy;

pub const PATIENCE: Duration = Duration::from_secs(240);

/// Ports that are free now, and below those that the system gives to clients.
pub fn free_ports<const N: usize>() -> [u16; N] {
    let first = 10_000 + (std::process::id() % 1000) as u16 * 20;
    let mut free = (first..).filter(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    std::array::from_fn(|_| free.next().expect("a free port"))
}

/// It is stopped when it is dropped.
pub struct Server {
    child: Child,
    port: u16,
}

impl Server {
    pub fn start(command: &mut Command, port: u16) -> Result<Self> {
        let log = std::fs::File::create("server.log")?;
        let child = command.process_group(0).stdout(log.try_clone()?).stderr(log).spawn()?;
        let server = Self { child, port };
        let is_up = wait_until(PATIENCE, || server.listens());
        assert!(is_up, "the server didn't start: {}", std::fs::read_to_string("server.log")?);
        Ok(server)
    }

    /// Spares the wait for an orderly stop, for a server whose data isn't needed again.
    pub fn kill(&self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
    }

    fn listens(&self) -> bool {
        TcpStream::connect(("127.0.0.1", self.port)).is_ok()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.child);
        let _ = kill_process_group(group, Signal::TERM);
        wait_until(Duration::from_secs(60), || !matches!(self.child.try_wait(), Ok(None)));
        let _ = kill_process_group(group, Signal::KILL);
        let _ = self.child.wait();
        wait_until(PATIENCE, || !self.listens());
    }
}
