//! Where ranks meet, and afterwards report that they live, fail or leave. It carries no tensors.
//!
//! Rank 0 runs the hub, and each rank has one connection to it. A message is a line of JSON.

mod hub;
mod listener;
#[cfg(test)]
mod tests;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub(crate) use hub::Hub;
use nilas_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// Raised when ranks of two releases can no longer work together.
const PROTOCOL: u32 = 1;
/// The longest line from a peer that has shown the token.
const MAX_LINE: u64 = 1 << 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Address {
    /// A folder that only this user can enter.
    Folder(PathBuf),
    Network(String, u16),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub address: Address,
    pub token: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    protocol: u32,
    token: String,
    rank: usize,
    ranks: usize,
    machine: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToHub {
    /// With the collective calls begun, and where the rank is.
    Pulse(u64, String),
    Failed(Error),
    /// It exits in good order, after this many calls.
    Leaving(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum FromHub {
    Refused(String),
    /// All ranks are there. A deputy reports for its machine if the hub is lost.
    Welcome {
        nccl_id: Vec<u8>,
        deputy: bool,
    },
    /// With the ranks that others would be waiting for, in words.
    Pulse(String),
    Left {
        rank: usize,
        calls: u64,
    },
    AllLeft,
    Verdict(Verdict),
}

/// The job has failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub error: Error,
    /// The rank that reported it, unless the hub saw it.
    pub origin: Option<usize>,
    /// Whether this rank tells the user. One on each machine does.
    pub speaks: bool,
}

pub(crate) fn hub_socket(folder: &Path) -> PathBuf {
    folder.join("hub")
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => hub_socket(folder).display().fmt(f),
            Self::Network(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

pub(crate) fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

/// A rank's connection, in its two directions.
pub(crate) type Connection = (Box<dyn Write + Send>, Box<dyn Iterator<Item = FromHub> + Send>);

impl Invitation {
    /// Calls the hub until it answers, and introduces this rank.
    pub fn accept(
        &self,
        [rank, ranks]: [usize; 2],
        machine: String,
        timeout: Duration,
    ) -> Result<Connection> {
        let start = Instant::now();
        let mut pause = Duration::from_millis(2);
        let (mut writer, reader) = loop {
            match self.call(timeout.min(Duration::from_secs(5))) {
                Ok(halves) => break halves,
                Err(cause) if start.elapsed() >= timeout => {
                    let address = &self.address;
                    return Err(Error::failed(format!(
                        "rank 0 hasn't opened the rendezvous at {address} after {timeout:?} ({cause})"
                    )));
                }
                Err(_) => std::thread::sleep(pause),
            }
            pause = (2 * pause).min(Duration::from_millis(500));
        };
        writer.write_all(&line(&Hello {
            protocol: PROTOCOL,
            token: self.token.clone(),
            rank,
            ranks,
            machine,
        }))?;
        let mut reader = BufReader::new(reader);
        let messages = std::iter::from_fn(move || {
            let mut line = Vec::new();
            reader.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).ok()?;
            serde_json::from_slice(&line).ok()
        });
        Ok((writer, Box::new(messages)))
    }

    fn call(
        &self,
        patience: Duration,
    ) -> std::io::Result<(Box<dyn Write + Send>, Box<dyn Read + Send>)> {
        let (host, port) = match &self.address {
            Address::Network(host, port) => (host.as_str(), *port),
            Address::Folder(folder) => {
                let stream = UnixStream::connect(hub_socket(folder))?;
                stream.set_write_timeout(Some(patience))?;
                return Ok((Box::new(stream.try_clone()?), Box::new(stream)));
            }
        };
        let mut outcome = Err(std::io::ErrorKind::AddrNotAvailable.into());
        for address in (host, port).to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, patience));
        }
        let stream = outcome?;
        // Calling a closed port of this machine often enough connects a socket to itself.
        if stream.local_addr()? == stream.peer_addr()? {
            return Err(std::io::ErrorKind::ConnectionRefused.into());
        }
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(patience))?;
        Ok((Box::new(stream.try_clone()?), Box::new(stream)))
    }
}
