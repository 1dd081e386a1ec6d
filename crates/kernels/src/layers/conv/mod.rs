//! A convolution of pictures whose channels come second.

mod direct;
mod patches;
mod product;
mod winograd;

use burn::tensor::Tensor;
use direct::Shape;
use winograd::Winograd;

use super::operand::{Dense, Outcome, result};
use super::window::Window;
use crate::cpu::parallel::on_pool;

/// As Burn's `conv2d` with one group.
pub fn conv2d(
    input: &Tensor<4>,
    weight: &Tensor<4>,
    bias: Option<&Tensor<1>>,
    window: Window,
) -> Outcome<Tensor<4>> {
    let shape = Shape::new(input.dims(), weight.dims(), window)?;
    let [_, outputs, ..] = shape.output;
    let (w, b, x) = (Dense::of(weight)?, Dense::of_optional(bias, outputs)?, Dense::of(input)?);
    let (y, winograd) =
        on_pool(shape.output.iter().product(), || match Winograd::where_faster(shape, &x, &w) {
            Some(winograd) => (winograd.forward(b.as_deref()), Some(winograd)),
            None => (shape.forward(&x, &w, b.as_deref()), None),
        });
    let leaves =
        [Some(input.clone().into()), Some(weight.clone().into()), bias.cloned().map(Into::into)];
    result((y, shape.output), leaves, move |dy, [for_x, for_w, for_b]| {
        let dy = &*dy;
        let (dx, dw) = match winograd {
            Some(winograd) => winograd.gradients(dy, [for_x, for_w]),
            None => rayon::join(
                || for_x.then(|| shape.input_gradient(&w, dy)),
                || for_w.then(|| shape.weight_gradient(&x, dy)),
            ),
        };
        vec![dx, dw, for_b.then(|| shape.bias_gradient(dy))]
    })
}
