//! A convolution, with its bias and a residual added in the same kernel.

use burn::tensor::module::conv3d;
use burn::tensor::ops::ConvOptions;
use burn::tensor::{FloatDType, Tensor};

use super::operation::{Backward, Forward, Operation, Properties, Twin};
use super::{Op, Value};
use crate::base::error::{Result, ensure};
use crate::base::geometry::{ConvGeometry, ConvShape};
use crate::engine::Engine;

/// Takes the input and the weight, then the bias and the residual where it has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    pub(super) shape: ConvShape,
    bias: bool,
    residual: bool,
}

impl Value<'_> {
    /// A convolution. The weight has PyTorch's axes: `[outputs, inputs, frames, rows, columns]`,
    /// or `[outputs, inputs, rows, columns]` to take each frame alone.
    pub fn conv<const D: usize>(
        self,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
        geometry: ConvGeometry,
    ) -> Self {
        let conv = self.record(|dims| {
            let weight_dims = match weight.dims()[..] {
                [outputs, inputs, rows, columns] => [outputs, inputs, 1, rows, columns],
                ref other => {
                    ensure!(D == 5, "a convolution's weight has 4 or 5 axes, not {D}");
                    std::array::from_fn(|axis| other[axis])
                }
            };
            let shape = ConvShape::new(dims, weight_dims, geometry)?;
            let mut inputs = vec![self.pass().parameter(weight.into(), weight_dims).id];
            if let Some(bias) = bias {
                inputs.push(self.per_channel("bias", bias, shape.outputs())?);
            }
            let op = Conv { shape, bias: inputs.len() == 2, residual: false };
            Ok((op, inputs, shape.output))
        });
        // The fused form rounds sums of taps, so `f32` and `f64` keep to the definition.
        let is_half = matches!(self.pass().dtype, FloatDType::F16 | FloatDType::BF16);
        is_half.then(|| conv.fused_with_upsampling()).flatten().unwrap_or(conv)
    }

    /// This value plus the node `residual` in one operation, if this is a convolution that has none.
    pub(super) fn conv_with_residual(self, residual: usize) -> Option<Self> {
        let mut node = self.pass().node(self.id);
        let Op::Conv(conv @ Conv { residual: false, .. }) = node.op else { return None };
        node.inputs.push(residual);
        Some(self.pass().push(Conv { residual: true, ..conv }, node.inputs, node.dims))
    }
}

impl Operation for Conv {
    fn properties(&self) -> Properties {
        let work_per_value = self.shape.inputs() * self.shape.taps();
        Properties { work_per_value, needs_first_input: true, ..Properties::LINEAR }
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        plain_conv(twin, twin.input(0), self.shape.geometry)
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        let inputs = forward.inputs;
        let filter = forward.engine.filter(&inputs[1], &self.shape, forward.dtype)?;
        let bias = inputs.get(2).filter(|_| self.bias);
        let residual = inputs.last().filter(|_| self.residual);
        let y = forward.engine.conv(&inputs[0], &filter, bias, residual, &self.shape)?;
        forward.saved.push(filter);
        Ok(y)
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let dy = backward.dy;
        let residual = 2 + usize::from(self.bias);
        if backward.needs(residual) {
            backward.add(residual, dy.clone())?;
        }
        if self.bias && backward.needs(2) {
            let d_bias = backward.bias_gradient()?;
            backward.add(2, d_bias)?;
        }
        // The weight goes first, so that a recomputed input is freed before its gradient is made.
        if backward.needs(1) {
            let x = backward.first_input()?;
            let d_weight = backward.engine.conv_weight_gradient(dy, &x, &self.shape)?;
            backward.add(1, d_weight)?;
        }
        if backward.needs(0) {
            let dx =
                backward.engine.conv_input_gradient(dy, &backward.saved[0], None, &self.shape)?;
            backward.add(0, dx)?;
        }
        Ok(())
    }
}

/// Convolves `x` with the node's second input, and adds all further ones.
pub(super) fn plain_conv(twin: &Twin, x: Tensor<5>, geometry: ConvGeometry) -> Tensor<5> {
    let [frames, rows, columns] = geometry.padding;
    let weight = twin.round(twin.input(1));
    let padded = x.permute([0, 4, 1, 2, 3]).pad([(0, 0), (0, 0), frames, rows, columns], 0.0);
    let options = ConvOptions::new(geometry.stride, [0; 3], [1; 3], 1);
    let mut y = conv3d(padded, weight, None, options).permute([0, 2, 3, 4, 1]);
    for addend in &twin.inputs[2..] {
        y = y + addend.clone();
    }
    twin.round(y)
}
