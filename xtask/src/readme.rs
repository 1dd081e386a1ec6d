//! `cargo xtask readme`: follows the README's steps in order, in a new crate outside the workspace.
//!
//! Such a crate has a lock file of its own, with the newest releases, and doesn't inherit the
//! workspace's patch. The steps are resolved and not built, since a build takes most of an hour.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use crate::cargo::{cargo, root};

const PACKAGE: &str = "[package]\nname = \"first\"\nedition = \"2024\"\n";

pub fn run() -> Result<()> {
    let readme = std::fs::read_to_string(root().join("README.md"))?;
    let blocks = readme.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next());
    let [first, gpu] = blocks.collect::<Vec<_>>()[..] else {
        anyhow::bail!("the README should have two TOML blocks: the first program's, and the GPU's");
    };
    follow(first, gpu).context("with a clone")?;
    follow(&from_git(first), &from_git(gpu)).context("from git")?;
    println!("The README's steps resolve in order, with a clone and from git.");
    Ok(())
}

/// Replaces each path into the clone by the repository's URL, as the README allows.
fn from_git(block: &str) -> String {
    let mut lines = String::new();
    for line in block.lines() {
        lines += &match line.split_once("path = \"../nilas/") {
            Some((start, _)) => format!("{start}git = \"file://{}\" }}\n", root().display()),
            None => format!("{line}\n"),
        };
    }
    lines
}

fn follow(first: &str, gpu: &str) -> Result<()> {
    let parent = tempfile::tempdir()?;
    std::os::unix::fs::symlink(root(), parent.path().join("nilas"))?;
    let folder = parent.path().join("first");
    std::fs::create_dir_all(folder.join("src"))?;
    std::fs::copy(root().join("examples/quickstart/src/main.rs"), folder.join("src/main.rs"))?;

    std::fs::write(folder.join("Cargo.toml"), format!("{PACKAGE}{first}"))?;
    let on_cpu = dependencies(&folder, &[])?;
    ensure!(!on_cpu.contains("cubecl-cuda"), "the first program builds CUDA code:\n{on_cpu}");

    // The lock file of the first step stays, as it does for a user.
    std::fs::write(folder.join("Cargo.toml"), format!("{PACKAGE}{first}{gpu}"))?;
    let on_gpu = dependencies(&folder, &["--features=cuda"])?;
    ensure!(on_gpu.contains("cubecl-cuda"), "the GPU's lines don't add CUDA:\n{on_gpu}");
    ensure!(!on_gpu.contains("llvm-sys"), "the patch isn't used, so the build would download LLVM");
    Ok(())
}

/// Lists the crates that a build in `folder` would compile.
fn dependencies(folder: &Path, arguments: &[&str]) -> Result<String> {
    let mut tree = cargo();
    tree.current_dir(folder).args(["tree", "--quiet", "--prefix=none"]).args(arguments);
    let output = tree.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cargo can't resolve the dependencies");
    Ok(String::from_utf8(output.stdout)?)
}
