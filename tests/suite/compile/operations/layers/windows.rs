//! Examples of resizing and of pooling.

use burn::backend::ops::{FloatTensorOps, ModuleOps};
use burn::backend::{AutodiffBackend, TensorMetadata};
use burn::tensor::ops::InterpolateMode::{
    self, Bicubic, Bilinear, Lanczos3, Nearest, NearestExact,
};
use burn::tensor::ops::InterpolateOptions;
use burn::tensor::{DType, IntDType};

use crate::compile::operations::example::{Example, plain};
use crate::compile::operations::recorder::{Plain, Recorder as B};

fn options(mode: InterpolateMode, align_corners: bool) -> InterpolateOptions {
    InterpolateOptions::new(mode).with_align_corners(align_corners)
}

/// Each grows along one axis and shrinks along the other, unless its comment says otherwise.
pub fn resizings(example: &Example) {
    for (mode, align_corners, from, to) in [
        (Nearest, false, [5, 7], [8, 3]),
        // At these ratios the CPU rounds some whole coordinates down.
        (Nearest, false, [2, 12], [98, 188]),
        (Bilinear, false, [5, 7], [8, 3]),
        (Bilinear, true, [5, 7], [3, 12]),
        // Each input has too many readers to write them out.
        (Bilinear, false, [1, 3], [20, 32]),
        (Bilinear, true, [1, 7], [4, 1]),
        (Bicubic, false, [5, 7], [8, 3]),
        (Bicubic, true, [2, 7], [21, 4]),
        // The first outputs lie before the first input.
        (Bicubic, false, [8, 5], [16, 20]),
    ] {
        let x = example.floats(&[2, 2, from[0], from[1]]);
        example.check(B::interpolate(x, to, options(mode, align_corners)));
    }
    for align_corners in [false, true] {
        let x = plain(example.distinct(&[2, 2, 5, 7], -2.0, 2.0));
        example.keep(Plain::interpolate(x, [8, 3], options(Lanczos3, align_corners)));
    }
    // A NaN reaches the same outputs as on the CPU, and the same inputs' gradients.
    let with_nans = |shape: &[usize]| {
        plain(example.among(shape, &[&[0.5; 20][..], &[-1.0; 20], &[f64::NAN]].concat()))
    };
    let [x, gradient] = [with_nans(&[4, 4, 5, 7]), with_nans(&[4, 4, 8, 3])];
    example.keep(Plain::interpolate(x.clone(), [8, 3], options(Bilinear, false)));
    example.keep(Plain::interpolate_backward(x, gradient, [8, 3], options(Bilinear, false)));
}

pub fn bilinear_upsampling(example: &Example, len: usize) {
    let x = example.floats(&[2, 8, 1, len]);
    example.check(B::interpolate(x, [4, 4 * len], options(Bilinear, false)));
}

pub fn resizings_that_the_cpu_lacks(example: &Example, is_for_cpu: bool) {
    let ([height, width], to) = ([5, 7], [8, 3]);
    let x = example.floats(&[2, 2, height, width]);
    example.check(if is_for_cpu {
        [(2, height, to[0]), (3, width, to[1])].into_iter().fold(x, |x, (axis, from, to)| {
            let centres = (0..to).map(|at| ((at as f64 + 0.5) * from as f64 / to as f64).floor());
            let centres = example.given_integers(&[to], DType::I32, &centres.collect::<Vec<_>>());
            B::float_select(x, axis, centres)
        })
    } else {
        B::interpolate(x, to, options(NearestExact, false))
    });

    // A resizing is linear, so its gradient is a product with the resized pictures of single pixels.
    let pixels = height * width;
    let is_own = (0..pixels * pixels).map(|at| f64::from(at % (pixels + 1) == 0));
    let singles = plain(example.given(&[1, pixels, height, width], &is_own.collect::<Vec<_>>()));
    let x = plain(example.distinct(&[2, 2, height, width], -2.0, 2.0));
    for (align_corners, to) in [(false, to), (true, to), (false, [15, 14])] {
        let gradient = plain(example.distinct(&[2, 2, to[0], to[1]], -2.0, 2.0));
        let options = options(Lanczos3, align_corners);
        example.keep(if is_for_cpu {
            let matrix = Plain::interpolate(singles.clone(), to, options);
            let matrix = Plain::float_reshape(matrix, [pixels, to[0] * to[1]].into());
            let rows = Plain::float_reshape(gradient, [4, to[0] * to[1]].into());
            let product = Plain::float_matmul(rows, Plain::float_transpose(matrix));
            Plain::float_reshape(product, x.shape())
        } else {
            Plain::interpolate_backward(x.clone(), gradient, to, options)
        });
    }
}

/// The inputs have ties, infinities and NaNs.
pub fn max_pools(example: &Example) {
    for (kernel, stride, padding, dilation, ceil_mode) in [
        ([3, 2], [2, 3], [1, 0], [1, 1], true),
        ([2, 3], [1, 2], [1, 1], [3, 2], false),
        // Some windows hold only padding.
        ([2, 1], [2, 2], [3, 1], [1, 1], true),
        // These go one axis at a time.
        ([9, 7], [1, 1], [4, 3], [1, 1], false),
        ([3, 19], [2, 1], [1, 9], [4, 1], true),
    ] {
        // With fewer NaNs, the large windows have ties too.
        let choices = [&[0.5, 2.0, -1.0, f64::NEG_INFINITY].repeat(40)[..], &[f64::NAN]].concat();
        let shape = [2, 3, 11, 12];
        let is_small = kernel[0] * kernel[1] < 9;
        let x = if is_small { example.awkward(&shape) } else { example.among(&shape, &choices) };
        let x = example.tracked(x);
        let int = IntDType::I32;
        let pooled =
            B::max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil_mode, int);
        example.keep(pooled.indices);
        example.check(pooled.output);
    }
    example.check(B::max_pool1d(example.floats(&[2, 3, 90]), 60, 1, 7, 1, false));
    let x = example.distinct(&[2, 3, 11, 12], -2.0, 2.0);
    example.keep(Plain::max_pool2d(B::inner(x), [3, 3], [2, 2], [0, 1], [1, 1], true));
    example.keep(Plain::max_pool1d(plain(example.awkward(&[2, 3, 12])), 3, 2, 0, 2, true));
}

pub fn average_pools(example: &Example) {
    for (kernel, stride, padding, counts_padding, ceil_mode) in [
        ([3, 2], [2, 3], [1, 1], false, false),
        ([3, 4], [3, 3], [1, 0], true, true),
        ([2, 3], [2, 2], [3, 0], false, true),
        // These go one axis at a time.
        ([9, 7], [1, 1], [4, 3], true, false),
        ([3, 19], [2, 1], [1, 9], false, true),
        ([8, 8], [3, 5], [0, 2], true, true),
    ] {
        let x = example.floats(&[2, 3, 11, 12]);
        example.check(B::avg_pool2d(x, kernel, stride, padding, counts_padding, ceil_mode));
    }
    example.check(B::avg_pool1d(example.floats(&[2, 3, 200]), 120, 2, 7, false, true));
}

pub fn adaptive_pools(example: &Example) {
    example.check(B::adaptive_avg_pool1d(example.floats(&[2, 3, 100]), 3));
    example.check(B::adaptive_avg_pool2d(example.floats(&[2, 3, 11, 12]), [6, 4]));
    example.check(B::adaptive_avg_pool2d(example.floats(&[2, 3, 4, 6]), [2, 1]));
    example.check(B::adaptive_avg_pool3d(example.floats(&[2, 2, 3, 7, 5]), [7, 3, 5]));
}
