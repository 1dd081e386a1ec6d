//! Shows what each pass does to a small graph. The expected texts are in `snapshots/`, and
//! `INSTA_UPDATE=always cargo test` rewrites them.

use burn_std::DType::{self, BF16, F32};

use crate::graph::{Binary, Builder, Convolution, Direction, Graph, Id, Op, Reduction, Unary};
use crate::{Options, PASSES};

pub(crate) const OPTIONS: Options = Options {
    deterministic: false,
    dynamic_sizes: false,
    attention_shared_bytes: Some(99 << 10),
    tf32: false,
    least_fp8_len: Some(16),
    fuses_addends: true,
};

/// Makes a graph with these inputs, whose outputs are the nodes that `build` returns.
pub(crate) fn graph<const N: usize>(
    inputs: [(DType, &[usize]); N],
    build: impl FnOnce(&mut Builder, [Id; N]) -> Vec<Id>,
) -> Graph {
    let mut builder = Builder::default();
    let inputs = std::array::from_fn(|n| builder.add(Op::Input(n), &[], inputs[n].1, inputs[n].0));
    let outputs = build(&mut builder, inputs);
    let outputs = outputs.into_iter().map(|id| (id, builder[id].dtype)).collect();
    builder.finish(outputs)
}

/// Compares the result of the named pass with `snapshots/<pass>.snap`.
pub(crate) fn check(pass: &str, before: &Graph) {
    check_with(pass, before, OPTIONS);
}

pub(crate) fn check_with(pass: &str, before: &Graph, options: Options) {
    let after = PASSES.iter().find(|known| known.0 == pass).unwrap().1(before, options);
    assert_eq!([before.verify(), after.verify()], [Ok(()), Ok(())]);
    assert_ne!(*before, after, "the pass left its example alone");
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(pass, after.to_string());
    });
}

fn matmul(b: &mut Builder, left: Id, right: Id) -> Id {
    let mut shape = b.shape(left);
    *shape.last_mut().unwrap() = *b[right].shape.last().unwrap();
    b.add(Op::Matmul(BF16), &[left, right], &shape, BF16)
}

fn convolution(channels: usize, groups: usize) -> Graph {
    let settings = Convolution { stride: [1; 3], padding: [(0, 0); 3], dilation: [1; 3], groups };
    let filter = [8, 1, 3, 3, channels / groups];
    graph([(BF16, &[1, 1, 6, 6, channels]), (BF16, &filter)], |b, operands| {
        vec![b.add(Op::Convolve(Direction::Forward, settings), &operands, &[1, 1, 4, 4, 8], BF16)]
    })
}

#[test]
fn every_pass_has_a_snapshot() {
    for (pass, _) in PASSES {
        let path = format!("{}/src/snapshots/{pass}.snap", env!("CARGO_MANIFEST_DIR"));
        assert!(std::fs::exists(path).unwrap(), "{pass} has no snapshot");
    }
}

#[test]
fn the_verifier_shows_a_node_whose_inputs_do_not_fit() {
    let invalid = graph([(BF16, &[2, 3]), (BF16, &[4, 5])], |b, [x, y]| vec![matmul(b, x, y)]);
    let problem = invalid.verify().unwrap_err();
    assert!(problem.ends_with("%2: bf16[2, 5] = Matmul(BF16)(left: %0, right: %1)"), "{problem}");
}

#[test]
fn attention_becomes_one_kernel() {
    let before = graph([(BF16, &[1, 2, 64, 32][..]); 3], |b, [queries, keys, values]| {
        let keys = b.transpose(keys);
        let scores = matmul(b, queries, keys);
        let largest = b.reduce(Reduction::Max, scores, &[3]);
        let shifted = b.binary(Binary::Sub, scores, largest, BF16);
        let powers = b.unary(Unary::Exp, shifted, BF16);
        let sum = b.reduce(Reduction::Sum, powers, &[3]);
        let weights = b.binary(Binary::Div, powers, sum, BF16);
        vec![matmul(b, weights, values)]
    });
    check("attention", &before);
}

#[test]
fn gelu_takes_one_plus_erf_as_one_function() {
    let before = graph([(F32, &[4])], |b, [x]| {
        let erf = b.unary(Unary::Call("erff"), x, F32);
        vec![b.with_constant(Binary::Add, erf, 1.0, F32)]
    });
    check("gelu", &before);
}

#[test]
fn the_gradient_of_a_relu_reads_its_output() {
    let before = graph([(F32, &[4][..]); 3], |b, [x, shortcut, gradient]| {
        let sum = b.binary(Binary::Add, x, shortcut, F32);
        let mask = b.with_constant(Binary::LessOrEqual, sum, 0.0, Builder::BOOL);
        let zero = b.constant_for(0.0, x);
        vec![b.choose(mask, zero, sum, F32), b.choose(mask, zero, gradient, F32)]
    });
    check("rectifiers", &before);
}

#[test]
fn a_sum_of_products_over_the_batch_is_one_product() {
    let before = graph([(BF16, &[3, 8, 16]), (BF16, &[3, 16, 8])], |b, [x, y]| {
        let products = matmul(b, x, y);
        vec![b.reduce(Reduction::Sum, products, &[0])]
    });
    check("sums", &before);
}

#[test]
fn a_sum_of_two_terms_is_written_out() {
    check("unrolling", &graph([(F32, &[8, 2])], |b, [x]| vec![b.reduce(Reduction::Sum, x, &[1])]));
}

#[test]
fn a_large_product_takes_fp8_factors() {
    check("fp8", &graph([(BF16, &[16, 16])], |b, [x]| vec![matmul(b, x, x)]));
}

#[test]
fn a_bias_joins_its_product() {
    let before = graph([(BF16, &[8, 8]), (BF16, &[1, 8])], |b, [x, bias]| {
        let product = matmul(b, x, x);
        vec![b.binary(Binary::Add, product, bias, BF16)]
    });
    check("epilogues", &before);
}

#[test]
fn a_depthwise_convolution_takes_its_own_kernel() {
    check("depthwise", &convolution(8, 8));
}

#[test]
fn three_channels_are_padded_to_eight() {
    check("alignment", &convolution(3, 1));
}

#[test]
fn only_a_products_operand_and_the_output_are_stored() {
    let before = graph([(BF16, &[8, 8])], |b, [x]| {
        let powers = b.unary(Unary::Exp, x, BF16);
        let product = matmul(b, powers, x);
        vec![b.unary(Unary::Neg, product, BF16)]
    });
    check("layout", &before);
}
