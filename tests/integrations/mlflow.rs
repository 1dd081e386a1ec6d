use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use nilas_mlflow::MlflowLogger;
use nilas_tests::{Need, Result, Running, Suite, assert_fails, program, python, run};
use rustix::process::Signal;

use crate::server::{Server, free_ports};
use crate::training::{Descent, Hold, batches, builder};

const LOGS: &str = "lightning_logs/version_0";

fn start_server(port: u16) -> Result<Server> {
    let mut command = Command::new(Need::Python.path());
    command.args([
        "-m",
        "mlflow",
        "server",
        "--host=127.0.0.1",
        "--workers=1",
        "--backend-store-uri=sqlite:///mlflow.db",
    ]);
    command
        .env("MLFLOW_DISABLE_TELEMETRY", "true")
        .env("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false");
    Server::start(command.arg(format!("--port={port}")), port)
}

fn logger(port: &str) -> Result<MlflowLogger> {
    Ok(MlflowLogger::new(&format!("http://127.0.0.1:{port}"))?
        .experiment("a b/c'd")
        .log_model(true))
}

fn fit() -> Result<()> {
    let patience = Duration::from_secs(std::env::var("PATIENCE")?.parse()?);
    let logger = logger(&std::env::var("PORT")?)?.patience(patience);
    let mut trainer = builder().extra_logger(logger).max_epochs(5).build()?;
    let mut task = Descent::new(1, trainer.device());
    Ok(trainer.fit(&mut task, &mut batches(), ()).map(drop)?)
}

fn fit_command(port: u16, patience: u64) -> Command {
    let mut command = program(fit);
    command.env("PORT", port.to_string()).env("PATIENCE", patience.to_string());
    command
}

/// Reads the run back with MLflow's own client, and holds it to the CSV log.
fn assert_server_has_the_run(port: u16) -> Result<()> {
    const SCRIPT: &str = r#"
import csv, json, math, os, sys
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow
from PIL import Image
from safetensors import safe_open
mlflow.set_tracking_uri(f"http://127.0.0.1:{sys.argv[1]}")
client = mlflow.MlflowClient()
[run] = client.search_runs([client.get_experiment_by_name("a b/c'd").experiment_id])
id = run.info.run_id
assert run.info.status == "FINISHED", run.info
assert len(run.data.params) == 131 and run.data.params["name"] == "o'clock, \"quoted\"", run.data.params
found = sorted((point.step, point.value) for point in client.get_metric_history(id, "loss"))
rows = [row for row in csv.DictReader(open(f"{sys.argv[2]}/metrics.csv")) if row["loss"]]
assert [step for step, _ in found] == list(range(20)), found
assert all(math.isclose(value, float(row["loss"]), rel_tol=1e-6) for (_, value), row in zip(found, rows))
assert all(run.data.metrics[f"wide/{index}"] == index for index in range(1200))
[odd] = [value for name, value in run.data.metrics.items() if name.startswith("top_5")]
assert math.isnan(odd)
def fetch(folder):
    [file] = client.list_artifacts(id, folder)
    return client.download_artifacts(id, file.path, ".")
assert Image.open(fetch("images/picture")).size == (2, 2)
assert open(fetch("texts/answer"), encoding="utf-8").read() == "*één*\n<b>"
assert sum(json.load(open(fetch("histograms/spread")))["counts"]) == 3
assert "weights.weight" in safe_open(fetch("model"), "numpy").keys()
"#;
    python(SCRIPT, &[&port.to_string(), LOGS]).map(drop)
}

fn a_stopped_server_and_a_killed_run_lose_nothing() -> Result<()> {
    let [port] = free_ports();
    let server = start_server(port)?;
    let [first, second] = [Hold::at(6)?, Hold::at(15)?];
    let running = Running::start(&mut fit_command(port, 200))?;
    first.wait_for_the_run();
    let has_sent = || {
        let state = std::fs::read(format!("{LOGS}/mlflow/state.json")).unwrap_or_default();
        serde_json::from_slice::<serde_json::Value>(&state)
            .is_ok_and(|state| state["sent"].as_u64() > Some(2000))
    };
    assert!(nilas_tests::wait_until(crate::server::PATIENCE, has_sent));
    drop(server);
    drop(first);
    second.wait_for_the_run();
    running.signal(Signal::KILL)?;
    running.finish()?;
    drop(second);

    let _server = start_server(port)?;
    run(&mut fit_command(port, 200))?.succeeded();
    assert_server_has_the_run(port)
}

fn a_server_that_never_answers_gets_the_backlog_later() -> Result<()> {
    let [port] = free_ports();
    let silent = TcpListener::bind(("127.0.0.1", port))?;
    let outcome = run(&mut fit_command(port, 1))?.succeeded();
    assert!(outcome.stderr.contains("doesn't have the whole run"), "{}", outcome.stderr);
    drop(silent);
    let _server = start_server(port)?;
    logger(&port.to_string())?.patience(crate::server::PATIENCE).send_backlog(LOGS)?;
    assert_server_has_the_run(port)
}

fn tensorboard_reads_texts_and_histograms_beside_it() -> Result<()> {
    const SCRIPT: &str = r#"
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
[text] = events.Tensors("answer/text_summary")
assert (text.step, text.tensor_proto.string_val[0].decode()) == (9, "    *één*\n    <b>")
spread = events.Histograms("spread")[0].histogram_value
assert (spread.min, spread.max, spread.sum, spread.bucket[0], spread.bucket[-1]) == (1, 3, 5, 2, 1)
"#;
    let [port] = free_ports();
    run(&mut fit_command(port, 0))?.succeeded();
    python(SCRIPT, &[LOGS]).map(drop)
}

fn a_bad_address_is_refused_without_its_password() -> Result<()> {
    assert_fails(MlflowLogger::new("localhost:5000"), &["localhost:5000", "http://"]);
    let error = MlflowLogger::new("http://me:hunter2@127.0.0.1").expect_err("an error").to_string();
    assert!(error.contains("MLFLOW_TRACKING_PASSWORD") && !error.contains("hunter2"), "{error}");
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.program(fit);
    suite.test_with(&[Need::Python], a_stopped_server_and_a_killed_run_lose_nothing);
    suite.test_with(&[Need::Python], a_server_that_never_answers_gets_the_backlog_later);
    suite.test_with(&[Need::Python], tensorboard_reads_texts_and_histograms_beside_it);
    suite.test(a_bad_address_is_refused_without_its_password);
}
