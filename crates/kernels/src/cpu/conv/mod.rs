//! Convolutions of pictures and volumes whose channels come second. A picture is a volume of one frame.

mod direct;
mod patches;
mod product;
mod winograd;

use burn::tensor::Tensor;
use burn::tensor::ops::ConvOptions;
use direct::Shape;
use winograd::Winograd;

use super::operand::{Dense, Outcome, result};
use super::parallel::on_pool;
use super::window::Window;
use crate::base::any_tensor::AnyTensor;

/// Burn's `conv2d` or `conv3d` with one group. The padding may be uneven.
pub fn convolution<const N: usize>(
    input: &AnyTensor,
    weight: &AnyTensor,
    bias: Option<&Tensor<1>>,
    options: &ConvOptions<N>,
) -> Outcome {
    if options.groups != 1 {
        return None;
    }
    let window = Window {
        stride: with_three_axes(&options.stride, 1),
        dilation: with_three_axes(&options.dilation, 1),
        padding: with_three_axes(&options.padding, (0, 0)),
    };
    let (w, x) = (Dense::of(weight)?, Dense::of(input)?);
    let [input_dims, weight_dims] = [input.shape(), weight.shape()].map(|dims| {
        let [frames, rows, columns] = with_three_axes(&dims.as_slice()[2..], 1);
        [dims[0], dims[1], frames, rows, columns]
    });
    let shape = Shape::new(input_dims, weight_dims, window)?;
    let b = Dense::of_optional(bias, shape.output[1])?;
    let (y, winograd) =
        on_pool(shape.output.iter().product(), || match Winograd::where_faster(shape, &x, &w) {
            Some(mut winograd) => (winograd.forward(b.as_deref()), Some(winograd)),
            None => (shape.forward(&x, &w, b.as_deref()), None),
        });
    let spatial_axes = input.shape().num_dims() - 2;
    let dims = [&shape.output[..2], &shape.output[5 - spatial_axes..]].concat();
    let leaves = [Some(input.clone()), Some(weight.clone()), bias.cloned().map(Into::into)];
    result((y, dims), leaves, move |dy, [for_x, for_w, for_b]| {
        let dy = &*dy;
        let (dx, dw) = match winograd {
            Some(winograd) => winograd.gradients(&x, dy, [for_x, for_w]),
            None => rayon::join(
                || for_x.then(|| shape.input_gradient(&w, dy)),
                || for_w.then(|| shape.weight_gradient(&x, dy)),
            ),
        };
        vec![dx, dw, for_b.then(|| shape.bias_gradient(dy))]
    })
}

/// Puts `filler` in the place of the leading axes that `values` lacks.
fn with_three_axes<T: Copy>(values: &[T], filler: T) -> [T; 3] {
    let mut all = [filler; 3];
    all[3 - values.len()..].copy_from_slice(values);
    all
}
