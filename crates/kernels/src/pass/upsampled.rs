//! An upsampling and the 3 × 3 convolution after it, at 4/9 of the work and with no large input.
//!
//! A pixel of the small grid reaches 4 × 4 of the large one. So the pair is the transpose of a
//! convolution with a stride of 2, whose taps are sums of the nine. Along an axis, taps `a b c`
//! become `c, b + c, a + b, a`.

use burn::tensor::FloatDType;

use super::engine::Engine;
use super::geometry::{ConvGeometry, ConvShape, Dims};
use crate::error::Result;

/// Between a weight of `[outputs][inputs][3][3]` and one of `[inputs][outputs][4][4]`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Taps {
    Spread,
    /// The transpose, for a gradient.
    Collect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct UpsampledConv {
    /// From the large grid to the small one.
    pub transposed: ConvShape,
}

impl UpsampledConv {
    /// `None` unless `conv` takes each frame alone, with 3 × 3 taps, and keeps its size.
    pub fn new(small: Dims, conv: &ConvShape) -> Option<Self> {
        let geometry = ConvGeometry { stride: [1, 2, 2], ..conv.geometry };
        let transposed =
            ConvShape { input: conv.output, output: small, kernel: [1, 4, 4], geometry };
        (conv.kernel == [1, 3, 3] && conv.geometry == ConvGeometry::causal(conv.kernel))
            .then_some(Self { transposed })
    }

    /// The result, and the filter, which the input's gradient needs.
    pub fn forward<E: Engine>(
        &self,
        engine: &mut E,
        [x, weight]: [&E::Buffer; 2],
        bias: Option<&E::Buffer>,
        dtype: FloatDType,
    ) -> Result<(E::Buffer, E::Buffer)> {
        let spread = engine.map_taps(weight, Taps::Spread, self.transposed.inputs())?;
        let filter = engine.filter(&spread, &self.transposed, dtype)?;
        let y = engine.conv_input_gradient(x, &filter, bias, &self.transposed)?;
        Ok((y, filter))
    }

    pub fn input_gradient<E: Engine>(
        &self,
        engine: &mut E,
        dy: &E::Buffer,
        filter: &E::Buffer,
    ) -> Result<E::Buffer> {
        engine.conv(dy, filter, None, None, &self.transposed)
    }

    pub fn weight_gradient<E: Engine>(
        &self,
        engine: &mut E,
        dy: &E::Buffer,
        x: &E::Buffer,
    ) -> Result<E::Buffer> {
        let spread = engine.conv_weight_gradient(x, dy, &self.transposed)?;
        engine.map_taps(&spread, Taps::Collect, self.transposed.inputs())
    }
}
