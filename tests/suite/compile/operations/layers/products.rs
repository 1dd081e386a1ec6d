//! Examples of convolutions, and of the layers that are a few tensor operations.

use burn::backend::TensorMetadata;
use burn::backend::ops::{FloatTensorOps, IntTensorOps, ModuleOps};
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions, UnfoldOptions};
use burn::tensor::{FloatDType, Slice};

use crate::compile::operations::example::{Exact, Example, plain};
use crate::compile::operations::recorder::{Plain, Recorder as B, Tape};

/// The input, the filter, and a bias for this many channels.
macro_rules! check {
    ($example:ident, $layer:ident, $x:expr, $filter:expr, $channels:expr, $options:expr) => {{
        let [x, filter, bias] = [&$x[..], &$filter, &[$channels]].map(|lens| $example.floats(lens));
        $example.check(B::$layer(x, filter, Some(bias), $options))
    }};
}

/// `random_convolutions.rs` draws the other settings.
pub fn convolutions(example: &Example) {
    check!(example, conv1d, [2, 4, 9], [4, 4, 3], 4, ConvOptions::new([2], [1], [1], 1));
    let options = ConvOptions::new([1; 2], [1; 2], [1; 2], 1);
    check!(example, conv2d, [2, 4, 3, 3], [4, 4, 3, 3], 4, options);
    let options = ConvOptions::new([1; 3], [0; 3], [1; 3], 1);
    check!(example, conv3d, [2, 4, 3, 3, 4], [4, 4, 2, 2, 2], 4, options);
}

pub fn transposed_convolutions(example: &Example) {
    // The output's padding is larger than the stride.
    let options = ConvTransposeOptions::new([1], [1], [2], [3], 1);
    check!(example, conv_transpose1d, [2, 4, 9], [4, 4, 3], 4, options);
    let options = ConvTransposeOptions::new([2, 3], [1, 0], [1, 2], [1, 2], 2);
    check!(example, conv_transpose2d, [2, 4, 3, 4], [4, 3, 3, 2], 6, options);
    let options = ConvTransposeOptions::new([2; 3], [0; 3], [0; 3], [1; 3], 1);
    check!(example, conv_transpose3d, [2, 8, 2, 3, 2], [8, 8, 2, 2, 2], 8, options);
}

/// What makes Burn's spelling of a filter's gradient compute something else.
#[derive(Clone, Copy, PartialEq)]
enum Change {
    None,
    /// Each group of the input meets another group of the output's gradient.
    CrossedGroups,
    /// The surplus taps are cut off at the start.
    LaterTaps,
    /// The first group is left out.
    MissingGroup,
    /// The result of each convolution is kept too.
    SecondUse,
}

/// Spells the gradient of a transposed convolution's filter as Burn does for a GPU.
fn filter_gradient<const N: usize>(
    example: &Example,
    convolve: fn(Exact, Exact, Option<Exact>, ConvOptions<N>) -> Exact,
    [x, filter]: [&[usize]; 2],
    options: ConvTransposeOptions<N>,
    change: Change,
) {
    let ConvTransposeOptions { stride, padding, padding_out, dilation, groups } = options;
    let mut output = vec![x[0], filter[1] * groups];
    output.extend((0..N).map(|axis| {
        let span = (filter[axis + 2] - 1) * dilation[axis] + 1;
        (x[axis + 2] - 1) * stride[axis] + span + padding_out[axis] - 2 * padding[axis]
    }));
    let mut whole = Plain::float_zeros(filter.to_vec().into(), &Tape, FloatDType::F32);
    let [x, gradient] = [x, &output]
        .map(|shape| Plain::float_swap_dims(plain(example.distinct(shape, -2.0, 2.0)), 0, 1));
    let rows = |group: usize, len: usize| Slice::from(group * len..(group + 1) * len);
    let part_shape = [&[filter[0] / groups], &filter[1..]].concat();
    for group in usize::from(change == Change::MissingGroup)..groups {
        let of_group = |x: &Exact, group: usize| match groups {
            1 => x.clone(),
            _ => Plain::float_slice(x.clone(), &[rows(group, x.shape()[0] / groups)]),
        };
        let other = (group + usize::from(change == Change::CrossedGroups)) % groups;
        let [x, gradient] = [of_group(&x, group), of_group(&gradient, other)];
        let swapped = convolve(gradient, x, None, ConvOptions::new(dilation, padding, stride, 1));
        if change == Change::SecondUse {
            example.keep(swapped.clone());
        }
        let mut part = Plain::float_swap_dims(swapped, 0, 1);
        let mut ranges: Vec<_> = part_shape.iter().map(|&len| Slice::from(0..len)).collect();
        if change == Change::LaterTaps {
            ranges[2] = Slice::from(1..filter[2] + 1);
        }
        if *part.shape() != part_shape {
            part = Plain::float_slice(part, &ranges);
        }
        whole = match groups {
            1 => part,
            _ => Plain::float_slice_assign(whole, &[rows(group, part_shape[0])], part),
        };
    }
    example.keep(whole);
}

pub fn filter_gradients(example: &Example) {
    let none = Change::None;
    let options = ConvTransposeOptions::new([1], [1], [2], [3], 1);
    filter_gradient(example, Plain::conv1d, [&[2, 8, 9], &[8, 8, 3]], options, none);
    let options = ConvTransposeOptions::new([2; 2], [1; 2], [1; 2], [1; 2], 1);
    filter_gradient(example, Plain::conv2d, [&[2, 8, 3, 4], &[8, 8, 3, 3]], options, none);
    let options = ConvTransposeOptions::new([2; 3], [0; 3], [0; 3], [1; 3], 1);
    filter_gradient(example, Plain::conv3d, [&[2, 8, 2, 3, 4], &[8, 8, 2, 2, 2]], options, none);
    let options = ConvTransposeOptions::new([2, 3], [1, 0], [1, 2], [1, 2], 3);
    filter_gradient(example, Plain::conv2d, [&[2, 6, 3, 4], &[6, 4, 2, 3]], options, none);
    let options = ConvTransposeOptions::new([2; 2], [1; 2], [0; 2], [1; 2], 6);
    filter_gradient(example, Plain::conv2d, [&[2, 6, 3, 4], &[6, 1, 4, 4]], options, none);
}

pub fn near_misses_of_filter_gradients(example: &Example) {
    for change in
        [Change::CrossedGroups, Change::LaterTaps, Change::MissingGroup, Change::SecondUse]
    {
        let options = ConvTransposeOptions::new([2], [1], [1], [1], 2);
        filter_gradient(example, Plain::conv1d, [&[4, 8, 5], &[8, 4, 3]], options, change);
    }
}

pub fn simple_layers(example: &Example) {
    let [x, weight, bias] = [&[2, 3, 8][..], &[8, 5], &[5]].map(|shape| example.floats(shape));
    example.check(B::linear(x, weight, Some(bias)));
    let words = Plain::int_reshape(example.indices(&[6], 4), [2, 3].into());
    example.check(B::embedding(example.floats(&[4, 8]), words));

    let values = |shape: &[usize]| plain(example.distinct(shape, 0.5, 2.0));
    let [gain, bias, mean, variance] = [(); 4].map(|()| values(&[3]));
    example.keep(Plain::batch_norm(values(&[2, 3, 8]), gain, bias, mean, variance, 0.25));
    example.keep(Plain::layer_norm(values(&[2, 3, 8]), values(&[8]), Some(values(&[8])), 0.25));
    let options = UnfoldOptions::new([2, 1], [1, 0], [1, 2]);
    example.keep(Plain::unfold4d(values(&[2, 2, 4, 6]), [3, 2], options));
}
