//! The switches with which a compiled step is debugged.

use std::fs;

use nilas_compile::{compile_without, optional_passes};
use nilas_tests::{Result, Suite, program, run};

use super::case::{Values, numbers};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::layers::errors;
use super::models::{Gpt, Model, for_each_model};
use super::traces::{OPTIONS, load};

pub fn register(suite: &mut Suite) {
    suite.test(the_dump_has_each_graph_and_the_plan);
    suite.test(a_switch_that_cannot_be_used_is_an_error);
    suite.test(the_optional_passes_change_only_the_rounding);
    suite.program(compile_gpt);
}

fn compile_gpt() -> Result<()> {
    Compiled::new(load::<Gpt>()?, OPTIONS).map(drop)
}

fn the_dump_has_each_graph_and_the_plan() -> Result<()> {
    for (skipped, is_fused) in [("", true), ("gelu, attention", false)] {
        let root = tempfile::tempdir()?;
        let mut command = program(compile_gpt);
        command.env("NILAS_DUMP", root.path()).env("NILAS_SKIP_PASSES", skipped);
        run(&mut command)?.succeeded();
        let folder = fs::read_dir(root.path())?.next().expect("one graph was compiled")?.path();
        let read = |name: &str| fs::read_to_string(folder.join(name));
        assert!(read("00-import.txt")?.contains(" = Matmul("));
        assert!(read("kernel-0.cu")?.contains("kernel("));
        assert_eq!(read("plan.txt")?.contains(": attention "), is_fused);
    }
    Ok(())
}

fn a_switch_that_cannot_be_used_is_an_error() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    run(program(compile_gpt).env("NILAS_DUMP", file.path()))?
        .failed(1, &["NILAS_DUMP can't write to"]);
    run(program(compile_gpt).env("NILAS_SKIP_PASSES", "layout"))?
        .failed(1, &["\"layout\" can't be skipped", "attention"]);
    Ok(())
}

/// The plain nodes that a fused kernel replaces are its reference.
fn the_optional_passes_change_only_the_rounding() -> Result<()> {
    fn check<M: Model>() -> Result<()> {
        let tuned = Compiled::new(load::<M>()?, OPTIONS)?;
        let mut plain = Compiled::new(load::<M>()?, OPTIONS)?;
        plain.plan = compile_without(&plain.trace.graph, OPTIONS, &optional_passes())?;
        let kernels = HostKernels::of([&tuned.plan, &plain.plan])?;
        let outputs = |values: Values| {
            tuned.trace.outputs.iter().map(|id| numbers(&values[id])).collect::<Vec<_>>()
        };
        let errors = errors(&outputs(tuned.emulate(&kernels)?), &outputs(plain.emulate(&kernels)?));
        assert!(errors.iter().all(|&error| error <= 16.0 / 256.0), "{}: {errors:.5?}", M::NAME);
        Ok(())
    }
    for_each_model!(check())
}
