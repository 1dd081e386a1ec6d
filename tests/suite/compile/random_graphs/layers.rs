//! Draws matrix products, convolutions and poolings.

use burn::tensor::DType;
use burn_ir::{FloatOperationIr as Float, ModuleOperationIr as Layer, *};

use super::drawing::{Drawing, Drawn, EPSILON, MOST_ELEMENTS};
use crate::compile::case::readable;

impl Drawing {
    /// A matrix product, a convolution or a pooling.
    pub fn layer(&mut self, x: Drawn) {
        let id = self.id();
        let dtype = x.dtype();
        let shape = x.shape();
        let (operation, terms) = match (&shape[..], self.rng.below(4)) {
            (&[_, channels, (3..), (3..)], 0) => {
                let groups = self.pick(&[1, channels]);
                let filter = self.input(&[2 * groups, channels / groups, 3, 2], dtype, -1..2).ir();
                let bias = Some(self.input(&[2 * groups], dtype, -1..2).ir());
                let options = Conv2dOptionsIr {
                    stride: [self.pick(&[1, 2]), 1],
                    padding: [(1, 1), (0, 0)],
                    dilation: [1, self.pick(&[1, 2])],
                    groups,
                };
                (
                    OperationIr::Module(Layer::Conv2d(Conv2dOpIr::create(
                        x.ir(),
                        filter,
                        bias,
                        options,
                        id,
                    ))),
                    6 * channels + 1,
                )
            }
            (&[_, _, (3..), (3..)], 1) => {
                let [kernel, stride] =
                    [[2, 3], [1, 3]].map(|lens| [self.pick(&lens), self.pick(&[2, lens[1]])]);
                let padding = [self.rng.below(2); 2];
                let pool = AvgPool2dOpIr::create(x.ir(), kernel, stride, padding, true, false, id);
                let gradient = self
                    .push(OperationIr::Module(Layer::AvgPool2d(pool)), x.bound, x.error + EPSILON)
                    .ir();
                let back = AvgPool2dBackwardOpIr::create(
                    x.ir(),
                    gradient,
                    kernel,
                    stride,
                    padding,
                    true,
                    false,
                    self.id(),
                );
                self.push(
                    OperationIr::Module(Layer::AvgPool2dBackward(back)),
                    x.bound,
                    x.error + 9.0 * EPSILON * (1.0 + x.bound),
                );
                return;
            }
            (&[_, _, (3..), (3..)], 2) if x.error == 0.0 => {
                let [kernel, stride] =
                    [[2, 3], [1, 3]].map(|lens| [self.pick(&lens), self.pick(&[2, lens[1]])]);
                let padding = [self.rng.below(2); 2];
                let pool = MaxPool2dWithIndicesOpIr::create(
                    x.ir(),
                    kernel,
                    stride,
                    padding,
                    [1; 2],
                    false,
                    DType::I32,
                    id,
                );
                let [gradient, indices] = [&pool.out, &pool.out_indices].map(readable);
                self.push(
                    OperationIr::Module(Layer::MaxPool2dWithIndices(pool)),
                    x.bound.max((shape[2] * shape[3]) as f64),
                    0.0,
                );
                let back = MaxPool2dWithIndicesBackwardOpIr::create(
                    x.ir(),
                    gradient,
                    indices,
                    kernel,
                    stride,
                    padding,
                    [1; 2],
                    false,
                    self.id(),
                );
                (OperationIr::Module(Layer::MaxPool2dWithIndicesBackward(back)), 9)
            }
            (&[.., _, depth], _) if x.tensor.shape.num_elements() / depth * 8 <= MOST_ELEMENTS => {
                let mut lens: Vec<_> = shape.iter().map(|&len| self.pick(&[1, len])).collect();
                lens.splice(shape.len() - 2.., [depth, self.pick(&[1, 3, 8])]);
                let right = self.input(&lens, dtype, -1..2).ir();
                (
                    OperationIr::Float(dtype, Float::Matmul(MatmulOpIr::create(x.ir(), right, id))),
                    depth,
                )
            }
            _ => return self.arithmetic(x),
        };
        let bound = terms as f64 * x.bound.max(1.0);
        // A convolution may go through a transform, which rounds.
        let rounds = x.error > 0.0 || matches!(operation, OperationIr::Module(Layer::Conv2d(_)));
        let error = if rounds { terms as f64 * x.error + 1e-5 * bound } else { 0.0 };
        // Autocast rounds the operand, and the result before any bias is added.
        self.push(operation, bound, error + 2.0 * self.half_error * bound);
    }
}
