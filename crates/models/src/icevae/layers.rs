//! The layers that hold weights, under PyTorch's names, and the ways in which IceVAE applies them.

use burn::module::{Module, Param};
use burn::nn::conv::{Conv2d, Conv3d};
use burn::nn::{PaddingConfig2d, PaddingConfig3d};
use burn::tensor::ops::ConvOptions;
use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_core::{Rng, Seed};
use nilas_precision::cast;
use nilas_precision::nn::{conv3d, rms_norm};

/// Makes layers. It draws on the host, so a seed gives the same weights on every device.
pub(super) struct Maker {
    /// This is `None` in a maker that only counts parameters.
    rng: Option<Rng>,
    device: Device,
    /// The number of values in the parameters so far.
    pub count: u64,
}

impl Maker {
    pub fn new(seed: Seed, device: &Device) -> Self {
        Self { rng: Some(seed.derive("icevae", 0).rng()), device: device.clone(), count: 0 }
    }

    /// A maker whose parameters hold a single value each, for finding a model's size.
    pub fn counting() -> Self {
        Self { rng: None, device: Device::flex(), count: 0 }
    }

    /// A convolution that keeps the rows and columns. Its caller pads the frames.
    pub fn conv3d(&mut self, inputs: usize, outputs: usize, kernel_size: [usize; 3]) -> Conv3d {
        let [frames, rows, columns] = kernel_size;
        let (weight, bias) = self.weight_and_bias([outputs, inputs, frames, rows, columns]);
        let padding = PaddingConfig3d::Valid;
        Conv3d { weight, bias, stride: [1; 3], kernel_size, dilation: [1; 3], groups: 1, padding }
    }

    /// A convolution for [`conv_each_frame`], which pads its input.
    pub fn conv2d(&mut self, inputs: usize, outputs: usize, side: usize, stride: usize) -> Conv2d {
        let (weight, bias) = self.weight_and_bias([outputs, inputs, side, side]);
        Conv2d {
            weight,
            bias,
            stride: [stride; 2],
            kernel_size: [side; 2],
            dilation: [1; 2],
            groups: 1,
            padding: PaddingConfig2d::Valid,
        }
    }

    pub fn norm<const D: usize>(&mut self, channels: usize) -> Norm<D> {
        let mut dims = [1; D];
        dims[0] = channels;
        Norm { gamma: self.parameter(dims, |_| 1.0) }
    }

    /// Both start as in PyTorch, uniform in ±1/√fan-in.
    fn weight_and_bias<const D: usize>(
        &mut self,
        dims: [usize; D],
    ) -> (Param<Tensor<D>>, Option<Param<Tensor<1>>>) {
        let bound = (dims[1..].iter().product::<usize>() as f32).sqrt().recip();
        let uniform = |rng: &mut Rng| (2.0 * rng.uniform() - 1.0) * bound;
        (self.parameter(dims, uniform), Some(self.parameter([dims[0]], uniform)))
    }

    fn parameter<const D: usize>(
        &mut self,
        dims: [usize; D],
        value: impl Fn(&mut Rng) -> f32,
    ) -> Param<Tensor<D>> {
        let count = dims.iter().product();
        self.count += count as u64;
        let data = match &mut self.rng {
            Some(rng) => TensorData::new((0..count).map(|_: usize| value(rng)).collect(), dims),
            None => TensorData::new(vec![0f32], [1; D]),
        };
        Param::from_tensor(Tensor::from_data(data, (&self.device, DType::F32)))
    }
}

/// Reads a weight in the compute type. A fit in `bf16-true` or `64-true` leaves it stored in another.
fn read<const D: usize>(weight: &Param<Tensor<D>>) -> Tensor<D> {
    cast(weight.val())
}

/// Applies `conv` after putting this many frames of zeros before `x`. Rows and columns keep their number.
pub(super) fn conv_after_zeros(conv: &Conv3d, x: Tensor<5>, zero_frames: usize) -> Tensor<5> {
    let [_, rows, columns] = conv.kernel_size.map(|size| (size / 2, size / 2));
    let padding = [(zero_frames, 0), rows, columns];
    let options = ConvOptions::new_with_padding(conv.stride, padding, [1; 3], 1);
    conv3d(x, read(&conv.weight), conv.bias.as_ref().map(read), options)
}

/// Applies `conv` so that each frame sees only itself and earlier ones. Zeros stand for the frames
/// before the first.
pub(super) fn causal_conv(conv: &Conv3d, x: Tensor<5>) -> Tensor<5> {
    conv_after_zeros(conv, x, conv.kernel_size[0] - 1)
}

/// Applies `conv` to each frame alone, with TensorFlow's "same" padding for even sizes. So at a
/// stride of 2, the zeros come only after the last row and column.
pub(super) fn conv_each_frame(conv: &Conv2d, x: Tensor<5>) -> Tensor<5> {
    let stride = conv.stride[0];
    let zeros = conv.kernel_size[0] - stride;
    let padding = (zeros / 2, zeros - zeros / 2);
    let options =
        ConvOptions::new_with_padding([1, stride, stride], [(0, 0), padding, padding], [1; 3], 1);
    conv3d(x, read(&conv.weight).unsqueeze_dim(2), conv.bias.as_ref().map(read), options)
}

/// An RMS norm over the channels. `D` is the number of axes that diffusers stores `gamma` with.
#[derive(Module, Debug)]
pub(super) struct Norm<const D: usize> {
    gamma: Param<Tensor<D>>,
}

impl<const D: usize> Norm<D> {
    pub fn forward(&self, x: Tensor<5>) -> Tensor<5> {
        // PyTorch's `normalize` never divides by a length under 1e-12. This epsilon has that effect.
        const MIN_LENGTH: f64 = 1e-12;
        let gamma = read(&self.gamma);
        let channels = gamma.dims()[0];
        rms_norm(x, gamma.reshape([channels]), 1, MIN_LENGTH * MIN_LENGTH / channels as f64)
    }
}
