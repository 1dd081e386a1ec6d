//! A thread that sends the queue, and tries until the server has it.

use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nilas_core::Result;
use nilas_core::internal::{Watched, warn};
use serde_json::{Value, json};

use crate::client::{Answer, Client, Failure, Run};
use crate::files::WaitingFiles;
use crate::queue::{Event, State, events};

/// MLflow's limit for a request.
const METRICS_AT_ONCE: usize = 1000;
/// It takes 100, but only 1 MB, and each may have 6,000 characters.
const PARAMETERS_AT_ONCE: usize = 25;
/// Rows gather for this long, so that a fast run makes few requests.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Files are uploaded for this long before new metrics have their turn.
const TURN_OF_FILES: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
struct Status {
    written: u64,
    sent: u64,
    has_waiting_files: bool,
    /// Whether the server is to be asked for the run even if nothing is left to send.
    needs_check: bool,
    is_uploading: bool,
    is_closing: bool,
    is_dropped: bool,
    /// Why the latest attempt failed.
    problem: Option<String>,
    /// Why the server has refused a file.
    refusal: Option<String>,
}

impl Status {
    fn is_behind(&mut self) -> bool {
        self.sent < self.written || self.has_waiting_files || self.needs_check
    }
}

#[derive(Debug)]
pub(crate) struct Sender(Arc<Watched<Status>>);

impl Sender {
    pub fn start(folder: PathBuf, state: State, written: u64) -> Result<Self> {
        let files = WaitingFiles::read(&folder, &state)?;
        let has_waiting_files = !files.is_empty();
        let status = Status { written, sent: state.sent, has_waiting_files, ..Status::default() };
        let status = Arc::new(Watched::new(status));
        let worker = Worker {
            status: Arc::clone(&status),
            folder,
            state,
            files,
            connection: None,
            warned: HashSet::new(),
        };
        std::thread::Builder::new().name("nilas-mlflow".into()).spawn(|| worker.work())?;
        Ok(Self(status))
    }

    pub fn queue_has_grown(&self, written: u64) {
        self.0.lock().written = written;
    }

    /// Waits for `patience` at most, and then for a file's upload to end. Returns why the server
    /// doesn't have it all, if it doesn't.
    pub fn finish(self, patience: Duration) -> Option<String> {
        self.0.change(|status| status.is_closing = true);
        let mut status = self.0.wait_while(patience, Status::is_behind);
        if status.is_uploading {
            drop(status);
            drop(self.0.wait_while(Duration::MAX, |status| status.is_uploading));
            status = self.0.wait_while(patience, Status::is_behind);
        }
        match status.is_behind() {
            true => Some(status.problem.take().unwrap_or("it is too slow".into())),
            false => status.refusal.take(),
        }
    }

    /// As [`finish`](Self::finish), after making sure that the server still has the run.
    pub fn check_and_finish(self, patience: Duration) -> Option<String> {
        self.0.change(|status| status.needs_check = status.written > 0);
        self.finish(patience)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.0.change(|status| status.is_dropped = true);
    }
}

struct Worker {
    status: Arc<Watched<Status>>,
    folder: PathBuf,
    state: State,
    files: WaitingFiles,
    connection: Option<(Client, Run)>,
    warned: HashSet<String>,
}

impl Worker {
    fn work(mut self) {
        let mut pause = SHORTEST_PAUSE;
        while !self.status.lock().is_dropped {
            let was_closing = self.status.lock().is_closing;
            let problem = self.send_backlog().err().map(|failure| failure.to_string());
            if let Some(problem) = problem.as_ref().filter(|_| pause == SHORTEST_PAUSE) {
                warn(format!(
                    "MLflow at {} failed ({problem}). Training goes on, and the backlog is tried again",
                    self.state.server
                ));
            }
            pause = if problem.is_some() { LONGEST_PAUSE.min(pause * 2) } else { SHORTEST_PAUSE };
            self.status.lock().problem = problem.or_else(|| self.files.problem.clone());
            let limit = if was_closing { SHORTEST_PAUSE } else { pause };
            let is_unchanged =
                |status: &mut Status| !status.is_dropped && status.is_closing == was_closing;
            drop(self.status.wait_while(limit, is_unchanged));
        }
    }

    fn send_backlog(&mut self) -> Answer<()> {
        let status = self.status.lock();
        let (written, needs_check, is_closing) =
            (status.written, status.needs_check, status.is_closing);
        drop(status);
        let are_files_due =
            |files: &WaitingFiles| !files.is_empty() && (is_closing || files.is_due());
        if self.state.sent >= written && !are_files_due(&self.files) && !needs_check {
            return Ok(());
        }
        let (client, run) = match self.connection.take() {
            Some(connection) => connection,
            None => self.connect()?,
        };
        if needs_check {
            self.status.change(|status| status.needs_check = false);
        }
        if self.send_events(&client, &run, written)? {
            if are_files_due(&self.files) {
                self.send_files(&client, &run, TURN_OF_FILES)?;
            }
            self.connection = Some((client, run));
        }
        Ok(())
    }

    /// Finds the run, or makes one that is to get the whole queue.
    fn connect(&mut self) -> Answer<(Client, Run)> {
        let client = Client::new(&self.state.server)?;
        if let Some(run) = client.find_run(&self.state)? {
            return Ok((client, run));
        }
        if self.state.sent > 0 {
            warn(format!(
                "MLflow at {} no longer has this run, so its whole history is sent to a new one",
                self.state.server
            ));
            self.state.replace_run();
            self.files = WaitingFiles::default();
            self.save()?;
        }
        let run = client.create_run(&self.state)?;
        Ok((client, run))
    }

    /// Records how much the server has.
    fn save(&mut self) -> Answer<()> {
        // Another sender may have the folder by now.
        if self.status.lock().is_dropped {
            return Ok(());
        }
        self.state.first_unsent_file = self.files.first_offset();
        self.state.write(&self.folder)?;
        self.status.change(|status| {
            status.sent = self.state.sent;
            status.has_waiting_files = !self.files.is_empty();
            status.refusal.clone_from(&self.files.refusal);
        });
        Ok(())
    }

    /// Sends the queue up to `written` in order, but only notes its files. Returns `false` if the run
    /// turns out to have been deleted.
    fn send_events(&mut self, client: &Client, run: &Run, written: u64) -> Answer<bool> {
        let folder = self.folder.clone();
        let mut events = events(&folder, self.state.sent, written)?.peekable();
        let mut points = Vec::new();
        while let Some((event, end)) = events.next().transpose()?
            && !self.status.lock().is_dropped
        {
            let answer = match event {
                Event::Metrics { time, step, values } => {
                    let point =
                        |(key, bits): &(String, u64)| point(key, f64::from_bits(*bits), time, step);
                    points.extend(values.iter().map(point));
                    if points.len() < METRICS_AT_ONCE
                        && matches!(events.peek(), Some(Ok((Event::Metrics { .. }, _))))
                    {
                        continue;
                    }
                    // The server keeps one of equal points, so a request may be sent twice.
                    std::mem::take(&mut points).chunks(METRICS_AT_ONCE).try_for_each(|metrics| {
                        let batch = json!({ "run_id": run.id, "metrics": metrics });
                        client.post("runs/log-batch", &batch).map(drop)
                    })
                }
                Event::Parameters(parameters) => self.send_parameters(client, run, &parameters),
                Event::Artifact { name, file } => {
                    self.files.push(self.state.sent, name, folder.join(file));
                    // The next event saves the state for both.
                    if events.peek().is_some() {
                        self.state.sent = end;
                        continue;
                    }
                    Ok(())
                }
                Event::Status { time, status } => {
                    let end_time = (status != "RUNNING").then_some(time);
                    // Whoever waits for the run to end expects its model to be there by then.
                    if end_time.is_some() {
                        self.send_files(client, run, Duration::MAX)?;
                    }
                    let update =
                        json!({ "run_id": run.id, "status": status, "end_time": end_time });
                    client.post("runs/update", &update).map(drop)
                }
            };
            match answer {
                // MLflow answers for a deleted run as it does for a bad value.
                Err(Failure::Refused(_) | Failure::Absent(_))
                    if client.find_run(&self.state)?.is_none() =>
                {
                    return Ok(false);
                }
                Err(Failure::Refused(cause)) => self.warn_once(format!(
                    "MLflow refused a part of the log, which stays in {}: {cause}",
                    folder.display()
                )),
                other => other?,
            }
            self.state.sent = end;
            self.save()?;
        }
        Ok(true)
    }

    /// Uploads files until one fails or the `turn` is over. The server's failure isn't an error here,
    /// since the metrics mustn't wait for it.
    fn send_files(&mut self, client: &Client, run: &Run, turn: Duration) -> Answer<()> {
        let start = Instant::now();
        while start.elapsed() < turn
            && !self.status.lock().is_dropped
            && let Some(waiting) = self.files.pop()
        {
            let file = match File::open(&waiting.path) {
                Ok(file) => file,
                Err(cause) => {
                    warn(format!("MLflow doesn't get {}: {cause}", waiting.path.display()));
                    self.save()?;
                    continue;
                }
            };
            self.status.change(|status| status.is_uploading = true);
            let answer = client.upload(run, &waiting.name, file);
            self.status.change(|status| status.is_uploading = false);
            match answer {
                Ok(()) => self.files.note_success(),
                Err(Failure::Refused(cause) | Failure::Absent(cause)) => {
                    if self.files.refusal.is_none() {
                        warn(format!(
                            "MLflow refused the file {} ({cause}). Metrics are still sent, and \
                             refused files stay in the queue",
                            waiting.name
                        ));
                    }
                    self.files.note_refusal(&waiting, &cause);
                }
                Err(Failure::Unavailable(cause)) => {
                    if self.files.problem.is_none() {
                        warn(format!(
                            "MLflow failed to take the file {} ({cause}). It is tried again",
                            waiting.name
                        ));
                    }
                    self.files.try_later(waiting, cause);
                    return Ok(());
                }
            }
            self.save()?;
        }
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
