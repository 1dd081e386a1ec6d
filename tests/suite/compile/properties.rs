//! Random graphs give what Burn gives.

use std::collections::HashMap;

use anyhow::Context;
use burn::tensor::DType;
use burn_ir::{OperationIr, TensorId};
use nilas_compile::{Options, operation_name};
use nilas_tests::{Need, Place, Result, Suite, program, sanitized};

use super::case::{Case, Values, numbers};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::{random_convolutions, random_graphs};

pub fn register(suite: &mut Suite) {
    suite.test(random_graphs_give_burns_results);
    suite.test(random_graphs_match_with_sizes_and_scalars_as_arguments);
    suite.on_each_device(random_graphs_stay_within_their_error_bounds_under_autocast);
    suite.test(sizes_are_foreseen_only_between_others_on_one_line);
    suite.test_with(&[Need::Gpu], random_graphs_give_burns_results_on_a_gpu);
    suite.test_with(&[Need::Gpu, Need::Sanitizer], their_kernels_are_clean_under_the_sanitizer);
    suite.program(random_graphs_give_burns_results_on_a_gpu);
}

/// `NILAS_TEST_GRAPHS=a..b` chooses others.
pub fn seeds(default: std::ops::Range<u64>) -> Result<std::ops::Range<u64>> {
    let Ok(text) = std::env::var("NILAS_TEST_GRAPHS") else { return Ok(default) };
    let (start, end) = text.split_once("..").context("NILAS_TEST_GRAPHS is a range")?;
    Ok(start.parse()?..end.parse()?)
}

pub fn draw(seed: u64) -> (Case, HashMap<TensorId, f64>) {
    if seed.is_multiple_of(5) {
        random_convolutions::draw(seed)
    } else {
        random_graphs::draw(seed, DType::F32)
    }
}

fn compare(seed: u64, case: &Case, errors: &HashMap<TensorId, f64>, found: &Values) -> Result<()> {
    let expected = case.on_flex()?;
    for tensor in case.outputs() {
        let [found, expected] = [found, &expected].map(|values| numbers(&values[&tensor.id]));
        assert_eq!(found.len(), expected.len());
        let agrees = |at: &usize| (found[*at] - expected[*at]).abs() <= errors[&tensor.id];
        if let Some(at) = (0..found.len()).find(|at| !agrees(at)) {
            let describe = |operation: &OperationIr| {
                let tensors = operation
                    .nodes()
                    .into_iter()
                    .map(|tensor| format!("{}{:?}", tensor.id.value(), &tensor.shape[..]));
                format!("{} {}", operation_name(operation), tensors.collect::<Vec<_>>().join(" "))
            };
            let listing: Vec<_> = case.operations.iter().map(describe).collect();
            anyhow::bail!(
                "graph {seed}: {} has {} at {at}, not {}: {listing:#?}",
                tensor.id,
                found[at],
                expected[at]
            );
        }
    }
    Ok(())
}

fn emulate(seeds: std::ops::Range<u64>, compile: impl Fn(Case) -> Result<Compiled>) -> Result<()> {
    let drawn: Vec<_> = seeds.clone().map(draw).collect();
    let compiled =
        drawn.iter().map(|(case, _)| compile(case.clone())).collect::<Result<Vec<_>>>()?;
    let kernels = HostKernels::of(compiled.iter().map(|compiled| &compiled.plan))?;
    for ((seed, (case, errors)), compiled) in seeds.zip(&drawn).zip(&compiled) {
        compare(seed, case, errors, &compiled.emulate(&kernels)?)?;
    }
    Ok(())
}

fn random_graphs_give_burns_results() -> Result<()> {
    emulate(seeds(0..150)?, |case| Compiled::new(case, Options::default()))
}

/// A tensor that went through no product has a bound of 0 if Burn computes it exactly.
fn random_graphs_stay_within_their_error_bounds_under_autocast(place: Place) -> Result<()> {
    let seeds = seeds(0..80)?;
    let draw = |seed: u64| random_graphs::draw(seed, [DType::F16, DType::BF16][seed as usize % 2]);
    let (cases, errors): (Vec<_>, Vec<_>) = seeds.clone().map(draw).unzip();
    let results = run_compiled(place, &cases, Options::default())?;
    for (index, (seed, found)) in seeds.zip(results).enumerate() {
        compare(seed, &cases[index], &errors[index], &found)?;
    }
    Ok(())
}

fn random_graphs_match_with_sizes_and_scalars_as_arguments() -> Result<()> {
    let options = Options { dynamic_sizes: true, ..Options::default() };
    emulate(seeds(150..220)?, |case| Compiled::with_scalar_arguments(case, options))
}

/// Each case's results, on the emulator with these `options` or on a GPU with its own.
pub fn run_compiled(place: Place, cases: &[Case], options: Options) -> Result<Vec<Values>> {
    if place == Place::Gpu {
        return run_on_a_gpu(cases, options.tf32);
    }
    let compiled = cases
        .iter()
        .map(|case| Compiled::new(case.clone(), options))
        .collect::<Result<Vec<_>>>()?;
    let kernels = HostKernels::of(compiled.iter().map(|compiled| &compiled.plan))?;
    compiled.iter().map(|compiled| compiled.emulate(&kernels)).collect()
}

#[cfg(feature = "cuda")]
fn run_on_a_gpu(cases: &[Case], tf32: bool) -> Result<Vec<Values>> {
    use burn::backend::{Cube, DispatchDevice};
    use nilas_kernels::{Tuning, compile, gpu};

    let device = gpu::open(0)?;
    let mut tuning = Tuning::current();
    tuning.tf32 = tf32;
    tuning.benchmark = false;
    tuning.install();
    let DispatchDevice::Cube(inner) = device.as_dispatch().clone() else {
        anyhow::bail!("a GPU is CubeCL's")
    };
    let run = |(place, case): (usize, &Case)| {
        case.interpret::<Cube>(inner.clone(), |queue| Ok(compile::step(&device, queue)?))
            .with_context(|| format!("graph {place} of {}", cases.len()))
    };
    let results = cases.iter().enumerate().map(run).collect::<Result<_>>()?;
    let report = compile::report(&device);
    assert!(
        report.plans > 0 && !report.fallbacks.keys().any(|name| name.contains("failed")),
        "{report}"
    );
    Ok(results)
}

#[cfg(not(feature = "cuda"))]
fn run_on_a_gpu(_: &[Case], _: bool) -> Result<Vec<Values>> {
    anyhow::bail!("the tests were built without the `cuda` feature")
}

fn random_graphs_give_burns_results_on_a_gpu() -> Result<()> {
    let seeds = seeds(0..120)?;
    let (cases, errors): (Vec<_>, Vec<_>) = seeds.clone().map(draw).unzip();
    for (place, (seed, found)) in seeds.zip(run_on_a_gpu(&cases, false)?).enumerate() {
        compare(seed, &cases[place], &errors[place], &found)?;
    }
    Ok(())
}

fn their_kernels_are_clean_under_the_sanitizer() -> Result<()> {
    sanitized(
        program(random_graphs_give_burns_results_on_a_gpu).env("NILAS_TEST_GRAPHS", "1000..1040"),
    )
}

fn sizes_are_foreseen_only_between_others_on_one_line() -> Result<()> {
    let between = |lengths: &[i64], sizes: fn(i64) -> Vec<i64>| {
        nilas_compile::points_between(&lengths.iter().copied().map(sizes).collect::<Vec<_>>(), 10)
    };
    let linear = |length| vec![768, length, 8 * length, 100 - length];
    assert_eq!(between(&[40, 16, 56], linear), [24, 32, 48].map(linear));
    assert!(between(&[40, 16, 57], linear).is_empty() && between(&[16, 16], linear).is_empty());
    assert!(between(&[40, 16, 56], |length| vec![length, length * length]).is_empty());
    Ok(())
}
