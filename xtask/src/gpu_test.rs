//! `cargo xtask gpu-test`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::Args;

use crate::bundle::Bundle;
use crate::cargo;

const SCRIPT: &str = r#"#!/bin/sh
# Runs Nilas's GPU tests. The first argument, if any, picks tests by the start of their names.
here=$(cd "$(dirname "$0")" && pwd)
if ! nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    echo "error: no GPU was found: nvidia-smi lists none" >&2
    exit 1
fi
export NILAS_TEST_GPU=1 NILAS_TEST_BINARIES="$here"
if [ -z "$NILAS_TEST_PYTHON" ] && python3 -c 'import torch' 2>/dev/null; then
    export NILAS_TEST_PYTHON=python3
fi
export NILAS_TEST_SANITIZER="${NILAS_TEST_SANITIZER-$(command -v compute-sanitizer)}"
case "${1:--}" in -*) set -- "" "$@" ;; esac
filter="gpu::$1"
shift
status=0
for tests in suite cli program; do
    "$here/$tests" "$filter" "$@" || status=1
done
exit $status
"#;

#[derive(Args)]
pub struct Flags {
    /// Writes nilas-gpu-test.tar.xz here, which runs the tests on a machine with no Rust.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// The start of the names of the tests to run, such as golden, and options for them.
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    tests: Vec<String>,
}

pub fn has_gpu() -> bool {
    let listing = Command::new("nvidia-smi").arg("-L").output();
    listing.is_ok_and(|listing| listing.stdout.starts_with(b"GPU"))
}

pub fn run(flags: &Flags) -> Result<()> {
    ensure!(
        flags.bundle.is_some() || has_gpu(),
        "no GPU was found: nvidia-smi lists none. To test on another machine, use --bundle DIR"
    );
    let built = cargo::build(
        &["--test=suite", "--test=cli", "--test=program", "--bin=icevae", "--bin=nilas"],
        cargo::Kind::ReleaseWithCuda,
    )?;
    let bundle = Bundle::new("nilas-gpu-test", SCRIPT)?;
    ["suite", "cli", "program", "icevae", "nilas"]
        .iter()
        .try_for_each(|&name| bundle.add(name, &built[name]))?;
    match &flags.bundle {
        Some(destination) => bundle.write(destination),
        None => bundle.run(&flags.tests),
    }
}
