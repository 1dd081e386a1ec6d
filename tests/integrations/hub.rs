//! Downloads from a stand-in for Hugging Face on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use burn::nn::LinearConfig;
use burn::tensor::Device;
use nilas_pretrained::{Names, Pretrained, export};
use nilas_tests::{Outcome, Result, Running, Suite, program, run};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKENIZER: &str = r#"{"model": "sound"}"#;
const ERROR_PAGE: &str = "<html>Please try again later.</html>";

/// How the server behaves, and what it has sent.
#[derive(Default)]
struct State {
    /// The status that every request gets.
    outage: Option<u16>,
    /// The status with which it sends an error page in place of the tokenizer.
    page_for_tokenizer: Option<u16>,
    /// Whether it sends an error page in place of the weights.
    fails_weights: bool,
    /// How long the weights take to arrive.
    delay: Duration,
    downloads_of_weights: usize,
}

struct Hub {
    port: u16,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn start() -> Result<Self> {
        export(&LinearConfig::new(2, 3).init(&Device::flex()), &Names::new(), "net.safetensors")?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let hub = Self { port: listener.local_addr()?.port(), state: Arc::default() };
        let state = Arc::clone(&hub.state);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = Arc::clone(&state);
                std::thread::spawn(move || answer(stream, &state));
            }
        });
        Ok(hub)
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().expect("a sound server")
    }

    fn client(&self, model: &str) -> Command {
        let mut command = program(download);
        command.env("MODEL", model).env("HF_ENDPOINT", format!("http://127.0.0.1:{}", self.port));
        command.env("HF_HOME", "home").env("HF_HUB_CACHE", "cache").env("NO_PROXY", "127.0.0.1");
        command.env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").env_remove("HF_HUB_OFFLINE");
        command
    }

    fn open(&self, model: &str) -> Result<Outcome> {
        run(&mut self.client(model))
    }
}

/// The weights are `pytorch_model.bin`, so that a client first asks for names that the model lacks.
fn answer(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(|line| line.ok());
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let words: Vec<_> = head.first().map_or(Vec::new(), |line| line.split(' ').collect());
    let [method, path, _] = words[..] else { return Ok(()) };
    let refusal = |status, code| (status, format!("X-Error-Code: {code}\r\n"), ERROR_PAGE.into());
    let file = |name, body| (200, format!("ETag: \"{name}\"\r\nX-Repo-Commit: {COMMIT}\r\n"), body);
    let mut delay = Duration::ZERO;
    let mut state = state.lock().expect("a sound server");
    let (status, headers, body): (u16, String, Vec<u8>) = match path.split('/').collect::<Vec<_>>()
        [1..]
    {
        _ if let Some(status) = state.outage => refusal(status, "Outage"),
        ["owner", "gated", ..] => refusal(403, "GatedRepo"),
        // Like the real Hub, it redirects a large file to a server that knows nothing of commits.
        ["owner", "model", "resolve", "main", "pytorch_model.bin"] => {
            let (address, size) =
                (stream.local_addr()?, std::fs::metadata("net.safetensors")?.len());
            let (_, headers, body) = file("weights", Vec::new());
            (
                302,
                format!("{headers}Location: http://{address}/large\r\nX-Linked-Size: {size}\r\n"),
                body,
            )
        }
        ["large"] if method == "GET" && state.fails_weights => refusal(403, "Expired"),
        ["large"] => {
            if method == "GET" {
                state.downloads_of_weights += 1;
                delay = state.delay;
            }
            (200, "ETag: \"large\"\r\n".into(), std::fs::read("net.safetensors")?)
        }
        ["owner", "model", "resolve", "main", "tokenizer.json"] => match state.page_for_tokenizer {
            Some(status) if method == "GET" => refusal(status, "Outage"),
            _ => file("tokenizer", TOKENIZER.into()),
        },
        ["owner", "model", "resolve", "main", _] => refusal(404, "EntryNotFound"),
        ["owner", "model", ..] => refusal(404, "RevisionNotFound"),
        _ => refusal(401, "RepoNotFound"),
    };
    drop(state);
    let len = body.len();
    write!(
        stream,
        "HTTP/1.1 {status} Status\r\nConnection: close\r\nContent-Length: {len}\r\n{headers}\r\n"
    )?;
    std::thread::sleep(delay);
    if method == "GET" { stream.write_all(&body) } else { Ok(()) }
}

/// Loads the model, and prints its tokenizer.
fn download() -> Result<()> {
    let weights = Pretrained::open(std::env::var("MODEL")?)?;
    weights.load(&mut LinearConfig::new(2, 3).init(&Device::flex()), &Names::new())?;
    print!("{}", std::fs::read_to_string(weights.file("tokenizer.json")?)?);
    Ok(())
}

fn ranks_wait_for_one_slow_download() -> Result<()> {
    let hub = Hub::start()?;
    // The client library gives up on its own lock after ten seconds.
    hub.state().delay = Duration::from_secs(12);
    let ranks = [(); 3].map(|()| Running::start(&mut hub.client("owner/model")));
    for rank in ranks {
        assert_eq!(rank?.finish()?.succeeded().stdout, TOKENIZER);
    }
    assert_eq!(hub.state().downloads_of_weights, 1);
    Ok(())
}

fn an_error_page_is_never_left_in_the_cache() -> Result<()> {
    let hub = Hub::start()?;
    hub.state().fails_weights = true;
    hub.open("owner/model")?.failed(1, &["Forbidden"]);
    hub.state().fails_weights = false;
    for (status, cause) in [(503, "503"), (200, "announced 18 bytes")] {
        hub.state().page_for_tokenizer = Some(status);
        hub.open("owner/model")?.failed(1, &["tokenizer.json", cause]);
        for entry in walkdir::WalkDir::new("cache") {
            assert!(std::fs::read(entry?.path()).unwrap_or_default() != ERROR_PAGE.as_bytes());
        }
    }
    hub.state().page_for_tokenizer = None;
    assert_eq!(hub.open("owner/model")?.succeeded().stdout, TOKENIZER);

    // An earlier release did leave such pages.
    std::fs::write("cache/models--owner--model/blobs/tokenizer", ERROR_PAGE)?;
    assert_eq!(hub.open("owner/model")?.succeeded().stdout, TOKENIZER);
    Ok(())
}

fn a_cached_model_opens_while_the_hub_refuses() -> Result<()> {
    let hub = Hub::start()?;
    let offline = || run(hub.client("owner/model").env("HF_HUB_OFFLINE", "1"));
    offline()?.failed(1, &["HF_HUB_OFFLINE", "owner/model"]);
    hub.open("owner/model")?.succeeded();
    hub.state().outage = Some(429);
    assert_eq!(hub.open("owner/model")?.succeeded().stdout, TOKENIZER);
    assert_eq!(offline()?.succeeded().stdout, TOKENIZER);
    hub.open("owner/other")?.failed(1, &["isn't in the cache", "Rate limited"]);
    Ok(())
}

fn a_wrong_name_gets_an_error_that_names_the_cause() -> Result<()> {
    let hub = Hub::start()?;
    for (model, cause) in [
        ("owner/model@mian", "has no revision \"mian\""),
        ("owner/model@", "no revision after its @"),
        ("model", "needs its owner"),
        ("owner/modle", "there is no such model"),
        ("owner/gated", "set HF_TOKEN"),
        ("runs/model_best.pth.tar", "can't read runs/model_best.pth.tar"),
    ] {
        hub.open(model)?.failed(1, &[cause]);
    }
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.program(download);
    suite.test(ranks_wait_for_one_slow_download);
    suite.test(an_error_page_is_never_left_in_the_cache);
    suite.test(a_cached_model_opens_while_the_hub_refuses);
    suite.test(a_wrong_name_gets_an_error_that_names_the_cause);
}
