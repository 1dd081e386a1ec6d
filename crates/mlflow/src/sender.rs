//! A thread that sends the queue in order, and tries until the server has it.

use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nilas_core::Result;
use nilas_core::internal::warn;
use serde_json::{Value, json};

use crate::client::{Answer, Client, Failure, Run};
use crate::queue::{Event, State, events};

/// MLflow's limit for a request.
const METRICS_AT_ONCE: usize = 1000;
/// It takes 100, but only 1 MB, and each may have 6,000 characters.
const PARAMETERS_AT_ONCE: usize = 25;
/// Rows gather for this long, so that a fast run makes few requests.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
struct Status {
    written: u64,
    sent: u64,
    is_uploading: bool,
    is_closing: bool,
    is_dropped: bool,
    problem: Option<String>,
}

#[derive(Debug, Default)]
struct Shared {
    status: Mutex<Status>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.lock());
        self.changed.notify_all();
    }

    /// Waits while `goes_on`, for `limit` at most.
    fn wait(
        &self,
        limit: Duration,
        goes_on: impl FnMut(&mut Status) -> bool,
    ) -> MutexGuard<'_, Status> {
        let waited = self.changed.wait_timeout_while(self.lock(), limit, goes_on);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

#[derive(Debug)]
pub(crate) struct Sender(Arc<Shared>);

impl Sender {
    pub fn start(folder: PathBuf, state: State, written: u64) -> Result<Self> {
        let shared = Arc::new(Shared::default());
        shared.change(|status| (status.written, status.sent) = (written, state.sent));
        let worker = Worker {
            shared: Arc::clone(&shared),
            folder,
            state,
            connection: None,
            warned: HashSet::new(),
        };
        std::thread::Builder::new().name("nilas-mlflow".into()).spawn(|| worker.work())?;
        Ok(Self(shared))
    }

    pub fn queue_has_grown(&self, written: u64) {
        self.0.lock().written = written;
    }

    /// Waits for `patience` at most, and then for a file's upload to end. Returns why the server
    /// doesn't have it all, if it doesn't.
    pub fn finish(self, patience: Duration) -> Option<String> {
        self.0.change(|status| status.is_closing = true);
        let is_behind = |status: &mut Status| status.sent < status.written;
        let mut status = self.0.wait(patience, is_behind);
        if status.is_uploading {
            drop(status);
            drop(self.0.wait(Duration::MAX, |status| status.is_uploading));
            status = self.0.wait(patience, is_behind);
        }
        is_behind(&mut status).then(|| status.problem.take().unwrap_or("it is too slow".into()))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.0.change(|status| status.is_dropped = true);
    }
}

struct Worker {
    shared: Arc<Shared>,
    folder: PathBuf,
    state: State,
    connection: Option<(Client, Run)>,
    warned: HashSet<String>,
}

impl Worker {
    fn work(mut self) {
        let mut pause = SHORTEST_PAUSE;
        while !self.shared.lock().is_dropped {
            let was_closing = self.shared.lock().is_closing;
            let problem = self.send_backlog().err().map(|failure| failure.to_string());
            if let Some(problem) = &problem {
                if pause == SHORTEST_PAUSE {
                    warn(format!(
                        "MLflow at {} failed ({problem}). Training goes on, and it gets the backlog later",
                        self.state.server
                    ));
                }
                self.connection = None;
            }
            pause = if problem.is_some() { LONGEST_PAUSE.min(pause * 2) } else { SHORTEST_PAUSE };
            self.shared.lock().problem = problem;
            let limit = if was_closing { SHORTEST_PAUSE } else { pause };
            drop(
                self.shared
                    .wait(limit, |status| !status.is_dropped && status.is_closing == was_closing),
            );
        }
    }

    fn send_backlog(&mut self) -> Answer<()> {
        let written = self.shared.lock().written;
        if self.state.sent >= written {
            return Ok(());
        }
        let (client, run) = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let client = Client::new(&self.state.server)?;
                let run = client.find_run(&self.state)?;
                (client, run)
            }
        };
        let folder = self.folder.clone();
        let mut events = events(&folder, self.state.sent, written)?.peekable();
        let mut points = Vec::new();
        while let Some((event, end)) = events.next().transpose()? {
            let answer = match event {
                Event::Metrics { time, step, values } => {
                    points.extend(
                        values
                            .iter()
                            .map(|(key, bits)| point(key, f64::from_bits(*bits), time, step)),
                    );
                    if points.len() < METRICS_AT_ONCE
                        && matches!(events.peek(), Some(Ok((Event::Metrics { .. }, _))))
                    {
                        continue;
                    }
                    // The server keeps one of equal points, so a request may be sent twice.
                    std::mem::take(&mut points).chunks(METRICS_AT_ONCE).try_for_each(|metrics| {
                        client
                            .post(
                                "runs/log-batch",
                                &json!({ "run_id": run.id, "metrics": metrics }),
                            )
                            .map(drop)
                    })
                }
                Event::Parameters(parameters) => self.send_parameters(&client, &run, &parameters),
                Event::Artifact { name, file } => {
                    self.send_file(&client, &run, &name, folder.join(file))
                }
                Event::Status { time, status } => {
                    let end_time = (status != "RUNNING").then_some(time);
                    let update =
                        json!({ "run_id": run.id, "status": status, "end_time": end_time });
                    client.post("runs/update", &update).map(drop)
                }
            };
            match answer {
                Err(Failure::Refused(cause)) => self.warn_once(format!(
                    "MLflow refused a part of the log, which stays in {}: {cause}",
                    folder.display()
                )),
                other => other?,
            }
            // Another sender may have the folder by now.
            if self.shared.lock().is_dropped {
                return Ok(());
            }
            self.state.sent = end;
            self.state.write(&folder)?;
            self.shared.change(|status| status.sent = end);
        }
        self.connection = Some((client, run));
        Ok(())
    }

    /// A parameter can't change, so a new value becomes a tag.
    fn send_parameters(
        &mut self,
        client: &Client,
        run: &Run,
        parameters: &[(String, String)],
    ) -> Answer<()> {
        let log = |kind: &str, prefix: &str, pairs: &[(String, String)]| {
            let pairs = pairs
                .iter()
                .map(|(key, value)| json!({ "key": format!("{prefix}{key}"), "value": value }));
            client.post("runs/log-batch", &json!({ "run_id": run.id, kind: Vec::from_iter(pairs) }))
        };
        let is_refused = |answer: Answer<Value>| match answer {
            Err(Failure::Refused(_)) => Ok(true),
            other => other.map(|_| false),
        };
        for chunk in parameters.chunks(PARAMETERS_AT_ONCE) {
            if is_refused(log("params", "", chunk))? {
                for one in chunk.chunks(1) {
                    if is_refused(log("params", "", one))? {
                        log("tags", "changed.", one)?;
                        let key = &one[0].0;
                        self.warn_once(format!("MLflow keeps the first value of {key}; the new one is the tag changed.{key}"));
                    }
                }
            }
        }
        Ok(())
    }

    fn send_file(&self, client: &Client, run: &Run, name: &str, path: PathBuf) -> Answer<()> {
        let file = File::open(&path)
            .map_err(|cause| Failure::Refused(format!("{}: {cause}", path.display())))?;
        self.shared.change(|status| status.is_uploading = true);
        let answer = client.upload(run, name, file);
        self.shared.change(|status| status.is_uploading = false);
        answer
    }

    fn warn_once(&mut self, warning: String) {
        if self.warned.insert(warning.clone()) {
            warn(warning);
        }
    }
}

fn point(key: &str, value: f64, time: u64, step: u64) -> Value {
    let value = match value {
        f64::INFINITY => json!("Infinity"),
        f64::NEG_INFINITY => json!("-Infinity"),
        _ if value.is_nan() => json!("NaN"),
        _ => json!(value),
    };
    json!({ "key": key, "value": value, "timestamp": time, "step": step })
}
