//! A rank's connection to its supervisor.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};

use nilas_core::{Error, Result};
use rustix::process::{Signal, getpid, kill_process};

use super::protocol::{Report, supervisor_socket};
use crate::lock;
use crate::rendezvous::line;

pub(crate) struct Lifeline {
    stream: Mutex<UnixStream>,
    answers: Mutex<Receiver<()>>,
}

impl Lifeline {
    /// From here on, this process ends when the supervisor does.
    pub fn connect(folder: &Path) -> Result<Self> {
        // The thread below can't act while the process is stopped, and the kernel can.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
        let stream = UnixStream::connect(supervisor_socket(folder));
        let stream = stream
            .map_err(|cause| Error::failed(format!("can't reach the job's supervisor: {cause}")))?;
        let reader = stream.try_clone()?;
        let (sender, answers) = mpsc::channel();
        crate::spawn("lifeline", move || {
            while (&reader).read_exact(&mut [0]).is_ok() {
                let _ = sender.send(());
            }
            // `exit` would run the GPU libraries' handlers, which can wait for a peer for ever.
            let _ = kill_process(getpid(), Signal::KILL);
        })?;
        Ok(Self { stream: Mutex::new(stream), answers: Mutex::new(answers) })
    }

    /// Returns when the supervisor lets this rank go on. Otherwise the supervisor ends it.
    pub fn report(&self, report: &Report) -> Result<()> {
        lock(&self.stream).write_all(&line(report))?;
        lock(&self.answers).recv().map_err(|_| Error::failed("the job's supervisor has gone"))
    }

    pub fn pulse(&self, whereabouts: &str) {
        let _ = lock(&self.stream).write_all(&line(&Report::Pulse(whereabouts.to_owned())));
    }
}
