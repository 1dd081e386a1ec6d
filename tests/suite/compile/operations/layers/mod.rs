//! Each operation of Burn's layers gives what it gives on the CPU, and so does its gradient.

mod products;
mod sampling;
mod sequences;
mod windows;

use std::collections::HashSet;

use burn::tensor::DType::BF16;
use burn_ir::ModuleOperationIr;
use nilas_compile::plan::Step;
use nilas_compile::{Direction, Options, operation_name};
use nilas_tests::{Place, Result, Suite};

use super::example::{differences, record};
use super::{Write, run, variants};
use crate::compile::case::{Case, Values, numbers, scope_markers};
use crate::compile::emulator::Compiled;
use crate::compile::properties::run_compiled;

pub fn register(suite: &mut Suite) {
    suite.test(each_layer_has_an_example);
    suite.also_sanitized(|suite| suite.on_each_device(layers_give_the_cpus_results));
    suite.test(layers_match_when_deterministic_and_with_sizes_as_arguments);
    suite.on_each_device(autocast_rounds_no_coordinate);
    suite.on_each_device(ctc_takes_more_states_than_shared_memory_holds);
    suite.test(a_transposed_convolutions_filter_gradient_is_one_call);
    suite.test(a_resizing_never_scatters_and_keeps_its_kernels_at_new_sizes);
}

const EXAMPLES: [(&str, Write); 13] = [
    ("convolutions", products::convolutions),
    ("transposed convolutions", products::transposed_convolutions),
    ("filter gradients as a GPU spells them", products::filter_gradients),
    ("near misses of filter gradients", products::near_misses_of_filter_gradients),
    ("simple layers", products::simple_layers),
    ("resizings", windows::resizings),
    ("max pools", windows::max_pools),
    ("average pools", windows::average_pools),
    ("adaptive pools", windows::adaptive_pools),
    ("grid samples", sampling::grid_samples),
    ("deformable convolutions", sampling::deformable_convolutions),
    ("samples after products", sampling::samples_after_products),
    ("attention", sequences::attention),
];

/// The CPU backend lacks these operations, so each example has a second spelling for it.
const TWINS: [(&str, Write, Write); 2] = [
    (
        "resizings that the CPU lacks",
        |example| windows::resizings_that_the_cpu_lacks(example, false),
        |example| windows::resizings_that_the_cpu_lacks(example, true),
    ),
    ("CTC", |example| sequences::ctc(example, false), |example| sequences::ctc(example, true)),
];

/// It leaves room for a library's convolution that goes through a transform.
const TOLERANCE: f64 = 1e-4;

/// Each example's name, the spelling to compile, and the spelling for the CPU.
fn spellings() -> impl Iterator<Item = (&'static str, Write, Write)> {
    EXAMPLES.into_iter().map(|(name, write)| (name, write, write)).chain(TWINS)
}

pub fn examples() -> Vec<Case> {
    spellings().map(|(_, write, _)| record(write)).collect()
}

fn assert_match(cases: &[Case], results: &[Values]) -> Result<()> {
    let mut failures = Vec::new();
    for (((name, _, reference), case), found) in spellings().zip(cases).zip(results) {
        let reference = record(reference);
        let [own, others] = [case, &reference].map(Case::outputs);
        assert_eq!(own.len(), others.len(), "{name}");
        let renamed = own.iter().zip(others).map(|(own, other)| (other.id, found[&own.id].clone()));
        let wrong = differences(&reference, &renamed.collect(), TOLERANCE)?;
        failures.extend(wrong.iter().map(|difference| format!("{name}: {difference}")));
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

fn each_layer_has_an_example() -> Result<()> {
    let cases = examples();
    let seen: HashSet<_> =
        cases.iter().flat_map(|case| &case.operations).map(operation_name).collect();
    let mut names = variants::<ModuleOperationIr>();
    assert!(names.len() > 50 && seen.contains("GridSample2d"), "{names:?}");
    names.retain(|name| !seen.contains(name));
    assert_eq!(names, [""; 0]);
    Ok(())
}

fn layers_give_the_cpus_results(place: Place) -> Result<()> {
    let cases = examples();
    assert_match(&cases, &run(place, &cases, false)?)
}

fn layers_match_when_deterministic_and_with_sizes_as_arguments() -> Result<()> {
    let options = Options { deterministic: true, dynamic_sizes: true, ..Options::default() };
    let cases = examples();
    assert_match(&cases, &run_compiled(Place::Cpu, &cases, options)?)
}

/// The picture is so wide that a rounded coordinate would be off by whole pixels.
fn autocast_rounds_no_coordinate(place: Place) -> Result<()> {
    let mut case = record(sampling::samples_after_products);
    let [entry, exit] = scope_markers(BF16);
    case.operations.insert(0, entry);
    case.operations.push(exit);
    let plan = Compiled::new(case.clone(), Options::default())?.plan;
    for step in &plan.steps {
        assert!(!matches!(step, Step::Matmul(step) if step.product.dtype != BF16), "{plan}");
    }
    let found = run(place, std::slice::from_ref(&case), false)?;
    assert_eq!(differences(&case, &found[0], 8.0 / 256.0)?, [""; 0]);
    Ok(())
}

/// The spare frame repeats a label or is a blank, so there is one alignment for each state.
fn ctc_takes_more_states_than_shared_memory_holds(place: Place) -> Result<()> {
    const LABELS: usize = 1030;
    const LOGARITHM: f64 = -1.0 / 64.0;
    let case = record(|example| sequences::long_ctc(example, LABELS, LOGARITHM));
    let found = run(place, std::slice::from_ref(&case), false)?;
    let [loss, gradient] = [0, 1].map(|place| numbers(&found[0][&case.outputs()[place].id]));
    let alignments = (2 * LABELS + 1) as f64;
    let expected = -alignments.ln() - LOGARITHM * (LABELS + 1) as f64;
    assert!((loss[0] - expected).abs() < 1e-3, "{loss:?}, not {expected}");
    for frame in gradient.chunks(3) {
        let [blank, all] = [-frame[0] * alignments, -frame.iter().sum::<f64>()];
        assert!((blank - 1.0).abs() < 1e-2 && (all - 1.0).abs() < 1e-2, "{frame:?}");
    }
    Ok(())
}

fn a_transposed_convolutions_filter_gradient_is_one_call() -> Result<()> {
    let plan = Compiled::new(record(products::filter_gradients), Options::default())?.plan;
    let mut calls = Vec::new();
    for step in &plan.steps {
        match step {
            Step::Convolve(step) => calls.push((step.direction, step.shapes[1][3])),
            _ if step.label().starts_with("depthwise convolution's filter gradient") => {}
            _ => assert!(step.label().starts_with("fused"), "{plan}"),
        }
    }
    // No call computes surplus taps. The last layer has the depthwise kernel.
    assert_eq!(calls, [3, 3, 2, 3].map(|taps| (Direction::FilterGradient, taps)));
    Ok(())
}

fn a_resizing_never_scatters_and_keeps_its_kernels_at_new_sizes() -> Result<()> {
    let options = Options { dynamic_sizes: true, ..Options::default() };
    let mut sources = Vec::new();
    // Both lengths are divisible by the same powers of two, which a kernel's geometry depends on.
    for len in [16 * 37, 16 * 41] {
        let case = record(|example| windows::bilinear_upsampling(example, len));
        let plan = Compiled::new(case, options)?.plan;
        // With dynamic sizes, one shared kernel adds up the gradient's terms at the end.
        let (last, others) = plan.steps.split_last().unwrap();
        assert!(last.label().starts_with("sum of 10 terms"), "{plan}");
        assert!(others.iter().all(|step| step.label().starts_with("fused")), "{plan}");
        sources.push(plan.sources);
    }
    assert!(sources[0] == sources[1], "the second length has other kernels");
    Ok(())
}
