//! `cargo xtask bench`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::bundle::Bundle;
use crate::cargo;
use crate::gpu_test::has_gpu;

const SCRIPT: &str = r#"#!/bin/sh
# Times Nilas and its peers. It needs a Python with PyTorch and Lightning: python3, or NILAS_PYTHON.
here=$(cd "$(dirname "$0")" && pwd)
exec "${NILAS_PYTHON:-python3}" -B "$here/peers/compare.py" "$here" "$@"
"#;
const PROGRAMS: [&str; 4] = ["icevae", "sequences", "overhead", "zoo"];

#[derive(Args)]
pub struct Flags {
    /// Writes nilas-bench.tar.xz here, which runs the benchmarks on a GPU machine with no Rust.
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Any of full, bf16, small, overlap, cpu, cpu-zoo, loader, overhead, resume, all-reduce and sea-ice,
    /// or of the zoo's workloads: gpt, encoder, unet, resnet, llama, llama-1b, convnext, tabular, lora,
    /// graph, long, dlrm, swin, unet3d, lstm, deeplab, ssm, detector, fno, moe, gpt-lengths, gpt+f32,
    /// gpt+recompute, resnet+sgd and gpt+muon. The default is all that this machine can run.
    benchmarks: Vec<String>,
}

pub fn run(flags: &Flags) -> Result<()> {
    let targets = PROGRAMS.map(|name| format!("--bin={name}"));
    let for_gpu = flags.bundle.is_some() || has_gpu();
    let kind = if for_gpu { cargo::Kind::ReleaseWithCuda } else { cargo::Kind::Release };
    let built = cargo::build(&targets.each_ref().map(String::as_str), kind)?;
    let bundle = Bundle::new("nilas-bench", SCRIPT)?;
    PROGRAMS.iter().try_for_each(|&name| bundle.add(name, &built[name]))?;
    bundle.add("peers", &cargo::root().join("peers"))?;
    match &flags.bundle {
        Some(destination) => bundle.write(destination),
        None => bundle.run(&flags.benchmarks),
    }
}
