use std::process::Command;
use std::time::Duration;

use nilas_s3::S3Mirror;
use nilas_tests::{Need, Result, Running, Suite, assert_fails, program, run};
use serde_json::json;

use crate::server::{Server, free_ports};
use crate::training::{Descent, Hold, batches, builder};

const KEY: &str = "AKIDFORTHISTEST";
const SECRET: &str = "secret-for-this-test";
/// Enough for an upload in two parts.
const BALLAST: usize = 4_500_000;

type Ports = [u16; 8];

fn start_server(ports: Ports) -> Result<Server> {
    let credentials = [json!({ "accessKey": KEY, "secretKey": SECRET })];
    let identity = json!({ "name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"] });
    std::fs::write("s3.json", json!({ "identities": [identity] }).to_string())?;
    std::fs::create_dir_all("server")?;
    let mut command = Command::new(Need::SeaweedFs.path());
    command.args([
        "server",
        "-dir=server",
        "-ip=127.0.0.1",
        "-master.telemetry=false",
        "-s3",
        "-s3.config=s3.json",
    ]);
    command.args([
        "-s3.port.iceberg=0",
        "-volume.preStopSeconds=0",
        "-volume.max=32",
        "-master.volumeSizeLimitMB=256",
    ]);
    for (service, ports) in ["s3", "master", "volume", "filer"].iter().zip(ports.chunks(2)) {
        command.args([
            format!("-{service}.port={}", ports[0]),
            format!("-{service}.port.grpc={}", ports[1]),
        ]);
    }
    Server::start(&mut command, ports[0])
}

fn with_credentials(mut command: Command, ports: Ports) -> Command {
    command
        .env("AWS_ACCESS_KEY_ID", KEY)
        .env("AWS_SECRET_ACCESS_KEY", SECRET)
        .env_remove("AWS_SESSION_TOKEN");
    command
        .env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", ports[0]))
        .env("AWS_ALLOW_HTTP", "true");
    command.env("AWS_DEFAULT_REGION", "us-east-1").env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

/// Runs `script` with `s3`, which is boto3's client, and `keys`, which lists the run.
fn with_boto3(ports: Ports, script: &str) -> Result<()> {
    const START: &str = "
import boto3, botocore.config, pathlib, time
s3 = boto3.client('s3', config=botocore.config.Config(retries={'max_attempts': 10}))
def keys():
    pages = s3.get_paginator('list_objects_v2').paginate(Bucket='models', Prefix='a b/run/')
    return {item['Key'].removeprefix('a b/run/') for page in pages for item in page.get('Contents', [])}
";
    let mut command = with_credentials(Command::new(Need::Python.path()), ports);
    run(command.arg("-c").arg(format!("{START}{script}")))?.succeeded();
    Ok(())
}

fn fit() -> Result<()> {
    let mut builder = builder().max_epochs(std::env::var("EPOCHS")?.parse::<u64>()?);
    if let Ok(folder) = std::env::var("FOLDER") {
        let patience = Duration::from_secs(std::env::var("PATIENCE")?.parse()?);
        builder = builder.mirror(S3Mirror::new("s3://models/a b/run", folder)?.patience(patience));
    }
    let mut trainer = builder.build()?;
    let mut task = Descent::new(BALLAST, trainer.device());
    let report = trainer.fit(&mut task, &mut batches(), ())?;
    println!("{} {:?}", report.resumed_from.is_some(), task.weight.val().into_data().as_bytes());
    Ok(())
}

fn fit_in(folder: &str, epochs: u64, ports: Ports) -> Command {
    let mut command = with_credentials(program(fit), ports);
    command.env("FOLDER", folder).env("EPOCHS", epochs.to_string()).env("PATIENCE", "200");
    command
}

fn assert_copy_equals(folder: &str, ports: Ports) -> Result<()> {
    let script = format!(
        "
root = pathlib.Path('{folder}')
local = {{str(path.relative_to(root)): path for path in root.rglob('*') if path.is_file() and path.name[0] != '.'}}
assert keys() == set(local), keys() ^ set(local)
for name, path in local.items():
    if not name.startswith('many/'):
        stored = s3.get_object(Bucket='models', Key='a b/run/' + name)['Body'].read()
        assert stored == path.read_bytes(), name
        assert b'{KEY}' not in stored and b'{SECRET}' not in stored, name
"
    );
    with_boto3(ports, &script)
}

fn a_run_outlasts_a_stopped_server_and_resumes_on_an_empty_disk() -> Result<()> {
    let ports = free_ports();
    let server = start_server(ports)?;
    with_boto3(ports, "s3.create_bucket(Bucket='models')")?;
    let [first, second] = [Hold::at(6)?, Hold::at(15)?];
    let running = Running::start(&mut fit_in("first", 5, ports))?;
    first.wait_for_the_run();
    let has_checkpoint = "any(key.startswith('checkpoints/resume/') for key in keys())";
    with_boto3(
        ports,
        &format!("assert any({has_checkpoint} or time.sleep(0.2) for _ in range(1000))"),
    )?;
    drop(server);
    drop(first);
    second.wait_for_the_run();
    // More than one page of a listing.
    std::fs::create_dir("first/many")?;
    (0..1010).try_for_each(|index| std::fs::write(format!("first/many/{index}"), ""))?;
    let _server = start_server(ports)?;
    drop(second);
    running.finish()?.succeeded();
    assert_copy_equals("first", ports)?;

    std::fs::rename("first", "lost")?;
    let resumed = run(&mut fit_in("first", 7, ports))?.succeeded().stdout;
    let whole = run(program(fit).env("EPOCHS", "7"))?.succeeded().stdout;
    assert_eq!(resumed, whole.replace("false", "true"));
    assert_copy_equals("first", ports)?;

    // The first machine is now behind.
    std::fs::remove_dir_all("first")?;
    std::fs::rename("lost", "first")?;
    let _never_reached = Hold::at(21)?;
    assert_eq!(run(&mut fit_in("first", 7, ports))?.succeeded().stdout, resumed);
    Ok(())
}

fn a_copy_that_fails_is_an_error_and_is_made_up_for() -> Result<()> {
    let ports = free_ports();
    let server = start_server(ports)?;
    with_boto3(ports, "s3.create_bucket(Bucket='models')")?;
    let refused = run(fit_in("run", 1, ports).env("AWS_SECRET_ACCESS_KEY", "another-secret"))?;
    let message = refused.failed(1, &["s3://models/a b/run", "SignatureDoesNotMatch"]).stderr;
    assert!(!message.contains(KEY) && !message.contains("another-secret"), "{message}");

    let hold = Hold::at(1)?;
    let running = Running::start(fit_in("run", 1, ports).env("PATIENCE", "2"))?;
    hold.wait_for_the_run();
    drop(server);
    drop(hold);
    running.finish()?.failed(1, &["the run is safe in run", "the same command"]);
    let _server = start_server(ports)?;
    assert!(run(&mut fit_in("run", 1, ports))?.succeeded().stdout.starts_with("true"));
    assert_copy_equals("run", ports)?;

    run(program(fit).env("EPOCHS", "1"))?.succeeded();
    run(&mut fit_in("lightning_logs/version_0", 1, ports))?.failed(1, &["different runs"]);
    Ok(())
}

fn a_bad_address_is_refused_without_its_secret() -> Result<()> {
    for url in ["models/run", "s3://models", "s3://models/", "s3:///run", "s3://models/../run"] {
        assert_fails(S3Mirror::new(url, "run"), &[url, "s3://bucket/prefix"]);
    }
    let error =
        S3Mirror::new("s3://me:hunter2@models/run", "run").expect_err("an error").to_string();
    assert!(error.contains("AWS_SECRET_ACCESS_KEY") && !error.contains("hunter2"), "{error}");
    Ok(())
}

pub fn register(suite: &mut Suite) {
    let needs = [Need::Python, Need::SeaweedFs];
    suite.program(fit);
    suite.test_with(&needs, a_run_outlasts_a_stopped_server_and_resumes_on_an_empty_disk);
    suite.test_with(&needs, a_copy_that_fails_is_an_error_and_is_made_up_for);
    suite.test(a_bad_address_is_refused_without_its_secret);
}
