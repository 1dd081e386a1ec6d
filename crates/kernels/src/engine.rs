//! The kernels that a device supplies for the operations of a pass.

use burn::tensor::FloatDType;

use crate::base::error::Result;
use crate::base::geometry::{ConvShape, Dims, Matrices, View};

pub(crate) type NormGradients<B> = (B, B, Option<B>);

/// Kernels on dense, immutable buffers. A result has its first operand's float type, except that
/// gradients of parameters are `f32`.
pub(crate) trait Engine: Sized + 'static {
    type Buffer: Clone + Send;

    /// The same values, for a computation that is made again so that its result needn't be kept.
    fn again(&mut self, x: &Self::Buffer) -> Self::Buffer {
        x.clone()
    }

    fn cast(&mut self, x: &Self::Buffer, dtype: FloatDType) -> Result<Self::Buffer>;
    /// A dense copy of the view.
    fn gather(&mut self, x: &Self::Buffer, view: View) -> Result<Self::Buffer>;
    /// `len` elements, with each part in its view and zeros elsewhere. The views don't overlap.
    fn scatter(&mut self, parts: &[(&Self::Buffer, View)], len: usize) -> Result<Self::Buffer>;
    fn add(&mut self, x: &Self::Buffer, y: &Self::Buffer) -> Result<Self::Buffer>;
    /// Sums squares of 2 × 2 pixels, which leaves `dims`.
    fn sum_quads(&mut self, x: &Self::Buffer, dims: Dims) -> Result<Self::Buffer>;
    fn dropout(&mut self, x: &Self::Buffer, mask: DropoutMask) -> Result<Self::Buffer>;

    /// PyTorch's `f32` weight in the type and order that this engine's convolutions read.
    fn filter(
        &mut self,
        weight: &Self::Buffer,
        shape: &ConvShape,
        dtype: FloatDType,
    ) -> Result<Self::Buffer>;
    fn conv(
        &mut self,
        x: &Self::Buffer,
        filter: &Self::Buffer,
        bias: Option<&Self::Buffer>,
        residual: Option<&Self::Buffer>,
        shape: &ConvShape,
    ) -> Result<Self::Buffer>;
    /// This is also a transposed convolution, which may have a bias.
    fn conv_input_gradient(
        &mut self,
        dy: &Self::Buffer,
        filter: &Self::Buffer,
        bias: Option<&Self::Buffer>,
        shape: &ConvShape,
    ) -> Result<Self::Buffer>;
    /// In PyTorch's order.
    fn conv_weight_gradient(
        &mut self,
        dy: &Self::Buffer,
        x: &Self::Buffer,
        shape: &ConvShape,
    ) -> Result<Self::Buffer>;
    /// Of an `f32` weight with this many `outputs`, or of its gradient.
    fn map_taps(&mut self, x: &Self::Buffer, way: Taps, outputs: usize) -> Result<Self::Buffer>;
    fn channel_sums(&mut self, x: &Self::Buffer, channels: usize) -> Result<Self::Buffer>;

    fn norm(
        &mut self,
        x: &Self::Buffer,
        gamma: &Self::Buffer,
        form: NormForm,
    ) -> Result<Self::Buffer>;
    /// The gradients of `x`, with `earlier` added, and of `gamma`; then the first one's
    /// [`channel_sums`](Self::channel_sums), if they come cheap.
    fn norm_gradients(
        &mut self,
        dy: &Self::Buffer,
        x: &Self::Buffer,
        gamma: &Self::Buffer,
        earlier: Option<&Self::Buffer>,
        form: NormForm,
    ) -> Result<NormGradients<Self::Buffer>>;

    /// `scale · a · b`, dense and in `dtype`.
    fn matmul(
        &mut self,
        a: (&Self::Buffer, Matrices),
        b: (&Self::Buffer, Matrices),
        scale: f32,
        dtype: FloatDType,
    ) -> Result<Self::Buffer>;
    /// Over rows of `width` scores in `f32`; the result is in `dtype`.
    fn softmax(
        &mut self,
        scores: &Self::Buffer,
        width: usize,
        dtype: FloatDType,
    ) -> Result<Self::Buffer>;
    /// The gradient of the scores, from softmax's result `y` and that result's gradient in `f32`.
    fn softmax_gradient(
        &mut self,
        y: &Self::Buffer,
        dy: &Self::Buffer,
        width: usize,
    ) -> Result<Self::Buffer>;
}

/// The variant of an RMS norm.
#[derive(Clone, Copy)]
pub(crate) struct NormForm {
    /// Added to the sum of a pixel's squares: the layer's epsilon times the channels.
    pub added_to_squares: f32,
    /// Whether SiLU follows.
    pub silu: bool,
}

/// Between a weight of `[outputs][inputs][3][3]` and one of `[inputs][outputs][4][4]`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Taps {
    Spread,
    /// The transpose, for a gradient.
    Collect,
}

/// A mask that is a function of the seed and the element's index, so that it needn't be stored
/// and is the same on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DropoutMask {
    pub seed: u64,
    /// Elements whose hash is below this are dropped.
    pub threshold: u32,
}

impl DropoutMask {
    pub fn new(probability: f64, seed: u64) -> Self {
        Self { seed, threshold: (probability * 2f64.powi(32)) as u32 }
    }

    /// Of the elements that are kept.
    pub fn gain(&self) -> f32 {
        (1.0 - f64::from(self.threshold) / 2f64.powi(32)).recip() as f32
    }

    /// SplitMix64, as in the compiler's `prelude.cu`.
    pub fn factor(&self, index: usize) -> f32 {
        let mut hash =
            self.seed.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        if ((hash >> 32) as u32) < self.threshold { 0.0 } else { self.gain() }
    }
}
