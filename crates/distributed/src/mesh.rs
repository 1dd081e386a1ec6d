//! A Unix socket between each pair of ranks.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nilas_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::protocol::{Placement, rank_socket};

/// A message's length, then its purpose, cut or padded with spaces.
type Header = [u8; 48];
const MAX_MESSAGE: usize = 1 << 30;

pub(crate) struct Mesh {
    pub rank: usize,
    /// By rank, with a gap for this one.
    peers: Vec<Option<UnixStream>>,
    timeout: Duration,
    /// Whether the last failure was a peer's going away.
    pub lost_a_peer: bool,
}

impl Mesh {
    /// Every rank must be listening by now. Each calls those below it.
    pub fn connect(
        placement: &Placement,
        ranks: usize,
        listener: &UnixListener,
        timeout: Duration,
    ) -> Result<Self> {
        let mut peers: Vec<_> = (0..ranks).map(|_| None).collect();
        for (rank, peer) in peers.iter_mut().enumerate().take(placement.rank) {
            let mut stream = UnixStream::connect(rank_socket(&placement.folder, rank))?;
            stream.write_all(&placement.rank.to_le_bytes())?;
            *peer = Some(stream);
        }
        let deadline = Instant::now() + timeout;
        while let Some(missing) = (placement.rank + 1..ranks).find(|&rank| peers[rank].is_none()) {
            if !wait(&mut [PollFd::new(listener, PollFlags::IN)], deadline)? {
                return Err(Error::failed(format!(
                    "rank {missing} hasn't connected after {timeout:?}"
                )));
            }
            let ((mut stream, _), mut rank) = (listener.accept()?, [0; size_of::<usize>()]);
            stream.set_read_timeout(Some(timeout))?;
            if stream.read_exact(&mut rank).is_ok()
                && let Some(vacant @ None) = peers.get_mut(usize::from_le_bytes(rank))
            {
                *vacant = Some(stream);
            }
        }
        peers.iter().flatten().try_for_each(|stream| stream.set_nonblocking(true))?;
        Ok(Self { rank: placement.rank, peers, timeout, lost_a_peer: false })
    }

    pub fn ranks(&self) -> usize {
        self.peers.len()
    }

    /// Sends `outgoing(peer)` to each peer, and returns what each rank sent to this one.
    ///
    /// All transfers advance together, so no size can deadlock, and a timeout names exactly the
    /// ranks that haven't answered.
    pub fn exchange<'a>(
        &mut self,
        purpose: &str,
        outgoing: impl Fn(usize) -> &'a [u8],
    ) -> Result<Vec<Vec<u8>>> {
        let peers = self
            .peers
            .iter()
            .enumerate()
            .filter_map(|(rank, stream)| Some((rank, stream.as_ref()?)));
        let mut transfers: Vec<_> = peers
            .map(|(rank, stream)| Transfer::new(rank, stream, purpose, outgoing(rank)))
            .collect();
        let deadline = Instant::now() + self.timeout;
        loop {
            for transfer in &mut transfers {
                transfer.advance().map_err(|cause| {
                    let peer = transfer.peer;
                    self.lost_a_peer = cause.kind() != ErrorKind::InvalidData;
                    Error::failed(match self.lost_a_peer {
                        true => format!("rank {peer} left the job during the exchange of {purpose}"),
                        false => format!("the ranks are out of step: this one exchanges {purpose}, and rank {peer} {cause}"),
                    })
                })?;
            }
            let open = || transfers.iter().filter(|transfer| !transfer.awaited().is_empty());
            let mut sockets: Vec<_> =
                open().map(|transfer| PollFd::new(transfer.stream, transfer.awaited())).collect();
            if sockets.is_empty() {
                break;
            }
            if !wait(&mut sockets, deadline)? {
                let silent: Vec<_> =
                    open().map(|transfer| format!("rank {}", transfer.peer)).collect();
                let (silent, timeout) = (silent.join(", "), self.timeout);
                return Err(Error::failed(format!(
                    "no answer from {silent} within {timeout:?} in the exchange of {purpose}"
                )));
            }
        }
        let mut incoming: Vec<_> = transfers.into_iter().map(|transfer| transfer.body).collect();
        incoming.insert(self.rank, outgoing(self.rank).to_vec());
        Ok(incoming)
    }
}

/// Waits until a socket is ready. False once the deadline has passed.
fn wait(sockets: &mut [PollFd], deadline: Instant) -> Result<bool> {
    loop {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()))
            .map_err(Error::failed)?;
        match poll(sockets, Some(&left)) {
            Err(rustix::io::Errno::INTR) => {}
            outcome => return Ok(outcome.map_err(Error::failed)? > 0),
        }
    }
}

/// One message to a peer, and one from it.
struct Transfer<'a> {
    peer: usize,
    stream: &'a UnixStream,
    own_header: Header,
    message: &'a [u8],
    sent: usize,
    header: Header,
    body: Vec<u8>,
    received: usize,
}

impl<'a> Transfer<'a> {
    const HEADER: usize = size_of::<Header>();

    fn new(peer: usize, stream: &'a UnixStream, purpose: &str, message: &'a [u8]) -> Self {
        let mut bytes = (message.len() as u64).to_le_bytes().into_iter().chain(purpose.bytes());
        let own_header = std::array::from_fn(|_| bytes.next().unwrap_or(b' '));
        Self {
            peer,
            stream,
            own_header,
            message,
            sent: 0,
            header: [0; Self::HEADER],
            body: Vec::new(),
            received: 0,
        }
    }

    fn awaited(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::OUT, self.sent < Self::HEADER + self.message.len());
        flags.set(PollFlags::IN, self.received < Self::HEADER + self.body.len());
        flags
    }

    /// Moves as much as can be without waiting.
    fn advance(&mut self) -> io::Result<()> {
        while self.awaited().contains(PollFlags::OUT) {
            let rest = self
                .sent
                .checked_sub(Self::HEADER)
                .map_or_else(|| &self.own_header[self.sent..], |done| &self.message[done..]);
            let Some(count) = moved(self.stream.write(rest))? else { break };
            self.sent += count;
        }
        while self.awaited().contains(PollFlags::IN) {
            let room = match self.received.checked_sub(Self::HEADER) {
                None => &mut self.header[self.received..],
                Some(done) => &mut self.body[done..],
            };
            let Some(count) = moved(self.stream.read(room))? else { break };
            self.received += count;
            if self.received == Self::HEADER {
                self.body = vec![0; self.announced_len()?];
            }
        }
        Ok(())
    }

    fn announced_len(&self) -> io::Result<usize> {
        let (len, purpose) =
            self.header.split_first_chunk().expect("a header starts with a length");
        let len = u64::from_le_bytes(*len) as usize;
        if !self.own_header.ends_with(purpose) || len > MAX_MESSAGE {
            let purpose = String::from_utf8_lossy(purpose);
            return Err(io::Error::new(
                ErrorKind::InvalidData,
                format!("sent {len} bytes of {}", purpose.trim_end()),
            ));
        }
        Ok(len)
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
