//! A folder of executables with a `run` script, for here or for a machine with no Rust.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::cargo::execute;

pub struct Bundle {
    name: &'static str,
    parent: TempDir,
}

impl Bundle {
    pub fn new(name: &'static str, script: &str) -> Result<Self> {
        let bundle = Self { name, parent: tempfile::tempdir()? };
        std::fs::create_dir(bundle.folder())?;
        std::fs::write(bundle.folder().join("run"), script)?;
        std::fs::set_permissions(bundle.folder().join("run"), Permissions::from_mode(0o755))?;
        Ok(bundle)
    }

    pub fn add(&self, name: &str, source: &Path) -> Result<()> {
        Ok(std::os::unix::fs::symlink(source, self.folder().join(name))?)
    }

    pub fn run(&self, arguments: &[String]) -> Result<()> {
        execute(Command::new(self.folder().join("run")).args(arguments))
    }

    pub fn write(&self, destination: &Path) -> Result<()> {
        std::fs::create_dir_all(destination)
            .with_context(|| format!("can't write in {}", destination.display()))?;
        let archive = std::path::absolute(destination.join(format!("{}.tar.xz", self.name)))?;
        let mut tar = Command::new("tar");
        // The executables share most of their code, so the dictionary spans a whole one.
        tar.env("XZ_OPT", "--x86 --lzma2=preset=3,dict=128MiB").current_dir(self.parent.path());
        execute(tar.arg("-chJf").arg(&archive).arg(self.name))?;
        let name = self.name;
        let megabytes = archive.metadata()?.len().div_ceil(1_000_000);
        println!(
            "Wrote {} ({megabytes} MB). Use it so: tar xf {name}.tar.xz && {name}/run",
            archive.display()
        );
        Ok(())
    }

    fn folder(&self) -> PathBuf {
        self.parent.path().join(self.name)
    }
}
