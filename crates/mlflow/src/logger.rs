use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nilas_core::files::write;
use nilas_core::internal::{CheckpointHeader, as_plain_text, flatten, warn};
use nilas_core::{
    Error, Histogram, Image, LogDir, LogEnd, LogStart, Logger, Metrics, Result, ensure,
};
use serde_json::Value;

use crate::client::parse_server;
use crate::keys::key;
use crate::queue::{Event, Queue, State, events};
use crate::sender::Sender;

const QUEUE_FOLDER: &str = "mlflow";
/// MLflow's limit.
const MAX_VALUE_CHARACTERS: usize = 6000;

/// Sends hyperparameters, metrics, pictures, texts, histograms and the model to MLflow. A run's
/// folder is one MLflow run, which a resume continues.
///
/// Credentials come from `MLFLOW_TRACKING_TOKEN`, or `MLFLOW_TRACKING_USERNAME` and
/// `MLFLOW_TRACKING_PASSWORD`, and the workspace from `MLFLOW_WORKSPACE`.
#[derive(Debug)]
pub struct MlflowLogger {
    server: String,
    experiment: String,
    run_name: Option<String>,
    log_model: bool,
    patience: Duration,
    location: Option<LogDir>,
    keys: HashMap<String, String>,
    stage: Option<Stage>,
}

/// What there is from `open` to `close`.
#[derive(Debug)]
struct Stage {
    folder: PathBuf,
    queue: Queue,
    sender: Sender,
    /// They wait for the first entry, so that a stage that logs nothing leaves no run.
    parameters: Option<Vec<(String, String)>>,
    /// The step, key and value of the points after the checkpoint that the run resumed from.
    logged_before: HashSet<(u64, String, u64)>,
    status: &'static str,
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

impl MlflowLogger {
    /// Logs to the server at `tracking_uri`, in its `Default` experiment.
    pub fn new(tracking_uri: &str) -> Result<Self> {
        Ok(Self {
            server: parse_server(tracking_uri)?.into(),
            experiment: "Default".into(),
            run_name: None,
            log_model: false,
            patience: Duration::from_secs(30),
            location: None,
            keys: HashMap::new(),
            stage: None,
        })
    }

    /// The experiment, which is made if the server lacks it.
    pub fn experiment(self, name: &str) -> Self {
        Self { experiment: name.into(), ..self }
    }

    /// The run's name. By default the server chooses one.
    pub fn run_name(self, name: &str) -> Self {
        Self { run_name: Some(name.into()), ..self }
    }

    /// Whether a fit's best checkpoint is sent at its end, as `model/<its name>`. A sharded
    /// one's parts go beside it.
    pub fn log_model(self, log_model: bool) -> Self {
        Self { log_model, ..self }
    }

    /// How long the end of a stage waits for the server: 30 seconds by default. What it lacks then
    /// is sent by the next start of the run, or by [`send_backlog`](Self::send_backlog).
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Where the queue is kept. By default it is where a trainer's default loggers write.
    pub fn log_dir(self, location: impl Into<LogDir>) -> Self {
        Self { location: Some(location.into()), ..self }
    }

    /// Sends what the server still lacks of the run in `folder`, which mustn't be running. If the
    /// run was deleted from the server, that is all of it.
    pub fn send_backlog(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref().join(QUEUE_FOLDER);
        let state =
            State::read(&folder)?.ok_or_else(|| Error::reading(&folder, "it has no queue"))?;
        let problem = self.start_sender(&folder, state)?.1.check_and_finish(self.patience);
        problem.map_or(Ok(()), |problem| {
            Err(Error::failed(format!("MLflow at {}: {problem}", self.server)))
        })
    }

    fn start_sender(&self, folder: &Path, mut state: State) -> Result<(Queue, Sender)> {
        let queue = Queue::open(folder)?;
        // Another server, or another experiment, gets the whole run.
        if (&state.server, &state.experiment) != (&self.server, &self.experiment) {
            (state.server, state.experiment) = (self.server.clone(), self.experiment.clone());
            state.start_over();
        }
        state.sent = state.sent.min(queue.len);
        state.write(folder)?;
        let sender = Sender::start(folder.to_owned(), state, queue.len)?;
        Ok((queue, sender))
    }

    fn key(&mut self, name: &str) -> String {
        let key = self.keys.entry(name.to_owned()).or_insert_with(|| {
            let key = key(name);
            if key != name {
                warn(format!("MLflow doesn't take the name {name:?}, and gets {key:?}"));
            }
            key
        });
        key.clone()
    }

    fn stage(&mut self) -> Result<&mut Stage> {
        self.stage.as_mut().ok_or_else(|| Error::invalid("the MLflow logger isn't open"))
    }

    fn push(&mut self, event: &Event) -> Result<()> {
        let Stage { queue, sender, parameters, .. } = self.stage()?;
        if let Some(parameters) = parameters.take() {
            queue.push(&Event::Status { time: now(), status: "RUNNING".into() })?;
            queue.push(&Event::Parameters(parameters))?;
        }
        queue.push(event)?;
        sender.queue_has_grown(queue.len);
        Ok(())
    }

    fn push_file(
        &mut self,
        (kind, extension): (&str, &str),
        name: &str,
        step: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let name = format!("{kind}/{}/step_{step:08}.{extension}", self.key(name));
        write(&self.stage()?.folder.join(&name), bytes)?;
        self.push(&Event::Artifact { file: name.clone().into(), name })
    }
}

impl Logger for MlflowLogger {
    fn location(&self) -> Option<&LogDir> {
        self.location.as_ref()
    }

    fn use_default_location(&mut self, location: &LogDir) {
        self.location.get_or_insert_with(|| location.clone());
    }

    fn open(&mut self, start: &LogStart) -> Result<()> {
        ensure!(
            !start.folder.as_os_str().is_empty(),
            "the MLflow logger needs a log_dir for its queue"
        );
        ensure!(!self.experiment.is_empty(), "an MLflow experiment needs a name");
        let folder = start.folder.join(QUEUE_FOLDER);
        let fresh = || {
            State::new(self.server.clone(), self.experiment.clone(), self.run_name.clone(), now())
        };
        let (queue, sender) =
            self.start_sender(&folder, State::read(&folder)?.unwrap_or_else(fresh))?;
        let mut parameters = Vec::new();
        for (name, value) in flatten(start.hyperparameters) {
            let mut text = as_plain_text(value);
            if let Some((end, _)) = text.char_indices().nth(MAX_VALUE_CHARACTERS) {
                warn(format!(
                    "MLflow takes only the first {MAX_VALUE_CHARACTERS} characters of {name}"
                ));
                text.truncate(end);
            }
            parameters.push((self.key(&name), text));
        }
        let (parameters, logged_before) = (Some(parameters), HashSet::new());
        self.stage =
            Some(Stage { folder, queue, sender, parameters, logged_before, status: "KILLED" });
        Ok(())
    }

    fn log(&mut self, epoch: u64, step: u64, metrics: &Metrics) -> Result<()> {
        let row = metrics.iter().map(|(name, value)| (name.as_str(), *value));
        let mut values = Vec::new();
        for (name, value) in row.chain([("epoch", epoch as f64)]) {
            let point = (step, self.key(name), value.to_bits());
            if !self.stage()?.logged_before.contains(&point) {
                values.push((point.1, point.2));
            }
        }
        if values.is_empty() {
            Ok(())
        } else {
            self.push(&Event::Metrics { time: now(), step, values })
        }
    }

    fn log_image(&mut self, step: u64, name: &str, image: &Image) -> Result<()> {
        self.push_file(("images", "png"), name, step, image.png())
    }

    fn log_text(&mut self, step: u64, name: &str, text: &str) -> Result<()> {
        self.push_file(("texts", "txt"), name, step, text.as_bytes())
    }

    fn log_histogram(&mut self, step: u64, name: &str, histogram: &Histogram) -> Result<()> {
        self.push_file(("histograms", "json"), name, step, &serde_json::to_vec(histogram)?)
    }

    fn name(&self) -> &'static str {
        "mlflow"
    }

    fn mark(&mut self) -> Result<Value> {
        let queue = &self.stage()?.queue;
        queue.sync().map(|()| queue.len.into())
    }

    /// MLflow can't take a point back, so one that comes again with the same value isn't sent.
    fn rewind(&mut self, mark: Value) -> Result<()> {
        let Stage { folder, queue, logged_before, .. } = self.stage()?;
        for event in events(folder, mark.as_u64().unwrap_or(queue.len), queue.len)? {
            if let (Event::Metrics { step, values, .. }, _) = event? {
                logged_before.extend(values.into_iter().map(|(key, bits)| (step, key, bits)));
            }
        }
        Ok(())
    }

    fn log_end(&mut self, end: &LogEnd) -> Result<()> {
        let status = if end.has_succeeded { "FINISHED" } else { "FAILED" };
        self.stage()?.status = status;
        let Some(model) = end.model.filter(|_| self.log_model && end.has_succeeded) else {
            return Ok(());
        };
        let mut names =
            CheckpointHeader::read(model).map_or(Vec::new(), |header| header.part_files);
        names.push(model.file_name().unwrap_or_default().display().to_string());
        let run_folder = std::path::absolute(self.stage()?.folder.with_file_name(""))?;
        for name in names {
            let mut file = std::path::absolute(model.with_file_name(&name))?;
            // A relative path still holds after the run's folder has moved to another machine.
            if let Ok(within) = file.strip_prefix(&run_folder) {
                file = Path::new("..").join(within);
            }
            self.push(&Event::Artifact { name: format!("model/{name}"), file })?;
        }
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let Some(Stage { folder, mut queue, sender, parameters, status, .. }) = self.stage.take()
        else {
            return Ok(());
        };
        // A resume may have logged nothing new, and still has to end the run.
        if parameters.is_none() || (queue.len > 0 && status == "FINISHED") {
            queue.push(&Event::Status { time: now(), status: status.into() })?;
        }
        queue.sync()?;
        sender.queue_has_grown(queue.len);
        if let Some(problem) = sender.finish(self.patience) {
            warn(format!(
                "MLflow at {} doesn't have the whole run ({problem}). The rest is in {}, and the \
                 next start of this run, or send_backlog, tries again",
                self.server,
                folder.display()
            ));
        }
        Ok(())
    }
}
