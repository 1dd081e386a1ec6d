//! Convolutions of one to three axes, as channels-last ones of three.

use burn_ir::{Conv1dOptionsIr, Conv2dOptionsIr, Conv3dOptionsIr, TensorIr};

use super::Importer;
use crate::graph::{Binary, Convolution, Direction, Id, Op, Reduction};

const CHANNELS_LAST: [usize; 5] = [0, 2, 3, 4, 1];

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

impl Importer {
    pub(super) fn convolution(
        &mut self,
        direction: Direction,
        operands: [&TensorIr; 2],
        Settings(settings): Settings,
        out: &TensorIr,
    ) -> Id {
        let operands = operands.map(|tensor| {
            self.on(tensor, |builder, x| {
                let x = builder.reshape(x, &of_five_axes(&tensor.shape));
                builder.permute(x, &CHANNELS_LAST)
            })
        });
        let builder = &mut self.builder;
        let shape = of_five_axes(&out.shape);
        let op = Op::Convolve(direction, settings);
        let result = builder.add(op, &operands, &CHANNELS_LAST.map(|axis| shape[axis]), out.dtype);
        let result = builder.unpermute(result, &CHANNELS_LAST);
        builder.reshape(result, &out.shape)
    }

    pub(super) fn convolve(
        &mut self,
        x: &TensorIr,
        filter: &TensorIr,
        bias: &Option<TensorIr>,
        settings: Settings,
        out: &TensorIr,
    ) -> Id {
        let result = self.convolution(Direction::Forward, [x, filter], settings, out);
        self.add_bias(result, bias, out)
    }

    pub(super) fn input_gradient(
        &mut self,
        filter: &TensorIr,
        gradient: &TensorIr,
        settings: Settings,
        out: &TensorIr,
    ) -> Id {
        self.convolution(Direction::InputGradient, [filter, gradient], settings, out)
    }

    /// It is the input's gradient of the convolution that takes `out` to `x`, if there is one.
    pub(super) fn convolve_transposed(
        &mut self,
        x: &TensorIr,
        filter: &TensorIr,
        bias: &Option<TensorIr>,
        settings: Settings,
        out: &TensorIr,
    ) -> Option<Id> {
        let [small, kernel, large] =
            [x, filter, out].map(|tensor| of_three_axes(&tensor.shape[2..], 1));
        let Convolution { stride, padding, dilation, .. } = settings.0;
        let fits = |axis: usize| {
            let span = dilation[axis] * (kernel[axis] - 1) + 1;
            let room = (large[axis] + 2 * padding[axis].0).checked_sub(span);
            room.is_some_and(|room| room / stride[axis] + 1 == small[axis])
        };
        if !(0..3).all(fits) {
            return None;
        }
        let result = self.input_gradient(filter, x, settings, out);
        Some(self.add_bias(result, bias, out))
    }

    fn add_bias(&mut self, x: Id, bias: &Option<TensorIr>, out: &TensorIr) -> Id {
        let Some(bias) = bias else { return x };
        let mut shape = vec![1; out.shape.len()];
        shape[1] = out.shape[1];
        self.on(bias, |builder, bias| {
            let bias = builder.reshape(bias, &shape);
            builder.binary(Binary::Add, x, bias, out.dtype)
        })
    }

    pub(super) fn bias_gradient(&mut self, gradient: &TensorIr, out: &TensorIr) -> Id {
        let axes: Vec<_> = (0..gradient.shape.len()).filter(|&axis| axis != 1).collect();
        let sum = self.on(gradient, |builder, x| builder.reduce(Reduction::Sum, x, &axes));
        self.builder.reshape(sum, &out.shape)
    }
}
