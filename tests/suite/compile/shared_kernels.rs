//! Graphs that differ from step to step share few kernels, and those give the right values.

use std::collections::HashSet;

use burn::tensor::DType::F32;
use burn::tensor::TensorData;
use nilas_compile::graph::{Binary, Builder, Op, Reduction, Stride, Unary};
use nilas_compile::{Graph, Options};
use nilas_core::Seed;
use nilas_tests::{Result, Suite};

use super::case::numbers;
use super::emulator::emulate_plan;

pub fn register(suite: &mut Suite) {
    suite.test(a_sum_of_losses_has_few_kernels_in_all_its_orders);
    suite.test(a_loop_stacks_and_sums_its_steps_with_the_same_kernels_at_any_length);
    suite.test(small_reductions_have_few_kernels_for_all_their_lengths);
}

/// Counts the kernels of all the graphs, and checks the outputs of each graph that brings a new one.
/// Each graph takes a matrix of the given shape, whose element `i` is `value(i)`.
fn count_kernels(cases: impl Iterator<Item = (Graph, [usize; 2], Vec<f64>)>) -> Result<usize> {
    let options = Options { dynamic_sizes: true, ..Options::default() };
    let mut sources = HashSet::new();
    for (graph, shape, expected) in cases {
        let plan = nilas_compile::compile(&graph, options)?;
        let known = sources.len();
        sources.extend(plan.sources.iter().cloned());
        if sources.len() > known {
            let values = (0..shape[0] * shape[1]).map(|place| value(place) as f32);
            let input = TensorData::new(values.collect(), shape);
            let outputs = emulate_plan(&graph, &plan, vec![input], &[])?;
            assert_eq!(Vec::from_iter(outputs.iter().flat_map(numbers)), expected, "{shape:?}");
        }
    }
    Ok(sources.len())
}

/// Sums of these are exact in any order.
fn value(place: usize) -> f64 {
    (place * 5 % 7) as f64 - 2.0
}

fn a_sum_of_losses_has_few_kernels_in_all_its_orders() -> Result<()> {
    const SHAPE: [usize; 2] = [4, 16];
    let total: f64 = (0..64).map(value).sum();
    let expected = total * 2.0 + total * total - total + total.abs() + total.max(1000.0);
    let in_random_order = |seed| {
        let mut builder = Builder::default();
        let x = builder.add(Op::Input(0), &[], &SHAPE, F32);
        let sum = builder.reduce(Reduction::Sum, x, &[0, 1]);
        let mut terms = [
            builder.with_constant(Binary::Mul, sum, 2.0, F32),
            builder.binary(Binary::Mul, sum, sum, F32),
            builder.unary(Unary::Neg, sum, F32),
            builder.unary(Unary::Abs, sum, F32),
            builder.with_constant(Binary::Max, sum, 1000.0, F32),
        ];
        Seed(seed).rng().shuffle(&mut terms);
        let loss = terms.into_iter().reduce(|a, b| builder.binary(Binary::Add, a, b, F32));
        (builder.finish(Vec::from_iter(loss.map(|loss| (loss, F32)))), SHAPE, vec![expected])
    };
    let kernels = count_kernels((0..50).map(in_random_order))?;
    assert!(kernels <= 2, "{kernels} kernels");
    Ok(())
}

/// The longer loops take several launches of the kernel that adds many terms.
fn a_loop_stacks_and_sums_its_steps_with_the_same_kernels_at_any_length() -> Result<()> {
    const WIDTH: usize = 8;
    const SHAPE: [usize; 2] = [4, WIDTH];
    const LEN: usize = 4 * WIDTH;
    const MOST_STEPS: usize = 70;
    let unrolled = |steps: usize| {
        let mut builder = Builder::default();
        let x = builder.add(Op::Input(0), &[], &[steps, LEN], F32);
        let mut stacked = builder.constant(0.0, &[4, WIDTH * MOST_STEPS], F32);
        let mut sum = builder.constant(0.5, &SHAPE, F32);
        for step in 0..steps {
            let row = builder.window(x, &[Stride::new(step, 1), Stride::WHOLE], &[1, LEN]);
            let row = builder.reshape(row, &SHAPE);
            // A product is stored by itself, as the gradients of a real loop are.
            let identity = builder.add(Op::Input(1), &[], &[WIDTH, WIDTH], F32);
            let row = builder.add(Op::Matmul(F32), &[row, identity], &SHAPE, F32);
            stacked = builder.overlay(stacked, row, &[0, WIDTH * step]);
            sum = builder.binary(Binary::Add, sum, row, F32);
        }
        builder.finish(vec![(stacked, F32), (sum, F32)])
    };
    let options = Options { dynamic_sizes: true, ..Options::default() };
    let mut sources = HashSet::new();
    for steps in [4, 5, 22, 23, 24, 46, 47, MOST_STEPS] {
        let graph = unrolled(steps);
        let plan = nilas_compile::compile(&graph, options)?;
        sources.extend(plan.sources.iter().cloned());
        // A term's memory is used again once it has been added.
        let bytes_of_stack = 4 * LEN * MOST_STEPS;
        assert!(plan.arena_bytes <= 26 * 256 + 2 * bytes_of_stack, "{plan}");
        let values = (0..steps * LEN).map(|place| value(place) as f32).collect();
        let diagonal = (0..WIDTH * WIDTH).map(|place| f32::from(place % (WIDTH + 1) == 0));
        let identity = TensorData::new(diagonal.collect(), [WIDTH; 2]);
        let inputs = vec![TensorData::new(values, [steps, LEN]), identity];
        let outputs = emulate_plan(&graph, &plan, inputs, &[])?;

        let at = |step, place| if step < steps { value(LEN * step + place) } else { 0.0 };
        let stacked = (0..LEN * MOST_STEPS).map(|place| {
            let [row, column] = [place / (WIDTH * MOST_STEPS), place % (WIDTH * MOST_STEPS)];
            at(column / WIDTH, WIDTH * row + column % WIDTH)
        });
        let sums = (0..LEN).map(|place| 0.5 + (0..steps).map(|step| at(step, place)).sum::<f64>());
        assert_eq!(numbers(&outputs[0]), Vec::from_iter(stacked), "{steps} steps");
        assert_eq!(numbers(&outputs[1]), Vec::from_iter(sums), "{steps} steps");
    }
    assert!(sources.len() <= 2, "{} kernels", sources.len());
    Ok(())
}

fn small_reductions_have_few_kernels_for_all_their_lengths() -> Result<()> {
    const WIDTH: usize = 64;
    let sums_of_columns_and_of_all = |rows: usize| {
        let mut builder = Builder::default();
        let x = builder.add(Op::Input(0), &[], &[rows, WIDTH], F32);
        let sums = [&[0][..], &[0, 1]].map(|axes| (builder.reduce(Reduction::Sum, x, axes), F32));
        let of_column = |column| (0..rows).map(|row| value(row * WIDTH + column)).sum::<f64>();
        let mut expected: Vec<_> = (0..WIDTH).map(of_column).collect();
        expected.push(expected.iter().sum());
        (builder.finish(sums.into()), [rows, WIDTH], expected)
    };
    let kernels = count_kernels((8..100).map(sums_of_columns_and_of_all))?;
    assert!(kernels <= 4, "{kernels} kernels");
    Ok(())
}
