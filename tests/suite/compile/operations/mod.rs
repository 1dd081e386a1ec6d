//! Each of Burn's tensor operations gives what it gives on the CPU, and so does its gradient.

mod example;
pub mod layers;
mod pointwise;
mod recorder;
mod reductions;
mod rules;
mod structure;

use std::collections::HashSet;

use burn_ir::{
    ActivationOperationIr, BaseOperationIr, BoolOperationIr, FloatOperationIr, IntOperationIr,
    NumericOperationIr,
};
use nilas_compile::{Options, Origin, Trace, operation_name};
use nilas_kernels::{Tuning, compile, gpu};
use nilas_tests::{Place, Result, Suite};

use self::example::{Example, differences, record};
use super::case::{Case, Values};
use super::emulator::Compiled;
use super::host_kernels::HostKernels;
use super::properties::run_compiled;

pub fn register(suite: &mut Suite) {
    suite.test(each_operation_has_an_example);
    suite.also_sanitized(|suite| suite.on_each_device(examples_give_the_cpus_results));
    suite.test(examples_match_when_deterministic_and_with_sizes_and_scalars_as_arguments);
    layers::register(suite);
    rules::register(suite);
}

type Write = fn(&Example);

const EXAMPLES: [(&str, Write); 20] = [
    ("float functions", pointwise::float_functions),
    ("float arithmetic", pointwise::float_arithmetic),
    ("activations", pointwise::activations),
    ("comparisons and logic", pointwise::comparisons_and_logic),
    ("integer arithmetic", pointwise::integer_arithmetic),
    ("conversions", pointwise::conversions),
    ("integer products", pointwise::integer_products),
    ("views", structure::views),
    ("stepped slices", structure::stepped_slices),
    ("padding", structure::padding),
    ("gathers", structure::gathers),
    ("float scatters", structure::float_scatters),
    ("integer scatters", structure::integer_scatters),
    ("long scatters", structure::long_scatters),
    ("empty tensors", structure::empty_tensors),
    ("float reductions", reductions::float_reductions),
    ("integer reductions", reductions::integer_reductions),
    ("scans", reductions::scans),
    ("long scans", reductions::long_scans),
    ("sorts", reductions::sorts),
];

/// It leaves room for sums of thousands of terms in another order.
const TOLERANCE: f64 = 2e-5;

pub fn examples() -> Vec<Case> {
    EXAMPLES.iter().map(|&(_, write)| record(write)).collect()
}

/// Runs the cases, and asserts that Burn ran none of their operations.
fn run(place: Place, cases: &[Case], deterministic: bool) -> Result<Vec<Values>> {
    for case in cases {
        let trace = Trace::new(&case.operations);
        let left = trace.fallbacks.iter().map(|&place| operation_name(&case.operations[place]));
        assert_eq!(left.collect::<Vec<_>>(), [""; 0]);
        assert!(!trace.inputs.iter().any(|origin| matches!(origin, Origin::Operation(_))));
    }
    let options = Options { deterministic, ..Options::default() };
    if place == Place::Cpu {
        return run_compiled(place, cases, options);
    }
    let mut tuning = Tuning::current();
    tuning.deterministic = deterministic;
    tuning.install();
    let results = run_compiled(place, cases, options)?;
    let report = compile::report(&gpu::open(0)?);
    assert!(report.fallbacks.is_empty(), "{report}");
    Ok(results)
}

fn assert_match(cases: &[Case], results: &[Values]) -> Result<()> {
    let mut failures = Vec::new();
    for (((name, _), case), found) in EXAMPLES.iter().zip(cases).zip(results) {
        let own = differences(case, found, TOLERANCE)?;
        failures.extend(own.iter().map(|difference| format!("{name}: {difference}")));
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

fn examples_give_the_cpus_results(place: Place) -> Result<()> {
    let cases = examples();
    assert_match(&cases, &run(place, &cases, false)?)
}

fn examples_match_when_deterministic_and_with_sizes_and_scalars_as_arguments() -> Result<()> {
    let options = Options { deterministic: true, dynamic_sizes: true, ..Options::default() };
    let cases = examples();
    let compile = |case: &Case| Compiled::with_scalar_arguments(case.clone(), options);
    let compiled = cases.iter().map(compile).collect::<Result<Vec<_>>>()?;
    let kernels = HostKernels::of(compiled.iter().map(|compiled| &compiled.plan))?;
    let results = compiled.iter().map(|compiled| compiled.emulate(&kernels));
    assert_match(&cases, &results.collect::<Result<Vec<_>>>()?)
}

/// The names of an enum's variants, which serde lists when it is given another name.
fn variants<T: serde::de::DeserializeOwned + std::fmt::Debug>() -> Vec<String> {
    let message = serde_json::from_str::<T>("\"?\"").expect_err("it is no variant").to_string();
    message.split('`').skip(3).step_by(2).map(String::from).collect()
}

fn each_operation_has_an_example() -> Result<()> {
    // Random numbers are checked by their distributions, and `GridSample2d` with the layers.
    const ELSEWHERE: [&str; 5] = ["Quantize", "Dequantize", "Random", "IntRandom", "GridSample2d"];
    let cases = examples();
    let seen: HashSet<_> =
        cases.iter().flat_map(|case| &case.operations).map(operation_name).collect();
    let mut names = [
        variants::<BaseOperationIr>(),
        variants::<NumericOperationIr>(),
        variants::<FloatOperationIr>(),
        variants::<IntOperationIr>(),
        variants::<BoolOperationIr>(),
        variants::<ActivationOperationIr>(),
    ]
    .concat();
    assert!(names.len() > 150, "{names:?}");
    names.retain(|name| !seen.contains(name) && !ELSEWHERE.contains(&&name[..]));
    assert_eq!(names, [""; 0]);
    Ok(())
}
