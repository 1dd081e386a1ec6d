//! What a device supplies to run a pass.

use burn::tensor::{Device, FloatDType, Shape};

use super::geometry::{ConvShape, Dims, Matrices, View};
use super::graph::{Dropout, Program};
use super::upsampled::Taps;
use crate::AnyTensor;
use crate::error::Result;

/// Gradients, of which `None` is one that nothing fed.
pub(crate) type Slots<T> = Vec<Option<T>>;

pub(crate) type NormGradients<B> = (B, B, Option<B>);

/// A backward pass: from the outputs' gradients to the leaves'.
pub(crate) type Differentiate<E> = Box<
    dyn FnMut(&mut E, Slots<<E as Engine>::Buffer>) -> Result<Slots<<E as Engine>::Buffer>> + Send,
>;

/// A forward pass's outputs, and its backward pass.
pub(crate) type Outcome<E> = (Vec<<E as Engine>::Buffer>, Differentiate<E>);

/// Primitive operations on dense, immutable buffers. A result has its first operand's float type,
/// except that gradients of parameters are `f32`.
pub(crate) trait Engine: Sized + 'static {
    type Buffer: Clone + Send;

    /// Starts a stretch of work, which dropping the engine ends.
    fn open(device: &Device) -> Result<Self>;
    fn import(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<Self::Buffer>>;
    fn export(&mut self, buffers: Vec<(Self::Buffer, Shape)>) -> Result<Vec<AnyTensor>>;

    /// Runs a whole program, if the engine has a quicker way than operation by operation.
    fn shortcut(
        &mut self,
        _: &Program,
        _leaves: &[Self::Buffer],
        _tracked: &[bool],
    ) -> Result<Option<Outcome<Self>>> {
        Ok(None)
    }

    fn cast(&mut self, x: &Self::Buffer, dtype: FloatDType) -> Result<Self::Buffer>;
    /// A dense copy of the view.
    fn gather(&mut self, x: &Self::Buffer, view: View) -> Result<Self::Buffer>;
    /// `len` elements, with each part in its view and zeros elsewhere. The views don't overlap.
    fn scatter(&mut self, parts: &[(&Self::Buffer, View)], len: usize) -> Result<Self::Buffer>;
    fn add(&mut self, x: &Self::Buffer, y: &Self::Buffer) -> Result<Self::Buffer>;
    /// Sums squares of 2 × 2 pixels, which leaves `dims`.
    fn sum_quads(&mut self, x: &Self::Buffer, dims: Dims) -> Result<Self::Buffer>;
    fn dropout(&mut self, x: &Self::Buffer, dropout: Dropout) -> Result<Self::Buffer>;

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

    fn norm(&mut self, x: &Self::Buffer, gamma: &Self::Buffer, silu: bool) -> Result<Self::Buffer>;
    /// The gradients of `x`, with `earlier` added, and of `gamma`; then the first one's
    /// [`channel_sums`](Self::channel_sums), if they come cheap.
    fn norm_gradients(
        &mut self,
        dy: &Self::Buffer,
        x: &Self::Buffer,
        gamma: &Self::Buffer,
        earlier: Option<&Self::Buffer>,
        silu: bool,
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
