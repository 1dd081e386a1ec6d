//! Layers that are a few tensor operations. A GPU's trace has those operations in their place, but Burn's
//! other sources of traces keep the layers whole.

use burn_ir::{BatchNormOpIr, LayerNormOpIr, ScalarIr, TensorIr, Unfold4dOpIr};
use burn_std::DType::{F32, I32};

use super::term::{Composer, Term};

/// The tensor as a matrix, with its last axis along the rows.
pub(super) fn rows<'a>(composer: Composer<'a>, tensor: &TensorIr) -> Term<'a> {
    let width = tensor.shape[tensor.shape.len() - 1];
    composer.value(tensor).reshape(&[tensor.shape.num_elements() / width, width])
}

fn normalized<'a>(centered: Term<'a>, variance: Term<'a>, epsilon: ScalarIr) -> Term<'a> {
    let shape = vec![1; variance.shape().len()];
    let epsilon = centered.composer.import(|importer| importer.scalar_of(epsilon, &shape, F32));
    centered / (variance + epsilon).call("sqrtf")
}

pub(super) fn batch_norm<'a>(composer: Composer<'a>, op: &BatchNormOpIr) -> Term<'a> {
    let [gain, bias, mean, variance] = [&op.gamma, &op.beta, &op.mean, &op.variance]
        .map(|tensor| composer.value(tensor).along([1, op.x.shape.len()]));
    normalized(composer.value(&op.x) - mean, variance, op.epsilon) * gain + bias
}

pub(super) fn layer_norm<'a>(composer: Composer<'a>, op: &LayerNormOpIr) -> Term<'a> {
    let x = rows(composer, &op.input);
    let mean = |x: Term<'a>| x.sum(&[1]) / x.shape()[1];
    let centered = x - mean(x);
    let y = normalized(centered, mean(centered * centered), op.epsilon) * rows(composer, &op.gamma);
    op.beta.as_ref().map_or(y, |bias| y + rows(composer, bias)).reshape(&op.out.shape)
}

pub(super) fn unfold<'a>(composer: Composer<'a>, op: &Unfold4dOpIr) -> Term<'a> {
    let options = &op.options;
    let [rows, columns] = options.padding.map(|len| (len, len));
    let mut x = composer.value(&op.x).pad(&[(0, 0), (0, 0), rows, columns], 0.0);
    let mut split = op.x.shape[..2].to_vec();
    for axis in 0..2 {
        let (taps, dilation) = (op.kernel_size[axis], options.dilation[axis]);
        let room = x.shape()[axis + 2] - dilation * (taps - 1) - 1;
        let blocks = room / options.stride[axis] + 1;
        let starts = composer.count(blocks, [1, 2], I32) * options.stride[axis];
        let sources = starts + composer.count(taps, [0, 2], I32) * dilation;
        x = x.gather(axis + 2, sources.along([axis + 2, 4]));
        split.extend([taps, blocks]);
    }
    x.reshape(&split).permute(&[0, 1, 2, 4, 3, 5]).reshape(&op.out.shape)
}
