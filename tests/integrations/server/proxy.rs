//! A gateway on loopback that passes requests on to a test's server, and refuses some of them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

/// Requests whose first line matches get this status.
type Refusal = (fn(&str) -> bool, u16);

#[derive(Default)]
struct State {
    refusal: Option<Refusal>,
    /// The first line of each request.
    requests: Vec<String>,
}

pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn start(server_port: u16) -> std::io::Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", 0))?;
        let proxy = Self { port: listener.local_addr()?.port(), state: Arc::default() };
        let state = Arc::clone(&proxy.state);
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                std::thread::spawn(move || serve(client, server_port, &state));
            }
        });
        Ok(proxy)
    }

    pub fn refuse(&self, matches: fn(&str) -> bool, status: u16) {
        self.state.lock().unwrap().refusal = Some((matches, status));
    }

    pub fn allow_all(&self) {
        self.state.lock().unwrap().refusal = None;
    }

    pub fn count(&self, matches: fn(&str) -> bool) -> usize {
        self.state.lock().unwrap().requests.iter().filter(|line| matches(line)).count()
    }
}

pub fn is_put(request: &str) -> bool {
    request.starts_with("PUT ")
}

/// Answers one request, and closes the connection.
fn serve(mut client: TcpStream, server_port: u16, state: &Mutex<State>) -> std::io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let lines = reader.by_ref().lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return Ok(()) };
    let len = |line: &String| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok();
    let mut body = vec![0; head.iter().find_map(len).unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let refusal = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.clone());
        state.refusal.filter(|(matches, _)| matches(request))
    };
    if let Some((_, status)) = refusal {
        return write!(
            client,
            "HTTP/1.1 {status} No\r\ncontent-length: 2\r\nconnection: close\r\n\r\nno"
        );
    }
    let mut server = TcpStream::connect(("127.0.0.1", server_port))?;
    server.write_all(format!("{}\r\nconnection: close\r\n\r\n", head.join("\r\n")).as_bytes())?;
    server.write_all(&body)?;
    std::io::copy(&mut server, &mut client).map(drop)
}
