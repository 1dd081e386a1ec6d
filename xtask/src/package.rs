//! `cargo xtask package`: checks the crates as users get them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cargo::{cargo, execute, root};

/// Unoptimized, and alike for all builds here, so that they share what they can of Burn.
const PROFILE: [&str; 4] = [
    "profile.dev.opt-level=0",
    "profile.dev.debug=false",
    r#"profile.dev.package."*".debug-assertions=false"#,
    r#"profile.dev.package."*".overflow-checks=false"#,
];
const SHORT_RUN: &str =
    "train --task tiny --set coarsen=16 --max_steps 2 --limit_val_batches 1 --out run";

struct Workspace {
    /// The name and version of each crate that is published.
    published: Vec<(String, String)>,
    unpublished: Vec<String>,
    target: PathBuf,
}

impl Workspace {
    fn read() -> Result<Self> {
        let output = cargo().args(["metadata", "--no-deps", "--format-version=1"]).output()?;
        let metadata: Value =
            serde_json::from_slice(&output.stdout).context("cargo metadata failed")?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (published, unpublished): (Vec<_>, Vec<_>) = metadata["packages"]
            .as_array()
            .into_iter()
            .flatten()
            .partition(|package| package["publish"].is_null());
        Ok(Self {
            published: published
                .iter()
                .map(|package| (text(&package["name"]), text(&package["version"])))
                .collect(),
            unpublished: unpublished.iter().map(|package| text(&package["name"])).collect(),
            target: Path::new(&text(&metadata["target_directory"])).join("package-check"),
        })
    }

    fn unoptimized<'a>(&self, build: &'a mut Command) -> &'a mut Command {
        build
            .env("CARGO_TARGET_DIR", &self.target)
            .args(PROFILE.map(|setting| format!("--config={setting}")))
    }

    fn cargo(&self, verb: &str) -> Command {
        let mut command = cargo();
        self.unoptimized(command.arg(verb));
        command
    }

    /// Installs `icevae` from `source`, and trains with it in `folder`.
    fn install_and_train(&self, source: &[String], folder: &Path) -> Result<()> {
        std::fs::create_dir(folder)?;
        execute(
            self.cargo("install").current_dir(folder).args(["--debug", "--root=."]).args(source),
        )?;
        train(folder)
    }

    /// Builds a program's wheel in one new Python environment, and installs it in another, `folder`.
    fn install_wheel(&self, name: &str, folder: &Path) -> Result<()> {
        let tools = folder.with_extension("tools");
        for environment in [&tools, folder] {
            execute(Command::new("python3").args(["-m", "venv"]).arg(environment))?;
        }
        execute(pip_install(&tools).arg("maturin>=1.9,<2"))?;
        let wheels = tools.join("wheels");
        let mut maturin = Command::new(tools.join("bin/maturin"));
        maturin.args(["build", "--locked", "--out"]).arg(&wheels);
        execute(match name {
            "icevae" => self.unoptimized(maturin.current_dir(root().join("examples/icevae"))),
            // It trains real models, for which it has to be optimized.
            _ => maturin.current_dir(root().join("crates").join(name)),
        })?;

        // The release workflow makes its files in the same way.
        let wheel = std::fs::read_dir(wheels)?.next().context("maturin built no wheel")??.path();
        let release = folder.join("release");
        let script = root().join(".ci/release-files");
        execute(Command::new(script).arg(wheel).arg("cu13").arg(&release))?;
        let unpack_and_run = format!("tar -xf *-cu13-*.tar.gz && ./{name} --help >/dev/null");
        execute(Command::new("sh").current_dir(&release).args(["-c", &unpack_and_run]))?;
        execute(pip_install(folder).args(["--no-index", name, "--find-links"]).arg(release))
    }
}

fn pip_install(environment: &Path) -> Command {
    let mut pip = Command::new(environment.join("bin/pip"));
    pip.args(["install", "--quiet", "--disable-pip-version-check"]);
    pip
}

/// Fine-tunes two models from Hugging Face with the `nilas` that is installed in `folder`.
fn fine_tune(folder: &Path) -> Result<()> {
    let mut pip = pip_install(folder);
    pip.args(["lightning", "timm", "transformers", "--constraint"]);
    execute(pip.arg(root().join(".ci/requirements.txt")))?;
    let mut python = Command::new(folder.join("bin/python"));
    python.current_dir(folder).env("NILAS", folder.join("bin/nilas"));
    execute(python.arg("-B").arg(root().join("tests/python/exported/fine_tune.py")))
}

/// With the `icevae` that is installed in `folder`.
fn train(folder: &Path) -> Result<()> {
    execute(
        Command::new(folder.join("bin/icevae")).current_dir(folder).args(SHORT_RUN.split(' ')),
    )?;
    ensure!(folder.join("run/model/config.json").exists(), "icevae train left no model");
    Ok(())
}

pub fn run() -> Result<()> {
    let workspace = Workspace::read()?;
    let outside = tempfile::tempdir()?;
    let excluded = workspace.unpublished.iter().map(|name| format!("--exclude={name}"));
    execute(workspace.cargo("package").arg("--workspace").args(excluded))?;

    let mut from_packages = Vec::new();
    for (name, version) in &workspace.published {
        let package = workspace.target.join(format!("package/{name}-{version}.crate"));
        execute(Command::new("tar").current_dir(&outside).arg("-xzf").arg(package))?;
        let folder = outside.path().join(format!("{name}-{version}"));
        from_packages.push(match name.as_str() {
            "icevae" => format!("--path={}", folder.display()),
            _ => format!("--config=patch.crates-io.{name}.path={folder:?}"),
        });
    }
    workspace.install_and_train(&from_packages, &outside.path().join("from-packages"))?;

    let from_git =
        [format!("--git=file://{}", root().display()), "--locked".into(), "icevae".into()];
    workspace.install_and_train(&from_git, &outside.path().join("from-git"))?;

    let from_wheel = outside.path().join("from-wheel");
    workspace.install_wheel("icevae", &from_wheel)?;
    train(&from_wheel)?;
    println!("icevae trains when it is installed from the packages, from git and from its wheel.");

    let with_nilas = outside.path().join("with-nilas");
    workspace.install_wheel("nilas", &with_nilas)?;
    fine_tune(&with_nilas)?;
    println!("nilas fine-tunes as Lightning does when it is installed from its wheel.");
    Ok(())
}
