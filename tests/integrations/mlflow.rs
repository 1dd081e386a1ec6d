use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use nilas_mlflow::MlflowLogger;
use nilas_tests::{Need, Result, Running, Suite, assert_fails, program, python, run};
use nilas_trainer::core::Checkpoint;
use rustix::process::Signal;

use crate::server::proxy::{Proxy, is_put};
use crate::server::{Server, free_ports};
use crate::training::{Descent, Hold, batches, builder};

const LOGS: &str = "lightning_logs/version_0";

fn start_server(port: u16) -> Result<Server> {
    start_server_with(port, &[])
}

fn start_server_with(port: u16, arguments: &[&str]) -> Result<Server> {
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
    Server::start(command.args(arguments).arg(format!("--port={port}")), port)
}

fn logger(port: &str) -> Result<MlflowLogger> {
    Ok(MlflowLogger::new(&format!("http://127.0.0.1:{port}"))?
        .experiment("a b/c'd")
        .log_model(true))
}

fn fit() -> Result<()> {
    let patience = Duration::from_secs(std::env::var("PATIENCE")?.parse()?);
    let logger = logger(&std::env::var("PORT")?)?.patience(patience);
    let is_sharded = std::env::var("SHARDED").is_ok();
    let builder = builder().devices(1 + usize::from(is_sharded)).shard_parameters(is_sharded);
    let mut trainer = builder.extra_logger(logger).max_epochs(5).build()?;
    let mut task = Descent::new(2048, trainer.device());
    Ok(trainer.fit(&mut task, &mut batches(), ()).map(drop)?)
}

fn fit_command(port: u16, patience: u64) -> Command {
    let mut command = program(fit);
    command.env("PORT", port.to_string()).env("PATIENCE", patience.to_string());
    command
}

/// Runs `script` with `client`, which is MLflow's own, and `runs`, which lists the experiment's.
fn with_client(port: u16, script: &str) -> Result<String> {
    const START: &str = r#"
import csv, json, math, os, sys
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
import mlflow
mlflow.set_tracking_uri(f"http://127.0.0.1:{sys.argv[1]}")
client = mlflow.MlflowClient()
def runs():
    return client.search_runs([client.get_experiment_by_name("a b/c'd").experiment_id])
"#;
    python(&format!("{START}{script}"), &[&port.to_string(), LOGS])
}

/// Reads the run back with MLflow's own client, and holds it to the CSV log.
fn assert_server_has_the_run(port: u16) -> Result<()> {
    const SCRIPT: &str = r#"
from PIL import Image
from safetensors import safe_open
[run] = runs()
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
    with_client(port, SCRIPT).map(drop)
}

fn wait_until_the_server_has_a_part() {
    let has_sent = || {
        let state = std::fs::read(format!("{LOGS}/mlflow/state.json")).unwrap_or_default();
        serde_json::from_slice::<serde_json::Value>(&state)
            .is_ok_and(|state| state["sent"].as_u64() > Some(2000))
    };
    assert!(nilas_tests::wait_until(crate::server::PATIENCE, has_sent));
}

fn send_backlog(port: u16) -> Result<()> {
    Ok(logger(&port.to_string())?.patience(crate::server::PATIENCE).send_backlog(LOGS)?)
}

fn a_stopped_server_and_a_killed_run_lose_nothing() -> Result<()> {
    let [port] = free_ports();
    let server = start_server(port)?;
    let [first, second] = [Hold::at(6)?, Hold::at(15)?];
    let running = Running::start(&mut fit_command(port, 200))?;
    first.wait_for_the_run();
    wait_until_the_server_has_a_part();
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
    send_backlog(port)?;
    assert_server_has_the_run(port)
}

fn metrics_pass_the_files_that_a_server_refuses() -> Result<()> {
    const HAS_THE_METRICS: &str = r#"
assert len(runs()) == 3
for run in runs():
    assert run.info.status == "FINISHED" and not client.list_artifacts(run.info.run_id)
    assert len(client.get_metric_history(run.info.run_id, "loss")) == 20
for run in runs()[1:]:
    client.delete_run(run.info.run_id)
"#;
    let [port] = free_ports();
    let _server = start_server(port)?;
    let gateway = Proxy::start(port)?;
    for status in [500, 404, 403] {
        let _ = std::fs::remove_dir_all("lightning_logs");
        gateway.refuse(is_put, status);
        let fit = Running::start(&mut fit_command(gateway.port, 200))?;
        if status == 500 {
            // The fit would wait for a server that may recover.
            let has_ended = || gateway.count(|request| request.contains("runs/update")) == 2;
            assert!(nilas_tests::wait_until(crate::server::PATIENCE, has_ended));
            continue;
        }
        let warnings = fit.finish()?.succeeded().stderr;
        assert_eq!(warnings.matches("refused the file").count(), 1, "{warnings}");
    }
    with_client(port, HAS_THE_METRICS)?;
    assert_fails(send_backlog(gateway.port), &["refused", "403"]);
    gateway.allow_all();
    send_backlog(gateway.port)?;
    assert_server_has_the_run(port)
}

fn a_deleted_run_is_sent_again_and_its_files_go_to_the_host_that_it_names() -> Result<()> {
    const DELETE: &str = "[run] = runs()\nclient.delete_run(run.info.run_id)";
    let [port] = free_ports();
    let [tracking, artifacts] = [Proxy::start(port)?, Proxy::start(port)?];
    tracking.refuse(is_put, 403);
    let root = format!("--default-artifact-root=mlflow-artifacts://127.0.0.1:{}/", artifacts.port);
    let _server = start_server_with(port, &[&root])?;

    let hold = Hold::at(12)?;
    let running = Running::start(&mut fit_command(tracking.port, 200))?;
    hold.wait_for_the_run();
    wait_until_the_server_has_a_part();
    with_client(port, DELETE)?;
    drop(hold);
    running.finish()?.succeeded();
    assert_server_has_the_run(port)?;
    assert!(tracking.count(is_put) == 0 && artifacts.count(is_put) >= 4);

    // The same once all has been sent, from the state that the first format would have stored.
    let path = format!("{LOGS}/mlflow/state.json");
    let mut state: serde_json::Value = serde_json::from_slice(&std::fs::read(&path)?)?;
    state["format_version"] = 1.into();
    state.as_object_mut().expect("an object").remove("first_unsent_file").expect("the new field");
    std::fs::write(path, state.to_string())?;
    let uploads = artifacts.count(is_put);
    send_backlog(tracking.port)?;
    assert_eq!(artifacts.count(is_put), uploads);
    with_client(port, DELETE)?;
    send_backlog(tracking.port)?;
    assert_server_has_the_run(port)
}

fn a_sharded_model_can_be_read_from_the_chosen_workspace() -> Result<()> {
    const DOWNLOAD: &str = r#"
assert client.get_experiment_by_name("a b/c'd") is None
mlflow.set_workspace("team")
[run] = runs()
os.mkdir("fetched")
client.download_artifacts(run.info.run_id, "model", "fetched")
[name] = [name for name in os.listdir("fetched/model") if name.endswith(".ckpt")]
print(name)
"#;
    let [port] = free_ports();
    let _server = start_server_with(port, &["--enable-workspaces"])?;
    with_client(port, "mlflow.create_workspace('team')")?;
    run(fit_command(port, 200).env("SHARDED", "1").env("MLFLOW_WORKSPACE", "team"))?.succeeded();
    let name = with_client(port, DOWNLOAD)?;
    assert_eq!(std::fs::read_dir("fetched/model")?.count(), 2, "the checkpoint and its parts");
    let device = burn::tensor::Device::flex();
    let mut task = Descent::new(2048, &device);
    let ballast = task.ballast.val().into_data();
    task.ballast = task.ballast.map(|ballast| ballast.zeros_like());
    Checkpoint::read(format!("fetched/model/{}", name.trim()))?.load_weights(&mut task)?;
    assert_eq!(task.ballast.val().into_data(), ballast);
    Ok(())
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
    suite.test_with(&[Need::Python], metrics_pass_the_files_that_a_server_refuses);
    suite.test_with(
        &[Need::Python],
        a_deleted_run_is_sent_again_and_its_files_go_to_the_host_that_it_names,
    );
    suite.test_with(&[Need::Python], a_sharded_model_can_be_read_from_the_chosen_workspace);
    suite.test(a_bad_address_is_refused_without_its_password);
}
