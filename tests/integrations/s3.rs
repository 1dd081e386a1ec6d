use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nilas_s3::S3Mirror;
use nilas_tests::{Need, Outcome, Result, Running, Suite, assert_fails, program, run, under};
use nilas_trainer::core::{Callback, Checkpoint, Context, Error, FixedBatches};
use serde_json::json;

use crate::server::proxy::{Proxy, is_put};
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
local = {{str(path.relative_to(root)): path for path in root.rglob('*') if path.is_file() and path.name != '.lock'}}
local = {{name: path for name, path in local.items() if not name.startswith('.')}}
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

/// Prints where each fit starts to train, and ends the second one at a step.
struct Interruption {
    fits: u32,
    step: u64,
}

impl Callback<Descent> for Interruption {
    fn on_fit_start(&mut self, _: &mut Context, _: &mut Descent) -> Result<(), Error> {
        self.fits += 1;
        Ok(())
    }

    fn on_train_start(&mut self, context: &mut Context, _: &mut Descent) -> Result<(), Error> {
        println!("fit {} at step {}", self.fits, context.progress().global_step);
        Ok(())
    }

    fn on_train_batch_start(
        &mut self,
        context: &mut Context,
        _: &mut Descent,
    ) -> Result<(), Error> {
        match self.fits == 2 && context.progress().global_step == self.step {
            true => Err(Error::failed("as planned")),
            false => Ok(()),
        }
    }
}

/// Fits of 2 and 80 steps.
fn two_fits() -> Result<()> {
    let patience = Duration::from_secs(std::env::var("PATIENCE")?.parse()?);
    let mirror = S3Mirror::new("s3://models/a b/run", "run")?.patience(patience);
    let interruption = Interruption { fits: 0, step: std::env::var("STOP")?.parse()? };
    let mut trainer = builder().max_epochs(2).callback(interruption).mirror(mirror).build()?;
    for steps_an_epoch in [1, 40] {
        let mut data = FixedBatches::new(vec![(3.0, 1); steps_an_epoch]);
        let mut task = Descent::new(1, trainer.device());
        let outcome = trainer.fit(&mut task, &mut data, ());
        // When no upload works, the first fit ends in an error although it is finished.
        if steps_an_epoch > 1 || std::env::var("OFFLINE").is_err() {
            outcome?;
        }
    }
    Ok(())
}

/// Runs `two_fits` on machines that each have a working folder, through a gateway to one server.
struct Fleet {
    ports: Ports,
    gateway: Proxy,
    server: Server,
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.server.kill();
    }
}

impl Fleet {
    fn start() -> Result<Self> {
        let ports = free_ports();
        let server = start_server(ports)?;
        with_boto3(ports, "s3.create_bucket(Bucket='models')")?;
        Ok(Self { ports, gateway: Proxy::start(ports[0])?, server })
    }

    fn command(&self, machine: &str, stop: u64) -> Result<Command> {
        std::fs::create_dir_all(machine)?;
        let mut command = with_credentials(program(two_fits), [self.gateway.port; 8]);
        command.env("STOP", stop.to_string()).env("PATIENCE", "200").current_dir(machine);
        Ok(command)
    }

    /// Trains the second fit from step `start`, where it must resume, to `stop`.
    #[track_caller]
    fn train(&self, machine: &str, start: u64, stop: u64) -> Result<Outcome> {
        let outcome = run(&mut self.command(machine, stop)?)?.failed(1, &["as planned"]);
        assert!(outcome.stdout.ends_with(&format!("fit 2 at step {start}\n")), "{outcome}");
        Ok(outcome)
    }

    /// Starts a job, and returns once it waits at `step`. Dropping it kills it.
    fn hold(&self, machine: &str, step: u64) -> Result<Running> {
        std::fs::write(format!("{machine}/hold-{step}"), "")?;
        let running = Running::start(&mut self.command(machine, 1000)?)?;
        let held = format!("{machine}/held-{step}");
        assert!(nilas_tests::wait_until(crate::server::PATIENCE, || Path::new(&held).exists()));
        Ok(running)
    }

    /// Resumes the second fit and trains it to `stop`, while the server takes no upload of that work.
    fn train_offline(&self, machine: &str, stop: u64) -> Result<()> {
        self.gateway.refuse(is_put, 403);
        run(self.command(machine, stop)?.env("PATIENCE", "0").env("OFFLINE", "1"))?
            .failed(1, &["as planned"]);
        self.gateway.allow_all();
        Ok(())
    }
}

/// The steps of the checkpoints that a machine has set aside. Each must be readable.
fn steps_set_aside(machine: &str) -> Result<Vec<u64>> {
    let entries = walkdir::WalkDir::new(Path::new(machine).join("run/.mirror-set-aside"));
    let paths = entries.into_iter().flatten().map(walkdir::DirEntry::into_path);
    let checkpoints = paths.filter(|path| path.extension().is_some_and(|end| end == "ckpt"));
    checkpoints.map(|path| Ok(Checkpoint::read(path)?.progress().global_step)).collect()
}

fn a_program_of_two_fits_moves_to_another_machine_and_back() -> Result<()> {
    let fleet = Fleet::start()?;
    // Not every store has a request that deletes many objects.
    fleet.gateway.refuse(|request| request.contains("?delete"), 501);
    std::fs::create_dir_all("a/run")?;
    std::fs::write("a/run/marker", "")?;
    std::fs::write("a/run/.env", format!("AWS_SECRET_ACCESS_KEY={SECRET}"))?;
    fleet.train("a", 0, 5)?;
    // A folder of the previous release has no ledger.
    run(Command::new("cp").args(["-R", "a", "old"]))?.succeeded();
    std::fs::remove_file("old/run/.mirror.json")?;

    fleet.train("b", 5, 6)?;
    assert!(!Path::new("b/run/.env").exists());
    std::fs::remove_file("b/run/marker")?;
    fleet.train("b", 6, 70)?;
    let outcome = fleet.train("a", 70, 71)?;
    assert!(!outcome.stderr.contains("set-aside"), "{outcome}");
    assert!(!Path::new("a/run/marker").exists());
    assert_copy_equals("a/run", fleet.ports)?;
    fleet.train("old", 71, 72)?;
    assert_copy_equals("old/run", fleet.ports)?;
    assert!(fleet.gateway.count(|request| request.starts_with("DELETE ")) > 0);

    // Checkpoints that were deleted by hand come back, and aren't deleted from the copy.
    std::fs::remove_dir_all("old/run/checkpoints")?;
    fleet.train("old", 72, 73)?;

    // A machine that is killed has logs that it never sent.
    drop(fleet.hold("old", 75)?);
    std::fs::remove_file("old/hold-75")?;
    fleet.train("b", 73, 77)?;
    fleet.train("old", 77, 78)?;
    assert_copy_equals("old/run", fleet.ports)
}

fn the_further_of_two_machines_continues_and_the_other_loses_nothing() -> Result<()> {
    let fleet = Fleet::start()?;
    fleet.train("a", 0, 5)?;
    // The machine that is behind has saved more often, so its checkpoints have higher numbers.
    for stop in [6, 7, 8] {
        fleet.train_offline("a", stop)?;
    }
    fleet.train("b", 5, 20)?;
    fleet.train("a", 20, 21)?;
    assert!(steps_set_aside("a")?.contains(&8));

    fleet.train_offline("b", 30)?;
    fleet.train("a", 21, 22)?;
    fleet.train("a", 22, 23)?;
    fleet.train("b", 30, 31)?;
    assert!(steps_set_aside("b")?.contains(&23));
    assert_copy_equals("b/run", fleet.ports)?;
    fleet.train("c", 31, 32).map(drop)
}

fn a_job_that_wakes_up_after_another_took_over_writes_nothing() -> Result<()> {
    let fleet = Fleet::start()?;
    fleet.train("a", 0, 5)?;
    let sleeper = fleet.hold("a", 6)?;
    run(&mut fleet.command("a", 1000)?)?.failed(1, &["another job is using run"]);
    fleet.train("b", 5, 70)?;
    std::fs::remove_file("a/hold-6")?;
    sleeper.finish()?.failed(1, &["another job has written", "s3://models/a b/run"]);
    assert_copy_equals("b/run", fleet.ports)
}

fn a_folder_may_have_more_files_than_a_process_can_open() -> Result<()> {
    let fleet = Fleet::start()?;
    let ports = fleet.ports;
    std::fs::create_dir_all("first/many")?;
    (0..1600).try_for_each(|index| std::fs::write(format!("first/many/{index}"), "A text."))?;
    for (folder, epochs) in [("first", 2), ("second", 3)] {
        let mut limited = Command::new("sh");
        limited.args(["-c", "ulimit -n 1024 && exec \"$0\""]).env_remove("AWS_SESSION_TOKEN");
        run(&mut under(limited, &fit_in(folder, epochs, ports)))?.succeeded();
    }
    assert_eq!(std::fs::read_dir("second/many")?.count(), 1600);
    assert_copy_equals("second", ports)
}

fn a_tilde_in_the_folder_is_the_home_folder() -> Result<()> {
    let fleet = Fleet::start()?;
    let home = std::env::current_dir()?.join("home");
    run(fit_in("~/run", 1, fleet.ports).env("HOME", home))?.succeeded();
    assert!(!std::fs::exists("~")?);
    assert_copy_equals("home/run", fleet.ports)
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
    suite.program(two_fits);
    suite.test_with(&needs, a_program_of_two_fits_moves_to_another_machine_and_back);
    suite.test_with(&needs, the_further_of_two_machines_continues_and_the_other_loses_nothing);
    suite.test_with(&needs, a_job_that_wakes_up_after_another_took_over_writes_nothing);
    suite.test_with(&needs, a_folder_may_have_more_files_than_a_process_can_open);
    suite.test_with(&needs, a_tilde_in_the_folder_is_the_home_folder);
    suite.test(a_bad_address_is_refused_without_its_secret);
}
