use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv3d};
use burn::nn::{PaddingConfig2d, PaddingConfig3d, RmsNorm};
use burn::tensor::{FloatDType, Tensor};
use nilas_core::internal::raise;
use nilas_kernels::layers::{self, Window};
use nilas_kernels::{ConvGeometry, Pass, Value, compute_dtype};

use super::functions::or_stock;
use super::wrapper::transparent;
use crate::cast;

/// A stock layer on Nilas's tuned operations. The aliases of [this module](super) list them.
///
/// A convolution or `RmsNorm` takes any float type and gives the compute type. Dilation, groups and
/// padding as wide as the kernel may take the stock code. On a GPU each call reorders the axes twice,
/// which several layers in one [`Pass`] avoid. A failure of the device panics, as in the stock layer;
/// the trainer turns that into an error.
///
/// The others are the stock layers, except in `f32` on the CPU. There a `Conv2d` with three rows of
/// kernel may use Winograd's method, whose rounding depends on up to three more rows of the input.
#[derive(Clone, Debug)]
pub struct Tuned<M>(M);

transparent!(Tuned, marks: false);

/// The zeros with which each `stride`-th position has an output.
fn same(size: usize, kernel: usize, stride: usize) -> (usize, usize) {
    let total = (size.saturating_sub(1) / stride * stride + kernel).saturating_sub(size);
    (total / 2, total - total / 2)
}

/// Without autocast's cast, which the pass makes itself.
fn master<const D: usize>(param: &Param<Tensor<D>>) -> Tensor<D> {
    crate::full_precision(|| param.val())
}

fn run(input: Tensor<5>, layer: impl for<'p> FnOnce(Value<'p>) -> Value<'p>) -> Tensor<5> {
    let pass = Pass::new(compute_dtype());
    let [output] = pass.run([layer(pass.input(input))]).unwrap_or_else(|error| raise(error.into()));
    output
}

fn convolve<const D: usize>(
    input: Tensor<5>,
    (weight, bias): (&Param<Tensor<D>>, &Option<Param<Tensor<1>>>),
    geometry: ConvGeometry,
) -> Tensor<5> {
    let weight = master(weight);
    let bias = bias.as_ref().map(master);
    run(input, |x| x.permute([0, 2, 3, 4, 1]).conv(weight, bias, geometry).permute([0, 4, 1, 2, 3]))
}

fn is_plain(
    groups: usize,
    dilation: &[usize],
    padding: &[(usize, usize)],
    kernel: &[usize],
) -> bool {
    let narrow = padding.iter().zip(kernel).all(|((before, after), size)| before.max(after) < size);
    groups == 1 && dilation.iter().all(|&gap| gap == 1) && narrow
}

impl Tuned<Conv2d> {
    /// As the stock layer's.
    pub fn forward(&self, input: Tensor<4>) -> Tensor<4> {
        let conv = &self.0;
        let dims = input.dims();
        let padding = match conv.padding {
            PaddingConfig2d::Valid => [(0, 0); 2],
            PaddingConfig2d::Same => {
                [0, 1].map(|axis| same(dims[axis + 2], conv.kernel_size[axis], conv.stride[axis]))
            }
            PaddingConfig2d::Explicit(top, left, bottom, right) => [(top, bottom), (left, right)],
        };
        if conv.groups == 1
            && compute_dtype() == FloatDType::F32
            && layers::serves(&input)
            && (conv.dilation == [1; 2] || !matches!(conv.padding, PaddingConfig2d::Same))
        {
            let window = Window { stride: conv.stride, dilation: conv.dilation, padding };
            let bias = conv.bias.as_ref().map(Param::val);
            return or_stock(
                layers::conv2d(&input, &conv.weight.val(), bias.as_ref(), window),
                || conv.forward(input),
            );
        }
        if !is_plain(conv.groups, &conv.dilation, &padding, &conv.kernel_size) {
            return conv.forward(cast(input));
        }
        let geometry = ConvGeometry::new(
            [1, conv.stride[0], conv.stride[1]],
            [(0, 0), padding[0], padding[1]],
        );
        convolve(input.unsqueeze_dim(2), (&conv.weight, &conv.bias), geometry).squeeze_dim(2)
    }
}

impl Tuned<Conv3d> {
    /// As the stock layer's.
    pub fn forward(&self, input: Tensor<5>) -> Tensor<5> {
        let conv = &self.0;
        let dims = input.dims();
        let padding = match conv.padding {
            PaddingConfig3d::Valid => [(0, 0); 3],
            PaddingConfig3d::Same => [0, 1, 2]
                .map(|axis| same(dims[axis + 2], conv.kernel_size[axis], conv.stride[axis])),
            PaddingConfig3d::Explicit(frames, rows, columns) => {
                [frames, rows, columns].map(|pad| (pad, pad))
            }
        };
        if !is_plain(conv.groups, &conv.dilation, &padding, &conv.kernel_size) {
            return conv.forward(cast(input));
        }
        convolve(input, (&conv.weight, &conv.bias), ConvGeometry::new(conv.stride, padding))
    }
}

impl Tuned<RmsNorm> {
    /// As the stock layer's.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let dims = input.dims();
        let gamma = master(&self.0.gamma);
        let rows = input.reshape([1, 1, 1, dims[..D - 1].iter().product(), dims[D - 1]]);
        run(rows, |x| x.rms_norm(gamma, self.0.epsilon)).reshape(dims)
    }
}
