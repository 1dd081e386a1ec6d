//! Runs each test in a process and a folder of its own.
//!
//! So a test can launch ranks, seed Burn's generator and write to its working directory. One whose
//! [`Need`] isn't met is reported as ignored.

mod mirror;
mod process;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, RwLock};

pub use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
pub use mirror::mirrored;
pub use process::{Outcome, Running, run, wait_until};

// As a dev-dependency it would change Burn's features, and so have it built twice.
pub use npyz;
// The same goes for these, which only the tests use.
use {burn_router as _, proptest as _, syn as _};

/// Names the one body that a child process runs.
const BODY: &str = "NILAS_TEST_BODY";

/// What a test needs of the machine. A variable of the environment says that it is there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// `NILAS_TEST_GPU`, which `cargo xtask gpu-test` sets.
    Gpu,
    /// The same, while no other test runs: this one fills the GPU's memory.
    WholeGpu,
    /// `NILAS_TEST_DATA`: a folder with NSIDC-0081's 2015 and 2016 in `nsidc0081_daily_north`.
    Data,
    /// `NILAS_TEST_PYTHON`: an interpreter with the packages of `.ci/requirements.txt`.
    Python,
    /// `NILAS_TEST_HUB`: Hugging Face's models can be downloaded.
    Hub,
    /// `NILAS_TEST_SEAWEEDFS`: SeaweedFS's `weed`, an S3 server.
    SeaweedFs,
    /// `NILAS_TEST_OPEN_MPI`: Open MPI's `mpiexec`.
    OpenMpi,
    /// `NILAS_TEST_MPICH`: MPICH's `mpiexec`.
    Mpich,
    /// `NILAS_TEST_NAMESPACES`: `unshare --map-root-user --net` works, and `ip` is there.
    Namespaces,
    /// `NILAS_TEST_SANITIZER`: NVIDIA's `compute-sanitizer`.
    Sanitizer,
}

impl Need {
    fn value(self) -> Option<PathBuf> {
        let variable = match self {
            Self::Gpu | Self::WholeGpu => "NILAS_TEST_GPU",
            Self::Data => "NILAS_TEST_DATA",
            Self::Python => "NILAS_TEST_PYTHON",
            Self::Hub => "NILAS_TEST_HUB",
            Self::SeaweedFs => "NILAS_TEST_SEAWEEDFS",
            Self::OpenMpi => "NILAS_TEST_OPEN_MPI",
            Self::Mpich => "NILAS_TEST_MPICH",
            Self::Namespaces => "NILAS_TEST_NAMESPACES",
            Self::Sanitizer => "NILAS_TEST_SANITIZER",
        };
        std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
    }

    /// The path that the variable holds.
    pub fn path(self) -> PathBuf {
        self.value().unwrap_or_else(|| panic!("the test didn't declare that it needs {self:?}"))
    }
}

/// Where a test computes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// The CPU.
    Cpu,
    /// GPU 0.
    Gpu,
}

struct Body {
    name: String,
    /// `None` for a program that tests start.
    needs: Option<Vec<Need>>,
    run: Box<dyn Fn() -> Result<()>>,
}

/// The tests of one binary. Each is named after its function.
#[derive(Default)]
pub struct Suite {
    bodies: Vec<Body>,
}

fn name_of<F>(function: &F) -> String {
    let path = std::any::type_name_of_val(function);
    path.split_once("::").map_or(path, |(_, inside)| inside).to_owned()
}

impl Suite {
    /// A test that runs anywhere.
    pub fn test(&mut self, body: impl Fn() -> Result<()> + 'static) {
        self.test_with(&[], body);
    }

    /// A test with needs.
    pub fn test_with(&mut self, needs: &[Need], body: impl Fn() -> Result<()> + 'static) {
        let on_gpu = needs.contains(&Need::Gpu) || needs.contains(&Need::WholeGpu);
        let prefix = if on_gpu { "gpu::" } else { "" };
        let name = format!("{prefix}{}", name_of(&body));
        self.bodies.push(Body { name, needs: Some(needs.to_vec()), run: Box::new(body) });
    }

    /// One body as a test on the CPU and another on a GPU.
    pub fn on_each_device(&mut self, body: impl Fn(Place) -> Result<()> + Copy + 'static) {
        for (place, prefix, needs) in
            [(Place::Cpu, "", vec![]), (Place::Gpu, "gpu::", vec![Need::Gpu])]
        {
            let name = format!("{prefix}{}", name_of(&body));
            self.bodies.push(Body { name, needs: Some(needs), run: Box::new(move || body(place)) });
        }
    }

    /// The tests that `register` adds, and a copy of each GPU test among them that runs [`sanitized`].
    /// A copy's name starts with `gpu::sanitized::`.
    pub fn also_sanitized(&mut self, register: impl FnOnce(&mut Self)) {
        let first = self.bodies.len();
        register(self);
        let copy = |body: &Body| {
            let name = format!("gpu::sanitized::{}", body.name.strip_prefix("gpu::")?);
            let needs = [body.needs.as_deref()?, &[Need::Sanitizer]].concat();
            let original = body.name.clone();
            let run = Box::new(move || sanitized(&command(&original)));
            Some(Body { name, needs: Some(needs), run })
        };
        let copies: Vec<_> = self.bodies[first..].iter().filter_map(copy).collect();
        self.bodies.extend(copies);
    }

    /// No test itself, but something that tests start with [`program`].
    pub fn program(&mut self, body: impl Fn() -> Result<()> + 'static) {
        self.bodies.push(Body { name: name_of(&body), needs: None, run: Box::new(body) });
    }

    /// The whole of a test binary's `main`.
    pub fn main(self) -> ExitCode {
        if let Ok(name) = std::env::var(BODY) {
            let body =
                self.bodies.iter().find(|body| body.name == name).expect("a registered body");
            let Err(error) = (body.run)() else { return ExitCode::SUCCESS };
            eprintln!("error: {error:#}");
            return ExitCode::FAILURE;
        }
        stop_passing_on_nohup();
        let (alone, together): (Vec<_>, Vec<_>) = self
            .bodies
            .into_iter()
            .filter_map(|body| Some((body.name, body.needs?)))
            .partition(|(_, needs)| needs.contains(&Need::WholeGpu));
        // Those come last, so that the others don't wait for their turn behind one.
        let trials = together.into_iter().chain(alone).map(|(name, needs)| trial(name, needs));
        libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
    }
}

/// A child inherits an ignored signal, so under `nohup` no test could send SIGHUP. A handler that
/// does nothing protects this process just as well, and isn't inherited.
fn stop_passing_on_nohup() {
    if nilas_core::internal::ignores_hangups() {
        signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::new(AtomicBool::new(false)))
            .expect("SIGHUP can be handled");
    }
}

fn trial(name: String, needs: Vec<Need>) -> Trial {
    static GPU: RwLock<()> = RwLock::new(());
    let ignored = needs.iter().any(|need| need.value().is_none());
    let trial = Trial::test(name.clone(), move || {
        let alone = needs.contains(&Need::WholeGpu);
        let _turn = (alone.then(|| GPU.write()), (!alone).then(|| GPU.read()));
        in_child(&name)
    });
    trial.with_ignored_flag(ignored)
}

fn in_child(name: &str) -> std::result::Result<(), libtest_mimic::Failed> {
    let folder = tempfile::tempdir()?;
    let outcome = Running::start_group(command(name).current_dir(folder.path()))?.finish()?;
    if outcome.status != 0 {
        return Err(outcome.into());
    }
    if Arguments::from_args().nocapture {
        print!("{}{}", outcome.stdout, outcome.stderr);
    }
    Ok(())
}

fn command(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().expect("the test binary's path"));
    command.env(BODY, name);
    command
}

/// A command that runs what was given to [`Suite::program`].
pub fn program<F>(body: F) -> Command {
    command(&name_of(&body))
}

/// A command for a workspace binary: the one in `NILAS_TEST_BINARIES`, which a bundle sets, or else `built`.
pub fn binary(built: &str) -> Command {
    let built = PathBuf::from(built);
    let bundled = std::env::var_os("NILAS_TEST_BINARIES").zip(built.file_name());
    Command::new(bundled.map_or(built.clone(), |(folder, name)| PathBuf::from(folder).join(name)))
}

/// A `launcher` that starts `command`.
pub fn under(mut launcher: Command, command: &Command) -> Command {
    launcher.arg(command.get_program()).args(command.get_args());
    launcher.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    launcher
}

/// A launcher that listens on every interface, in a network of its own where the machine allows one.
pub fn isolated(launcher: impl AsRef<std::ffi::OsStr>) -> Command {
    if Need::Namespaces.value().is_none() {
        return Command::new(launcher);
    }
    let mut unshare = Command::new("unshare");
    unshare
        .args(["--map-root-user", "--net", "sh", "-c", "ip link set lo up && exec \"$0\" \"$@\""])
        .arg(launcher);
    unshare
}

/// Starts `command` as that many ranks of [`Need::OpenMpi`] or [`Need::Mpich`], on this machine alone.
pub fn mpiexec(mpi: Need, ranks: usize, command: &Command) -> Command {
    let mut mpiexec = isolated(mpi.path());
    mpiexec.args(match mpi {
        Need::OpenMpi => &[
            "--oversubscribe",
            "--allow-run-as-root",
            "--quiet",
            "--mca",
            "btl",
            "self,vader",
            "--mca",
            "pml",
            "ob1",
        ][..],
        _ => &["-hosts", "127.0.0.1", "-genv", "UCX_TLS", "sm,self"],
    });
    mpiexec.args(["-n", &ranks.to_string()]);
    under(mpiexec, command)
}

/// Runs a command that must succeed with no bad access to a GPU's memory.
pub fn sanitized(command: &Command) -> Result<()> {
    let mut sanitizer = Command::new(Need::Sanitizer.path());
    // The libraries probe the driver with calls that are meant to fail.
    sanitizer.args(["--error-exitcode=1", "--report-api-errors=no"]);
    // An empty cache has every candidate kernel tried, and keeps these distorted timings out of the
    // user's own cache.
    sanitizer.env("NILAS_CACHE", "cache");
    assert!(
        run(&mut under(sanitizer, command))?.succeeded().stdout.contains("ERROR SUMMARY: 0 errors")
    );
    Ok(())
}

/// Runs a Python script that must succeed, and returns what it printed.
pub fn python(script: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(Need::Python.path());
    Ok(run(command.arg("-c").arg(script).args(arguments))?.succeeded().stdout)
}

/// Asserts that a call failed, with all of `words` in its message.
#[track_caller]
pub fn assert_fails<T, E: std::fmt::Display>(outcome: std::result::Result<T, E>, words: &[&str]) {
    let Err(error) = outcome else { panic!("expected an error with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// Has `cargo test` compile the manual's programs.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/data.md")]
    struct Data;

    #[doc = include_str!("../../docs/optimizers.md")]
    struct Optimizers;
}
