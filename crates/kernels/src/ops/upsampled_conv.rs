//! An upsampling and the 3 × 3 convolution after it, at 4/9 of the work and with no large input.
//!
//! A pixel of the small grid reaches 4 × 4 of the large one. So the pair is the transpose of a
//! convolution with a stride of 2, whose taps are sums of the nine. Along an axis, taps `a b c`
//! become `c, b + c, a + b, a`.

use burn::tensor::Tensor;

use super::conv::plain_conv;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use super::upsample::plain_upsample;
use super::{Op, Value};
use crate::base::error::Result;
use crate::base::geometry::{ConvGeometry, ConvShape};
use crate::engine::{Engine, Taps};

/// Takes the input of the upsampling and the weight, then the bias if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UpsampledConv {
    /// From the large grid to the small one.
    transposed: ConvShape,
}

impl Value<'_> {
    /// This new convolution joined with the upsampling before it. `None` unless there is one, and
    /// the convolution takes each frame alone, with 3 × 3 taps, and keeps its size.
    pub(super) fn fused_with_upsampling(self) -> Option<Self> {
        let pass = self.pass();
        let mut node = pass.node(self.id);
        let Op::Conv(conv) = node.op else { return None };
        let ConvShape { kernel, geometry, output, .. } = conv.shape;
        let upsampling = pass.node(node.inputs[0]);
        let fits = matches!(upsampling.op, Op::Upsample(_))
            && kernel == [1, 3, 3]
            && geometry == ConvGeometry::causal(kernel);
        if !fits {
            return None;
        }
        node.inputs[0] = upsampling.inputs[0];
        let transposed = ConvShape {
            input: output,
            output: pass.node(node.inputs[0]).dims,
            kernel: [1, 4, 4],
            geometry: ConvGeometry { stride: [1, 2, 2], ..geometry },
        };
        Some(pass.push(UpsampledConv { transposed }, node.inputs, node.dims))
    }
}

impl Operation for UpsampledConv {
    fn properties(&self) -> Properties {
        let work_per_value = 4 * self.transposed.outputs();
        Properties { work_per_value, needs_first_input: true, ..Properties::LINEAR }
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        plain_conv(twin, plain_upsample(twin.input(0)), ConvGeometry::causal([1, 3, 3]))
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        let inputs = forward.inputs;
        let shape = &self.transposed;
        let spread = forward.engine.map_taps(&inputs[1], Taps::Spread, shape.inputs())?;
        let filter = forward.engine.filter(&spread, shape, forward.dtype)?;
        let y = forward.engine.conv_input_gradient(&inputs[0], &filter, inputs.get(2), shape)?;
        forward.saved.push(filter);
        Ok(y)
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let dy = backward.dy;
        let shape = &self.transposed;
        if backward.needs(2) {
            let d_bias = backward.bias_gradient()?;
            backward.add(2, d_bias)?;
        }
        if backward.needs(1) {
            let x = backward.first_input()?;
            let spread = backward.engine.conv_weight_gradient(&x, dy, shape)?;
            let d_weight = backward.engine.map_taps(&spread, Taps::Collect, shape.inputs())?;
            backward.add(1, d_weight)?;
        }
        if backward.needs(0) {
            let dx = backward.engine.conv(dy, &backward.saved[0], None, None, shape)?;
            backward.add(0, dx)?;
        }
        Ok(())
    }
}
