//! The hub's sockets. Until a peer has shown the token, it gets one short line and a few seconds.

use std::io;
use std::net::{IpAddr, Ipv4Addr, TcpListener, ToSocketAddrs};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::de::DeserializeOwned;
use subtle::ConstantTimeEq;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::hub::Event;
use super::{Address, FromHub, Hello, MAX_LINE, PROTOCOL, hub_socket, line};
use crate::engine::mesh::listen;

const MAX_HELLO: u64 = 4096;
const HELLO_TIME: Duration = Duration::from_secs(10);

pub(super) enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

impl Listener {
    pub fn open(address: &Address) -> io::Result<Self> {
        // There is a socket for each rank, and the usual soft limit is 1,024.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let (host, port) = match address {
            Address::Folder(folder) => return listen(&hub_socket(folder)).map(Self::Unix),
            Address::Network(host, port) => (host.as_str(), *port),
        };
        // A machine's own name often stands for a loopback address there, so a name means every interface.
        let only_ipv6 = || {
            (host, port).to_socket_addrs().is_ok_and(|mut all| all.all(|address| address.is_ipv6()))
        };
        let interface = match host.parse::<IpAddr>() {
            Ok(address) => address,
            Err(_) if host == "localhost" => Ipv4Addr::LOCALHOST.into(),
            Err(_) if only_ipv6() => std::net::Ipv6Addr::UNSPECIFIED.into(),
            Err(_) => Ipv4Addr::UNSPECIFIED.into(),
        };
        let listener = TcpListener::bind((interface, port))?;
        rustix::net::listen(&listener, 4096)?;
        Ok(Self::Tcp(listener))
    }

    pub fn port(&self) -> io::Result<u16> {
        match self {
            Self::Tcp(listener) => Ok(listener.local_addr()?.port()),
            Self::Unix(_) => Ok(0),
        }
    }

    pub async fn admit(self, token: String, events: UnboundedSender<Event>) -> io::Result<()> {
        macro_rules! serve_all {
            ($listener:expr, $tokio:ty, $ready:expr) => {{
                $listener.set_nonblocking(true)?;
                let listener = <$tokio>::from_std($listener)?;
                loop {
                    match listener.accept().await {
                        Ok((stream, _)) => {
                            $ready(&stream);
                            tokio::spawn(serve(stream, token.clone(), events.clone()));
                        }
                        // Strays may have used up the file descriptors, for a few seconds.
                        Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                    }
                }
            }};
        }
        match self {
            Self::Unix(listener) => serve_all!(listener, tokio::net::UnixListener, |_| ()),
            Self::Tcp(listener) => serve_all!(
                listener,
                tokio::net::TcpListener,
                |stream: &tokio::net::TcpStream| drop(stream.set_nodelay(true))
            ),
        }
    }
}

async fn read<T: DeserializeOwned>(
    reader: &mut (impl AsyncBufRead + Unpin),
    limit: u64,
) -> Option<T> {
    let mut line = Vec::new();
    reader.take(limit).read_until(b'\n', &mut line).await.ok()?;
    serde_json::from_slice(&line).ok()
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Send + 'static,
    token: String,
    events: UnboundedSender<Event>,
) -> Option<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let mut reader = BufReader::new(reader);
    let hello: Hello =
        tokio::time::timeout(HELLO_TIME, read(&mut reader, MAX_HELLO)).await.ok()??;
    let objection = match hello.protocol {
        _ if bool::from(hello.token.as_bytes().ct_ne(token.as_bytes())) => {
            Some("it is another job's, or NILAS_JOB_TOKEN differs")
        }
        PROTOCOL => None,
        _ => Some("rank 0 runs another release of Nilas"),
    };
    if let Some(objection) = objection {
        return writer.write_all(&line(&FromHub::Refused(objection.into()))).await.ok();
    }
    let (outbox, mut to_write) = unbounded_channel();
    let (answer, admitted) = tokio::sync::oneshot::channel();
    let rank = hello.rank;
    tokio::spawn(async move {
        while let Some(message) = to_write.recv().await
            && writer.write_all(&line(&message)).await.is_ok()
        {}
    });
    events.send(Event::Arrived(hello, outbox, answer)).ok()?;
    admitted.await.ok().filter(|admitted| *admitted)?;
    while let Some(message) = read(&mut reader, MAX_LINE).await {
        // After the verdict nobody listens, but closing a socket with unread data could lose it.
        let _ = events.send(Event::Heard(rank, message));
    }
    events.send(Event::Gone(rank)).ok()
}
