//! Convolutions of one to three axes, as channels-last ones of three.

use burn_ir::{Conv1dOptionsIr, Conv2dOptionsIr, Conv3dOptionsIr, TensorIr};
use burn_std::DType;

use super::term::Term;
use crate::graph::{Binary, Convolution, Direction, Op};

const CHANNELS_LAST: [usize; 5] = [0, 2, 3, 4, 1];
const CHANNELS_FIRST: [usize; 5] = [0, 4, 1, 2, 3];

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Settings(Convolution);

impl Settings {
    fn new(
        stride: &[usize],
        padding: &[(usize, usize)],
        dilation: &[usize],
        groups: usize,
    ) -> Self {
        Self(Convolution {
            stride: of_three_axes(stride, 1),
            padding: of_three_axes(padding, (0, 0)),
            dilation: of_three_axes(dilation, 1),
            groups,
        })
    }

    /// With as much padding after the input as before it.
    pub fn even(stride: &[usize], padding: &[usize], dilation: &[usize], groups: usize) -> Self {
        let padding: Vec<_> = padding.iter().map(|&len| (len, len)).collect();
        Self::new(stride, &padding, dilation, groups)
    }

    /// A filter's gradient is a convolution by the output's gradient, in which the stride and the
    /// dilation have changed places. This undoes that.
    pub fn with_steps_swapped(self, groups: usize) -> Self {
        let Convolution { stride, dilation, padding, .. } = self.0;
        Self(Convolution { stride: dilation, dilation: stride, padding, groups })
    }

    pub fn groups(self) -> usize {
        self.0.groups
    }

    /// Computes the tensor of this `shape` from the convolution's two others.
    pub fn convolve<'a>(
        self,
        direction: Direction,
        operands: [Term<'a>; 2],
        shape: &[usize],
        dtype: DType,
    ) -> Term<'a> {
        let operands =
            operands.map(|x| x.reshape(&of_five_axes(&x.shape())).permute(&CHANNELS_LAST));
        let lens = CHANNELS_LAST.map(|axis| of_five_axes(shape)[axis]);
        let op = Op::Convolve(direction, self.0);
        let result = operands[0].composer.add(op, &operands, &lens, dtype);
        result.permute(&CHANNELS_FIRST).reshape(shape)
    }

    /// A transposed convolution is the input's gradient of the convolution that takes `out` to `x`.
    pub fn convolve_transposed<'a>(self, [x, filter]: [Term<'a>; 2], out: &TensorIr) -> Term<'a> {
        let x = self.as_output(x, [&out.shape, &filter.shape()]);
        self.convolve(Direction::InputGradient, [filter, x], &out.shape, out.dtype)
    }

    /// The gradient of a transposed convolution's filter, which has this `shape`.
    pub fn transposed_filter_gradient<'a>(
        self,
        [x, gradient]: [Term<'a>; 2],
        shape: &[usize],
        dtype: DType,
    ) -> Term<'a> {
        let x = self.as_output(x, [&gradient.shape(), shape]);
        self.convolve(Direction::FilterGradient, [gradient, x], shape, dtype)
    }

    /// Pads a transposed convolution's input to the size that convolving its output gives. It is shorter
    /// than that if the output's padding is at least the stride.
    fn as_output<'a>(self, x: Term<'a>, [large, filter]: [&[usize]; 2]) -> Term<'a> {
        let Convolution { stride, padding, dilation, .. } = self.0;
        let lens = x.shape();
        let mut missing = vec![(0, 0); lens.len()];
        for (own, axis) in (2..lens.len()).zip(5 - lens.len()..) {
            let span = dilation[axis] * (filter[own] - 1) + 1;
            let room = padding[axis].0 + large[own] + padding[axis].1 - span;
            missing[own].1 = room / stride[axis] + 1 - lens[own];
        }
        x.pad(&missing, 0.0)
    }
}

impl From<&Conv1dOptionsIr> for Settings {
    fn from(options: &Conv1dOptionsIr) -> Self {
        Self::new(&options.stride, &options.padding, &options.dilation, options.groups)
    }
}

impl From<&Conv2dOptionsIr> for Settings {
    fn from(options: &Conv2dOptionsIr) -> Self {
        Self::new(&options.stride, &options.padding, &options.dilation, options.groups)
    }
}

impl From<&Conv3dOptionsIr> for Settings {
    fn from(options: &Conv3dOptionsIr) -> Self {
        Self::even(&options.stride, &options.padding, &options.dilation, options.groups)
    }
}

fn of_three_axes<T: Copy>(values: &[T], filler: T) -> [T; 3] {
    let mut all = [filler; 3];
    all[3 - values.len()..].copy_from_slice(values);
    all
}

/// A tensor's or a filter's shape with three spatial axes.
fn of_five_axes(shape: &[usize]) -> Vec<usize> {
    [&shape[..2], &of_three_axes(&shape[2..], 1)].concat()
}

/// The sum has the convolution's own type, so that one kernel can compute both.
pub(super) fn add_bias<'a>(x: Term<'a>, bias: &Option<TensorIr>, dtype: DType) -> Term<'a> {
    let Some(bias) = bias else { return x };
    let bias = x.composer.value(bias).along([1, x.shape().len()]);
    x.composer.build(|builder| builder.binary(Binary::Add, x.id, bias.id, dtype))
}

pub(super) fn bias_gradient(gradient: Term) -> Term {
    let axes: Vec<_> = (0..gradient.shape().len()).filter(|&axis| axis != 1).collect();
    gradient.sum(&axes).along([0, 1])
}
