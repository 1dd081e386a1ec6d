//! The GPU's kernels for the layers of a 3-D model, in a compiled step, against the CPU's.
//! `drop_in.rs` compares the CPU's with Burn.

use burn::tensor::module::interpolate;
use burn::tensor::ops::{ConvOptions, InterpolateMode, InterpolateOptions};
use burn::tensor::{Device, FloatDType, Tensor};
use nilas_core::Seed;
use nilas_kernels::{autocast, backward, compile, gpu};
use nilas_precision::nn;
use nilas_tests::{Need, Place, Result, Suite, assert_fails, program, sanitized};
use proptest::prelude::*;

use crate::support::{FLOATS, assert_close, device, properties, rounding, values};

pub fn register(suite: &mut Suite) {
    suite.also_sanitized(|suite| {
        suite.test_with(&[Need::Gpu], convolutions_match_the_cpu);
        suite.test_with(&[Need::Gpu], wide_convolutions_with_a_residual_match_the_cpu);
        suite.test_with(&[Need::Gpu], upsampled_convolutions_match_the_cpu);
        suite.test_with(&[Need::Gpu], norms_over_channels_match_the_cpu);
        suite.test_with(&[Need::Gpu], untimed_convolutions_match_the_cpu_for_every_tiling);
        suite.test_with(&[Need::Gpu], convolutions_of_one_sample_match_the_cpu_in_pieces);
    });
    suite.program(convolutions_on_a_gpu);
    suite.test_with(&[Need::Gpu, Need::Sanitizer], uneven_padding_needs_no_engine_of_its_own);
    suite.test(a_v100_refuses_bf16);
}

/// A function of an input and some weights.
type Recipe<'a> = &'a dyn Fn(Tensor<5>, &[Tensor<5>]) -> Tensor<5>;

/// The output, then the gradient of the input and of each weight. `dtype` holds the random values
/// exactly, so that the CPU, which computes in `f32`, has the same factors as the GPU.
fn evaluate(
    place: Place,
    dtype: FloatDType,
    shapes: &[[usize; 5]],
    recipe: Recipe,
) -> Result<Vec<Vec<f32>>> {
    let device = device(place)?;
    let mut rng = Seed(1).rng();
    let mut draw = |dims| {
        let rounded = rng.normal_tensor(dims, &Device::flex()).cast(dtype).cast(FloatDType::F32);
        Tensor::<5>::from_data(rounded.into_data(), &device)
    };
    let leaves: Vec<_> = shapes.iter().map(|&dims| draw(dims).require_grad()).collect();
    let (output, gradients) = compile::step(&device, || {
        let output = autocast(dtype, || recipe(leaves[0].clone(), &leaves[1..]));
        let gradients = backward(&(output.clone() * draw(output.dims())).sum());
        (output.detach(), gradients)
    })?;
    let gradients = gradients?;
    let of_leaves = leaves.iter().map(|leaf| values(leaf.grad(&gradients).expect("a gradient")));
    Ok([values(output)].into_iter().chain(of_leaves).collect())
}

/// The GPU's results may be off by this many `roundings`.
fn compare_in(
    dtype: FloatDType,
    roundings: f64,
    shapes: &[[usize; 5]],
    recipe: Recipe,
) -> Result<()> {
    let found = evaluate(Place::Gpu, dtype, shapes, recipe)?;
    let expected = evaluate(Place::Cpu, dtype, shapes, recipe)?;
    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let what = format!("result {index} in {dtype:?} for {shapes:?}");
        assert_close(&what, found, expected, roundings * rounding(Place::Gpu, dtype));
    }
    Ok(())
}

fn compare(shapes: &[[usize; 5]], recipe: Recipe) -> Result<()> {
    FLOATS.into_iter().try_for_each(|dtype| compare_in(dtype, 4.0, shapes, recipe))
}

fn flat(tensor: &Tensor<5>) -> Tensor<1> {
    tensor.clone().flatten(0, 4)
}

/// `weights` has the filter, and may have a bias after it.
fn conv(
    x: Tensor<5>,
    weights: &[Tensor<5>],
    stride: [usize; 3],
    padding: [(usize, usize); 3],
) -> Tensor<5> {
    let options = ConvOptions::new_with_padding(stride, padding, [1; 3], 1);
    // A power of two keeps the filter exact.
    nn::conv3d(x, weights[0].clone() / 16.0, weights.get(1).map(flat), options)
}

fn convolutions_match_the_cpu() -> Result<()> {
    // Size, kernel, stride, and the padding at both ends.
    let axis = |most: usize| {
        (1..=3usize).prop_flat_map(move |kernel| {
            (kernel..=most, Just(kernel), 1..=2usize, 0..kernel, 0..kernel)
        })
    };
    let cases = ([axis(5), axis(9), axis(19)], 1..=2usize, 1..=19usize, 1..=35usize);
    Ok(properties(24).run(&cases, |(axes, batch, inputs, outputs)| {
        let shapes = [
            [batch, inputs, axes[0].0, axes[1].0, axes[2].0],
            [outputs, inputs, axes[0].1, axes[1].1, axes[2].1],
            [1, 1, 1, 1, outputs],
        ];
        compare(&shapes, &|x, weights| {
            conv(x, weights, axes.map(|axis| axis.2), axes.map(|axis| (axis.3, axis.4)))
        })
        .map_err(|error| TestCaseError::fail(error.to_string()))
    })?)
}

fn convolutions_on_a_gpu() -> Result<()> {
    for channels in [5, 16] {
        let shapes = [[2, channels, 3, 6, 7], [8, channels, 3, 3, 3]];
        compare(&shapes, &|x, weights| conv(x, weights, [1, 2, 1], [(2, 0), (0, 1), (1, 2)]))?;
    }
    Ok(())
}

fn uneven_padding_needs_no_engine_of_its_own() -> Result<()> {
    // The second run takes its choices from the cache.
    let mut command = program(convolutions_on_a_gpu);
    command.env("NILAS_IMITATE", "no-uneven-padding").env("NILAS_CACHE", "cache");
    nilas_tests::run(&mut command)?.succeeded();
    sanitized(&command)
}

fn wide_convolutions_with_a_residual_match_the_cpu() -> Result<()> {
    for (channels, frames, rows, columns) in
        [(32, 3, 7, 11), (96, 1, 10, 8), (64, 5, 4, 6), (17, 2, 3, 5)]
    {
        let shapes = [
            [2, channels, frames, rows, columns],
            [channels, channels, 3, 3, 3],
            [1, 1, 1, 1, channels],
        ];
        compare(&shapes, &|x, weights| {
            conv(x.clone(), weights, [1; 3], [(2, 0), (1, 1), (1, 1)]) + x
        })?;
    }
    Ok(())
}

fn upsample(x: Tensor<5>) -> Tensor<5> {
    let [batch, channels, frames, rows, columns] = x.dims();
    let options = InterpolateOptions::new(InterpolateMode::Nearest).with_scale_factor([2.0; 2]);
    interpolate(x.flatten(0, 1), options).reshape([batch, channels, frames, 2 * rows, 2 * columns])
}

fn upsampled_convolutions_match_the_cpu() -> Result<()> {
    let centred = [(0, 0), (1, 1), (1, 1)];
    for (dims @ [_, inputs, ..], outputs) in
        [([2, 64, 3, 5, 7], 32), ([1, 3, 1, 1, 1], 5), ([1, 12, 2, 9, 2], 19)]
    {
        let shapes = [dims, [outputs, inputs, 1, 3, 3], [1, 1, 1, 1, outputs]];
        compare(&shapes, &|x, weights| conv(upsample(x), weights, [1; 3], centred))?;
        // The large tensor has a second reader, with other padding.
        compare(&shapes[..2], &|x, weights| {
            let large = upsample(x);
            conv(large.clone(), weights, [1; 3], centred)
                + conv(large, weights, [1; 3], [(0, 0), (2, 0), (1, 1)])
        })?;
    }
    Ok(())
}

/// Without timing, a Hopper GPU takes our own kernels.
fn untimed_convolutions_match_the_cpu_for_every_tiling() -> Result<()> {
    let mut tuning = nilas_kernels::Tuning::default();
    tuning.benchmark = false;
    tuning.install();
    compare_with_bias_and_residual(&[
        ([2, 96, 3, 37, 19], 96, (3, (2, 0)), FloatDType::F16),
        ([1, 40, 4, 32, 24], 192, (3, (1, 1)), FloatDType::BF16),
        ([1, 128, 1, 17, 33], 384, (3, (2, 0)), FloatDType::F16),
        ([3, 64, 2, 9, 5], 24, (1, (0, 0)), FloatDType::F16),
        ([1, 6, 5, 70, 41], 3, (2, (0, 0)), FloatDType::BF16),
    ])
}

/// Our own kernels take no `f32`, so the pieces are tried, and wrong ones would be an error.
fn convolutions_of_one_sample_match_the_cpu_in_pieces() -> Result<()> {
    compare_with_bias_and_residual(&[
        ([1, 16, 5, 12, 10], 24, (3, (2, 0)), FloatDType::F32),
        ([1, 8, 3, 8, 6], 8, (3, (1, 1)), FloatDType::F32),
    ])
}

/// The input, the output's channels, the kernel's frames with their padding, and the type.
type Convolution = ([usize; 5], usize, (usize, (usize, usize)), FloatDType);

fn compare_with_bias_and_residual(cases: &[Convolution]) -> Result<()> {
    for &(dims @ [batch, inputs, frames, rows, columns], outputs, (depth, padding), dtype) in cases
    {
        let residual = [batch, outputs, frames + padding.0 + padding.1 + 1 - depth, rows, columns];
        let shapes = [dims, [outputs, inputs, depth, 3, 3], [1, 1, 1, 1, outputs], residual];
        compare_in(dtype, 1.0, &shapes, &|x, weights| {
            conv(x, weights, [1; 3], [padding, (1, 1), (1, 1)]) + weights[2].clone()
        })?;
    }
    Ok(())
}

fn norms_over_channels_match_the_cpu() -> Result<()> {
    for channels in [2, 3, 8, 20, 37, 96, 384] {
        let shapes = [[2, channels, 3, 5, 7], [1, 1, 1, 1, channels]];
        compare(&shapes, &|x, weights| {
            nn::silu(nn::rms_norm(x.clone(), flat(&weights[0]), 1, 1e-24)) + x
        })?;
    }
    Ok(())
}

fn a_v100_refuses_bf16() -> Result<()> {
    let v100 = gpu::Description::new("Tesla V100", (7, 0));
    assert_fails(v100.require(FloatDType::BF16), &["V100", "bf16", "16-mixed"]);
    Ok(v100.require(FloatDType::F16)?)
}
