//! A Unix socket between each pair of ranks, in a folder that only their user can enter.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nilas_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::frame::{self, Header};
use crate::name_ranks;

const HEADER: usize = size_of::<Header>();

pub(crate) struct Mesh {
    pub rank: usize,
    /// By rank, with a gap for this one.
    peers: Vec<Option<UnixStream>>,
    timeout: Duration,
    pub lost_a_peer: bool,
}

/// Where a peer's message goes.
pub(super) enum Inbox<'a> {
    Any(&'a mut Vec<u8>),
    /// For a message whose length follows from its purpose.
    Exact(&'a mut [u8]),
}

pub(crate) fn rank_socket(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}"))
}

/// Takes the place of a socket that a killed job has left.
pub(crate) fn listen(path: &Path) -> io::Result<UnixListener> {
    UnixListener::bind(path).or_else(|taken| match UnixStream::connect(path) {
        Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => {
            std::fs::remove_file(path).and_then(|()| UnixListener::bind(path))
        }
        _ => Err(taken),
    })
}

impl Mesh {
    /// Every rank must be listening by now. Each calls those below it.
    pub fn connect(
        folder: &Path,
        [rank, ranks]: [usize; 2],
        listener: &UnixListener,
        timeout: Duration,
    ) -> Result<Self> {
        let mut peers: Vec<_> = (0..ranks).map(|_| None).collect();
        for (lower, peer) in peers.iter_mut().enumerate().take(rank) {
            let mut stream = UnixStream::connect(rank_socket(folder, lower))
                .map_err(|cause| Error::failed(format!("can't reach rank {lower}: {cause}")))?;
            stream.write_all(&rank.to_le_bytes())?;
            *peer = Some(stream);
        }
        let mut patience = timeout;
        while let Some(missing) = (rank + 1..ranks).find(|&rank| peers[rank].is_none()) {
            if !wait(&mut [PollFd::new(listener, PollFlags::IN)], &mut patience)? {
                return Err(Error::failed(format!(
                    "rank {missing} hasn't connected after {timeout:?}"
                )));
            }
            let (mut stream, _) = listener.accept()?;
            let mut rank = [0; size_of::<usize>()];
            stream.set_read_timeout(Some(timeout.min(Duration::from_secs(10))))?;
            if stream.read_exact(&mut rank).is_ok()
                && let Some(vacant @ None) = peers.get_mut(usize::from_le_bytes(rank))
            {
                *vacant = Some(stream);
            }
        }
        peers.iter().flatten().try_for_each(|stream| stream.set_nonblocking(true))?;
        peers[rank] = None;
        Ok(Self { rank, peers, timeout, lost_a_peer: false })
    }

    pub fn ranks(&self) -> usize {
        self.peers.len()
    }

    /// Sends `outgoing(peer)` to each peer, and fills each peer's inbox.
    ///
    /// All transfers advance together, so no size can deadlock, and a timeout names exactly the
    /// ranks that haven't answered.
    pub(super) fn swap<'a, 'b>(
        &mut self,
        purpose: &str,
        outgoing: impl Fn(usize) -> &'a [u8],
        inboxes: impl IntoIterator<Item = Inbox<'b>>,
    ) -> Result<()> {
        let start = |(peer, (stream, inbox))| {
            let message = outgoing(peer);
            let header = [0; HEADER];
            let own_header = frame::header(purpose, message.len());
            Some(Transfer {
                peer,
                stream: Option::as_ref(stream)?,
                own_header,
                message,
                sent: 0,
                header,
                inbox,
                received: 0,
                expected: HEADER,
            })
        };
        let mut transfers: Vec<_> =
            self.peers.iter().zip(inboxes).enumerate().filter_map(start).collect();
        let mut patience = self.timeout;
        let ranks = self.peers.len();
        loop {
            for transfer in &mut transfers {
                transfer.advance(ranks).map_err(|cause| {
                    cause.downcast().unwrap_or_else(|_| {
                        self.lost_a_peer = true;
                        Error::failed(format!("rank {} has left the job", transfer.peer))
                    })
                })?;
            }
            transfers.retain(|transfer| !transfer.awaited().is_empty());
            let mut sockets: Vec<_> = transfers
                .iter()
                .map(|transfer| PollFd::new(transfer.stream, transfer.awaited()))
                .collect();
            if sockets.is_empty() {
                return Ok(());
            }
            if !wait(&mut sockets, &mut patience)? {
                let silent: Vec<_> = transfers.iter().map(|transfer| transfer.peer).collect();
                return Err(Error::failed(format!(
                    "no answer from {} within {:?}",
                    name_ranks(&silent),
                    self.timeout
                )));
            }
        }
    }
}

/// Waits until a socket is ready. False once the `patience` is spent, which being suspended doesn't do.
fn wait(sockets: &mut [PollFd], patience: &mut Duration) -> Result<bool> {
    while !patience.is_zero() {
        let start = Instant::now();
        let slice = Duration::from_millis(500).min(*patience);
        let outcome = poll(sockets, Some(&Timespec::try_from(slice).map_err(Error::failed)?));
        *patience -= start.elapsed().min(slice);
        match outcome {
            Ok(0) | Err(rustix::io::Errno::INTR) => {}
            ready => return ready.map(|_| true).map_err(Error::failed),
        }
    }
    Ok(false)
}

/// One message to a peer, and one from it.
struct Transfer<'a, 'b> {
    peer: usize,
    stream: &'a UnixStream,
    own_header: Header,
    message: &'a [u8],
    sent: usize,
    header: Header,
    inbox: Inbox<'b>,
    received: usize,
    expected: usize,
}

impl Transfer<'_, '_> {
    fn awaited(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::OUT, self.sent < HEADER + self.message.len());
        flags.set(PollFlags::IN, self.received < self.expected);
        flags
    }

    /// Moves as much as can be without waiting. A peer that is out of step gives one of our errors.
    fn advance(&mut self, ranks: usize) -> io::Result<()> {
        while self.awaited().contains(PollFlags::OUT) {
            let rest = [
                &self.own_header[self.sent.min(HEADER)..],
                &self.message[self.sent.saturating_sub(HEADER)..],
            ];
            let Some(count) = moved(self.stream.write_vectored(&rest.map(io::IoSlice::new)))?
            else {
                break;
            };
            self.sent += count;
        }
        while self.awaited().contains(PollFlags::IN) {
            let room = match (self.received.checked_sub(HEADER), &mut self.inbox) {
                (None, _) => &mut self.header[self.received..],
                (Some(done), Inbox::Any(body)) => &mut body[done..],
                (Some(done), Inbox::Exact(body)) => &mut body[done..],
            };
            let Some(count) = moved(self.stream.read(room))? else { break };
            self.received += count;
            if self.received == HEADER {
                let len = frame::announced_len(&self.own_header, &self.header, self.peer, ranks)
                    .map_err(io::Error::other)?;
                match &mut self.inbox {
                    Inbox::Any(body) => body.resize(len, 0),
                    Inbox::Exact(body) if body.len() == len => {}
                    Inbox::Exact(_) => {
                        return Err(io::Error::other(Error::failed(
                            "the ranks' tensors differ in length",
                        )));
                    }
                }
                self.expected += len;
            }
        }
        Ok(())
    }
}

/// The bytes that a call moved, or `None` if it would have had to wait.
fn moved(outcome: io::Result<usize>) -> io::Result<Option<usize>> {
    match outcome {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}
