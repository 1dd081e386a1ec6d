//! `cargo xtask architectures`.

use std::process::Command;

use anyhow::Result;
use clap::Args;

use crate::cargo::{self, Kind, execute, root};
use crate::gpu_test::has_gpu;

#[derive(Args)]
pub struct Flags {
    /// The starts of the names of the cases to run, such as timm/ or operations/. The default is all.
    names: Vec<String>,
}

pub fn run(flags: &Flags) -> Result<()> {
    let (kind, accelerator) =
        if has_gpu() { (Kind::ReleaseWithCuda, "gpu") } else { (Kind::Development, "cpu") };
    let built = cargo::build(&["--bin=nilas"], kind)?;
    let mut python =
        Command::new(std::env::var_os("NILAS_TEST_PYTHON").unwrap_or("python3".into()));
    python.env("NILAS", &built["nilas"]).env("ACCELERATOR", accelerator);
    python.env("PYTHONPATH", root().join("crates/nilas/python"));
    execute(python.arg("-B").arg(root().join("tests/python/exported/check.py")).args(&flags.names))
}
