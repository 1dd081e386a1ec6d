//! MLflow's REST API.

use std::fs::File;
use std::time::Duration;

use nilas_core::{Error, Result, ensure};
use reqwest::blocking::RequestBuilder;
use reqwest::{Method, StatusCode, Url};
use serde_json::{Value, json};

use crate::queue::State;

const TIMEOUT: Duration = Duration::from_secs(60);
/// The slowest upload that is waited for.
const BYTES_A_SECOND: u64 = 1 << 20;
const RUN_TAG: &str = "nilas.run";
const ARTIFACTS_API: &str = "api/2.0/mlflow-artifacts/artifacts";

pub(crate) enum Failure {
    /// Sending this request again won't help.
    Refused(String),
    Absent(String),
    /// It may work later.
    Unavailable(String),
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Refused(cause) | Self::Absent(cause) | Self::Unavailable(cause)) = self;
        f.write_str(cause)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub(crate) type Answer<T> = std::result::Result<T, Failure>;

pub(crate) fn parse_server(uri: &str) -> Result<Url> {
    ensure!(
        !uri.contains(['@', '?']),
        "a tracking URI can't hold credentials or a query: set MLFLOW_TRACKING_TOKEN, or \
         MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
    );
    let url = Url::parse(uri).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| {
        Error::invalid(format!("the tracking URI {uri:?} must start with http:// or https://"))
    })
}

pub(crate) struct Client {
    http: reqwest::blocking::Client,
    server: Url,
}

/// A run on the server.
pub(crate) struct Run {
    pub id: String,
    artifact_uri: String,
}

impl Client {
    pub fn new(server: &str) -> Result<Self> {
        let http = reqwest::blocking::Client::builder()
            .connect_timeout(Duration::from_secs(10))
            .timeout(TIMEOUT);
        Ok(Self { http: http.build().map_err(Error::failed)?, server: parse_server(server)? })
    }

    /// A request with the credentials and the workspace that MLflow's own client would send.
    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        let is_downgrade = self.server.scheme() == "https" && url.scheme() != "https";
        let mut request = self.http.request(method, url);
        if let Some(workspace) = variable("MLFLOW_WORKSPACE") {
            request = request.header("X-MLFLOW-WORKSPACE", workspace.trim());
        }
        let login = variable("MLFLOW_TRACKING_USERNAME").zip(variable("MLFLOW_TRACKING_PASSWORD"));
        match (login, variable("MLFLOW_TRACKING_TOKEN")) {
            _ if is_downgrade => request,
            (Some((user, password)), _) => request.basic_auth(user, Some(password)),
            (None, Some(token)) => request.bearer_auth(token),
            (None, None) => request,
        }
    }

    fn tracking_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.request(method, below(self.server.clone(), &format!("api/2.0/mlflow/{path}")))
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer<Value> {
        Reply::to(self.tracking_request(Method::POST, path).json(body))?.into_json()
    }

    /// The id of an experiment, which is made if the server has none of this name.
    fn experiment_id(&self, name: &str) -> Answer<Value> {
        let request = self.tracking_request(Method::GET, "experiments/get-by-name");
        let mut experiment = match Reply::to(request.query(&[("experiment_name", name)]))?
            .into_json()
        {
            Err(Failure::Absent(_)) => self.post("experiments/create", &json!({ "name": name }))?,
            other => other?["experiment"].take(),
        };
        if experiment["lifecycle_stage"] == "deleted" {
            return Err(Failure::Unavailable(format!(
                "the experiment {name:?} was deleted; restore it, or choose another"
            )));
        }
        Ok(experiment["experiment_id"].take())
    }

    /// The run of `state`. `None` if the server has never had it, or it was deleted.
    pub fn find_run(&self, state: &State) -> Answer<Option<Run>> {
        let search = json!({
            "experiment_ids": [self.experiment_id(&state.experiment)?],
            "filter": format!("tags.`{RUN_TAG}` = '{}'", state.tag),
            "max_results": 1,
        });
        match &self.post("runs/search", &search)?["runs"][0]["info"] {
            Value::Null => Ok(None),
            info => Run::from_info(info).map(Some),
        }
    }

    pub fn create_run(&self, state: &State) -> Answer<Run> {
        let run = json!({
            "experiment_id": self.experiment_id(&state.experiment)?,
            "run_name": state.run_name,
            "start_time": state.start_time,
            "tags": [{ "key": RUN_TAG, "value": state.tag }],
        });
        Run::from_info(&self.post("runs/create", &run)?["run"]["info"])
    }

    /// Where a run's files go. `None` if no server takes them, as when clients are to write to a bucket.
    fn artifact_folder(&self, run: &Run) -> Option<Url> {
        let uri = Url::parse(&run.artifact_uri).ok()?;
        match uri.scheme() {
            "http" | "https" => Some(uri),
            "mlflow-artifacts" => {
                let server = &self.server;
                let host = if uri.authority().is_empty() { server } else { &uri }.authority();
                let (base, path) = (server.path().trim_end_matches('/'), uri.path());
                let url = format!("{}://{host}{base}/{ARTIFACTS_API}{path}", server.scheme());
                Url::parse(&url).ok()
            }
            _ => None,
        }
    }

    pub fn upload(&self, run: &Run, name: &str, file: File) -> Answer<()> {
        let folder = self.artifact_folder(run).ok_or_else(|| {
            Failure::Refused(
                "it takes no files for this experiment; use one that was made while the server \
                 ran with --serve-artifacts"
                    .into(),
            )
        })?;
        let len = file.metadata().map_err(Error::from)?.len();
        let timeout = TIMEOUT + Duration::from_secs(len / BYTES_A_SECOND);
        let request = self.request(Method::PUT, below(folder, name)).timeout(timeout);
        let reply = Reply::to(request.body(file))?;
        match reply.status {
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
                Err(Failure::Unavailable(reply.describe()))
            }
            status if status.is_client_error() => Err(Failure::Refused(reply.describe())),
            status if status.is_success() && reply.is_empty => Ok(()),
            _ => reply.into_json().map(drop),
        }
    }
}

impl Run {
    fn from_info(info: &Value) -> Answer<Self> {
        match (info["run_id"].as_str(), info["artifact_uri"].as_str()) {
            (Some(id), Some(uri)) => Ok(Self { id: id.into(), artifact_uri: uri.into() }),
            _ => Err(Failure::Unavailable("its answer names no run".into())),
        }
    }
}

/// A blank variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn below(mut url: Url, path: &str) -> Url {
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().extend(path.split('/'));
    }
    url
}

struct Reply {
    status: StatusCode,
    is_empty: bool,
    /// A proxy's page can have any status, so only MLflow's own JSON counts.
    body: Option<Value>,
}

impl Reply {
    fn to(request: RequestBuilder) -> Answer<Self> {
        let unavailable = |error: reqwest::Error| {
            let first: &dyn std::error::Error = &error;
            let causes = std::iter::successors(Some(first), |&cause| cause.source());
            Failure::Unavailable(causes.last().map(ToString::to_string).unwrap_or_default())
        };
        let response = request.send().map_err(unavailable)?;
        let status = response.status();
        let bytes = response.bytes().map_err(unavailable)?;
        let body = serde_json::from_slice(&bytes).ok().filter(Value::is_object);
        Ok(Self { status, is_empty: bytes.is_empty(), body })
    }

    fn describe(&self) -> String {
        let message = self.body.as_ref().and_then(|body| body["message"].as_str());
        let message = message.unwrap_or("the answer isn't MLflow's");
        format!("{}: {}", self.status, message.chars().take(300).collect::<String>())
    }

    fn into_json(self) -> Answer<Value> {
        let cause = self.describe();
        match self.body {
            Some(body) if self.status.is_success() => Ok(body),
            Some(body) if body["error_code"] == "RESOURCE_DOES_NOT_EXIST" => {
                Err(Failure::Absent(cause))
            }
            Some(body) if body["error_code"] == "INVALID_PARAMETER_VALUE" => {
                Err(Failure::Refused(cause))
            }
            _ if self.status == StatusCode::PAYLOAD_TOO_LARGE => Err(Failure::Refused(cause)),
            _ => Err(Failure::Unavailable(cause)),
        }
    }
}
