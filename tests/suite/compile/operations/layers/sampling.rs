//! Examples of the layers that read a picture between its pixels.

use burn::backend::ops::{FloatTensorOps, ModuleOps};
use burn::tensor::ops::GridSamplePaddingMode::{Border, Reflection, Zeros};
use burn::tensor::ops::InterpolateMode::{Bicubic, Bilinear, Nearest};
use burn::tensor::ops::{ConvOptions, DeformConvOptions, GridSampleOptions, InterpolateOptions};

use crate::compile::operations::example::{Example, plain};
use crate::compile::operations::recorder::{Plain, Recorder as B};

pub fn grid_samples(example: &Example) {
    // Eighths are exact, so some samples lie on a pixel and some halfway between two.
    let mut places: Vec<_> = (-28..=28).map(|eighths| f64::from(eighths) / 8.0).collect();
    places.extend([-1e9, f64::NAN]);
    let picture = plain(example.distinct(&[2, 3, 4, 5], -2.0, 2.0));
    for mode in [Bilinear, Nearest] {
        // The CPU overflows an integer at an infinite coordinate, unless it takes the nearest pixel.
        places.extend(matches!(mode, Nearest).then_some(f64::INFINITY));
        for padding in [Zeros, Border, Reflection] {
            for align_corners in [false, true] {
                let far = if padding == Reflection { 1.0 } else { -1e9 };
                let places: Vec<_> =
                    places.iter().map(|&at| if at == -1e9 { far } else { at }).collect();
                let grid = plain(example.among(&[2, 9, 8, 2], &places));
                let options = GridSampleOptions::new(mode.clone()).with_padding_mode(padding);
                let options = options.with_align_corners(align_corners);
                example.keep(Plain::float_grid_sample_2d(picture.clone(), grid, options));
            }
        }
    }
    // Autodiff spells it with gathers.
    let [picture, grid] =
        [example.floats(&[2, 3, 4, 5]), example.between(&[2, 3, 4, 2], -1.3, 1.3)];
    example.check(B::float_grid_sample_2d(picture, grid, GridSampleOptions::new(Bilinear)));
}

pub fn deformable_convolutions(example: &Example) {
    let [x, offsets] = [example.floats(&[2, 12, 5, 6]), example.floats(&[2, 3 * 6 * 2, 3, 4])];
    let [filter, mask, bias] =
        [&[4, 6, 3, 2][..], &[2, 3 * 6, 3, 4], &[4]].map(|shape| example.floats(shape));
    let options = DeformConvOptions::new([2, 1], [1, 0], [1, 2], 2, 3);
    example.check(B::deform_conv2d(x, offsets, filter, Some(mask), Some(bias), options));

    // Offsets start at 0, where each sample lies on a pixel or on the padding.
    let offsets = example.among(&[2, 9 * 2, 4, 5], &[0.0, 0.0, 0.0, 1.0, -0.5, 1e12, -1e12]);
    let [x, offsets] = [example.floats(&[2, 8, 4, 5]), example.tracked(offsets)];
    let options = DeformConvOptions::new([1; 2], [1; 2], [1; 2], 1, 1);
    example.check(B::deform_conv2d(x, offsets, example.floats(&[8, 8, 3, 3]), None, None, options));
}

/// Each input comes from a product that changes nothing, and each result goes into one. `bf16` holds
/// the inputs exactly.
pub fn samples_after_products(example: &Example) {
    const WIDTH: usize = 300;
    let unchanged = |x, channels: usize| {
        let is_own = (0..channels * channels).map(|at| f64::from(at % (channels + 1) == 0));
        let filter = example.given(&[channels, channels, 1, 1], &is_own.collect::<Vec<_>>());
        B::conv2d(x, filter, None, ConvOptions::new([1; 2], [0; 2], [1; 2], 1))
    };
    let values: Vec<_> = (-63..64).map(|steps| f64::from(steps) / 64.0).collect();
    let input =
        |shape: &[usize]| unchanged(example.tracked(example.among(shape, &values)), shape[1]);
    let picture = || input(&[1, 2, 1, WIDTH]);

    let grid = B::float_permute(input(&[1, 2, 4, 16]), &[0, 2, 3, 1]);
    let sampled = B::float_grid_sample_2d(picture(), grid, GridSampleOptions::new(Bilinear));
    example.check(unchanged(sampled, 2));

    let filter = example.tracked(example.among(&[2, 2, 1, 3], &values));
    let options = DeformConvOptions::new([1, 8], [0, 1], [1; 2], 1, 1);
    let offsets = input(&[1, 6, 1, WIDTH.div_ceil(8)]);
    example.check(unchanged(B::deform_conv2d(picture(), offsets, filter, None, None, options), 2));

    let resized = B::interpolate(picture(), [1, 431], InterpolateOptions::new(Bicubic));
    example.check(unchanged(resized, 2));
    let pooled = B::max_pool2d(input(&[1, 2, 4, 12]), [3, 19], [1; 2], [1, 9], [1; 2], false);
    example.check(unchanged(pooled, 2));
}
