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

pub(crate) enum Failure {
    /// The server will never take this request.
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

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let mut url = self.server.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(["api", "2.0"]).extend(path.split('/'));
        }
        let request = self.http.request(method, url);
        let variable = |name: &str| std::env::var(format!("MLFLOW_TRACKING_{name}")).ok();
        match (variable("USERNAME"), variable("TOKEN")) {
            (Some(user), _) => request.basic_auth(user, variable("PASSWORD")),
            (None, Some(token)) => request.bearer_auth(token),
            (None, None) => request,
        }
    }

    pub fn post(&self, path: &str, body: &Value) -> Answer<Value> {
        send(self.request(Method::POST, &format!("mlflow/{path}")).json(body))
    }

    /// The run of `state`, which is made if the server has none.
    pub fn find_run(&self, state: &State) -> Answer<Run> {
        let query = [("experiment_name", &state.experiment)];
        let found = send(self.request(Method::GET, "mlflow/experiments/get-by-name").query(&query));
        let experiment = match found {
            Err(Failure::Absent(_)) => {
                self.post("experiments/create", &json!({ "name": state.experiment }))?
            }
            other => other?["experiment"].take(),
        };
        let experiment = &experiment["experiment_id"];
        let filter = format!("tags.`{RUN_TAG}` = '{}'", state.tag);
        let search = json!({ "experiment_ids": [experiment], "filter": filter, "max_results": 1 });
        let mut info = self.post("runs/search", &search)?["runs"][0]["info"].clone();
        if info.is_null() {
            let run = json!({
                "experiment_id": experiment,
                "run_name": state.run_name,
                "start_time": state.start_time,
                "tags": [{ "key": RUN_TAG, "value": state.tag }],
            });
            info = self.post("runs/create", &run)?["run"]["info"].clone();
        }
        let (Some(id), Some(artifact_uri)) =
            (info["run_id"].as_str(), info["artifact_uri"].as_str())
        else {
            return Err(Failure::Unavailable("its answer names no run".into()));
        };
        Ok(Run { id: id.into(), artifact_uri: artifact_uri.into() })
    }

    pub fn upload(&self, run: &Run, name: &str, file: File) -> Answer<()> {
        let uri =
            Url::parse(&run.artifact_uri).ok().filter(|uri| uri.scheme() == "mlflow-artifacts");
        let Some(uri) = uri else {
            return Err(Failure::Refused(
                "it takes no files for this experiment; start it with --serve-artifacts".into(),
            ));
        };
        let len = file.metadata().map_err(Error::from)?.len();
        let path = format!("mlflow-artifacts/artifacts/{}/{name}", uri.path().trim_matches('/'));
        let timeout = TIMEOUT + Duration::from_secs(len / BYTES_A_SECOND);
        send(self.request(Method::PUT, &path).timeout(timeout).body(file)).map(drop)
    }
}

fn send(request: RequestBuilder) -> Answer<Value> {
    let unavailable = |error: reqwest::Error| {
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |&cause| cause.source());
        Failure::Unavailable(causes.last().map(ToString::to_string).unwrap_or_default())
    };
    let response = request.send().map_err(unavailable)?;
    let status = response.status();
    let body = serde_json::from_slice::<Value>(&response.bytes().map_err(unavailable)?);
    // A proxy's page can have any status, so only MLflow's own word counts.
    let body = body.ok().filter(Value::is_object);
    let message =
        body.as_ref().and_then(|body| body["message"].as_str()).unwrap_or("no answer of MLflow's");
    let cause = format!("{status}: {}", message.chars().take(300).collect::<String>());
    match body {
        Some(body) if status.is_success() => Ok(body),
        Some(body) if body["error_code"] == "RESOURCE_DOES_NOT_EXIST" => {
            Err(Failure::Absent(cause))
        }
        Some(body) if body["error_code"] == "INVALID_PARAMETER_VALUE" => {
            Err(Failure::Refused(cause))
        }
        _ if status == StatusCode::PAYLOAD_TOO_LARGE => Err(Failure::Refused(cause)),
        _ => Err(Failure::Unavailable(cause)),
    }
}
