//! Examples of attention and of the CTC loss.

use burn::backend::AutodiffBackend;
use burn::backend::ops::{FloatTensorOps, ModuleOps};
use burn::tensor::DType::{F32, I32};
use burn::tensor::ops::AttentionModuleOptions;
use burn_ir::{CtcLossBackwardOpIr, CtcLossOpIr, ModuleOperationIr as Layer, OperationIr};
use burn_router::{RouterClient, RouterTensor};

use crate::compile::operations::example::{Exact, Example, Floats, plain};
use crate::compile::operations::recorder::{Plain, Recorder as B, Tape};

pub fn attention(example: &Example) {
    let values = |shape: [usize; 4]| plain(example.distinct(&shape, -2.0, 2.0));
    for (key_heads, scale, softcap, is_causal) in
        [(4, None, Some(1.5), true), (2, Some(0.2), None, false), (1, Some(1.0), Some(3.0), false)]
    {
        let [q, k, v] = [[2, 4, 5, 8], [2, key_heads, 7, 8], [2, key_heads, 7, 6]].map(values);
        let [mask, bias] = [example.booleans(&[2, 1, 5, 7], 2), values([1, 4, 5, 7])].map(Some);
        let options = AttentionModuleOptions { scale, softcap, is_causal };
        example.keep(Plain::attention(q, k, v, mask, bias, options));
    }
}

/// The CPU differentiates the recursion step by step, and a GPU has one operation for each pass.
pub fn ctc(example: &Example, is_for_cpu: bool) {
    // It has repeated labels, an empty target, too few frames, and padding that is no class.
    let targets = [[1, 1, 2, 1], [3, 4, 0, 0], [0, 0, 0, 0], [4, 4, 4, 0], [2, 3, 3, 1]];
    let lengths = [[9, 4, 6, 4, 5], [4, 2, 0, 3, 4]];
    let mut targets = targets.concat();
    if !is_for_cpu {
        targets[6..12].fill(-100);
    }
    let weights = [1.0, 0.5, -2.0, 0.0, 1.5];
    check_ctc(
        example,
        is_for_cpu,
        [9, 5, 5],
        &targets,
        lengths.each_ref().map(|x| &x[..]),
        &weights,
        0,
    );

    // The blank is the last class.
    check_ctc(example, is_for_cpu, [6, 1, 4], &[0, 2, 0], [&[6], &[3]], &[1.0], 3);
}

/// One frame more than labels, which all differ from their neighbours. Every class has this logarithm.
pub fn long_ctc(example: &Example, labels: usize, logarithm: f64) {
    let integers = |shape: &[usize], values: &[f64]| example.given_integers(shape, I32, values);
    let targets: Vec<_> = (0..labels).map(|at| (1 + at % 2) as f64).collect();
    let [frames, lengths] = [labels + 1, labels].map(|len| integers(&[1], &[len as f64]));
    let logarithms = plain(example.among(&[labels + 1, 1, 3], &[logarithm]));
    let weights = plain(example.given(&[1], &[1.0]));
    push_ctc(example, [logarithms, integers(&[1, labels], &targets), frames, lengths, weights], 0);
}

fn check_ctc(
    example: &Example,
    is_for_cpu: bool,
    shape @ [_, batch, _]: [usize; 3],
    targets: &[i32],
    lengths: [&[i32]; 2],
    weights: &[f64],
    blank: usize,
) {
    let integers = |shape: &[usize], values: &[i32]| {
        example.given_integers(shape, I32, &values.iter().map(|&x| x.into()).collect::<Vec<_>>())
    };
    let logarithms = example.distinct(&shape, -4.0, -0.1);
    let targets = integers(&[batch, targets.len() / batch], targets);
    let [frames, labels] = lengths.map(|lengths| integers(&[batch], lengths));
    let weights = example.given(&[batch], weights);
    if is_for_cpu {
        let logarithms: Floats = B::float_set_require_grad(logarithms, true);
        let loss = B::ctc_loss(logarithms.clone(), targets, frames, labels, blank);
        example.keep(plain(loss.clone()));
        let gradients = B::backward(B::float_sum(B::float_mul(loss, weights)));
        return example.keep(B::grad(&logarithms, &gradients).expect("it is tracked"));
    }
    push_ctc(example, [plain(logarithms), targets, frames, labels, plain(weights)], blank);
}

/// The last operand is the loss's gradient.
fn push_ctc(example: &Example, operands: [Exact; 5], blank: usize) {
    let [a, b, c, d, weights] = operands.map(Exact::into_ir);
    let id = || Tape.create_empty_handle();
    let forward = CtcLossOpIr::create(a.clone(), b.clone(), c.clone(), d.clone(), blank, id);
    let backward = CtcLossBackwardOpIr::create(a, b, c, d, weights, blank, id);
    for out in [&forward.out, &backward.out] {
        example.keep(RouterTensor::new(out.id, out.shape.clone(), F32, Tape));
    }
    Tape::push(OperationIr::Module(Layer::CtcLoss(forward)));
    Tape::push(OperationIr::Module(Layer::CtcLossBackward(backward)));
}
