//! Each tuned operation against its plain twin, which runs on the CPU.

use burn::tensor::{Device, FloatDType, Shape, Tensor};
use nilas_core::Seed;
use nilas_kernels::device::{AdamWRates, AdamWStep, Layout, Moments, adamw};
use nilas_kernels::{AnyTensor, ConvGeometry, Pass, Value, backward, gpu, plain};
use nilas_tests::{Need, Place, Result, Suite, assert_fails, program, sanitized};
use proptest::prelude::*;

use crate::support::{FLOATS, assert_close, device, properties, rounding, values};

pub fn register(suite: &mut Suite) {
    suite.also_sanitized(|suite| {
        suite.on_each_device(convolutions_match_their_twin);
        suite.on_each_device(wide_convolutions_with_a_residual_match_their_twin);
        suite.on_each_device(upsampled_convolutions_match_their_twin);
        suite.on_each_device(norms_match_their_twin);
        suite.on_each_device(attention_matches_its_twin);
        suite.on_each_device(rearrangements_and_dropout_match_their_twin);
        suite.on_each_device(adamw_matches_its_twin);
        suite.test_with(&[Need::Gpu], untimed_convolutions_match_the_cpu_for_every_tiling);
        suite.test_with(&[Need::Gpu], convolutions_of_one_sample_match_the_cpu_in_pieces);
    });
    suite.test_with(&[Need::Gpu], a_tensor_above_2_to_the_31_is_refused);
    suite.program(convolutions_on_a_gpu);
    suite.test_with(&[Need::Gpu, Need::Sanitizer], uneven_padding_needs_no_engine_of_its_own);
    suite.test(mistakes_in_a_pass_are_errors);
    suite.test(a_v100_refuses_bf16);
}

/// Records a computation of an input and some weights.
type Recipe<'a> = &'a dyn for<'p> Fn(Value<'p>, &[Tensor<5>]) -> Value<'p>;

/// The output, then the gradient of the input and of each weight.
fn evaluate(
    device: &Device,
    dtype: FloatDType,
    shapes: &[[usize; 5]],
    recipe: Recipe,
) -> Result<Vec<Vec<f32>>> {
    let mut rng = Seed(1).rng();
    let leaves: Vec<_> =
        shapes.iter().map(|&dims| rng.normal_tensor(dims, device).require_grad()).collect();
    let pass = Pass::new(dtype);
    let [output] = pass.run([recipe(pass.input(leaves[0].clone()), &leaves[1..])])?;
    assert_eq!(output.dtype(), dtype.into());
    let probe = rng.normal_tensor(output.dims(), device);
    let gradients = backward(&(output.clone().cast(FloatDType::F32) * probe).sum())?;
    let of_leaves = leaves.iter().map(|leaf| values(leaf.grad(&gradients).expect("a gradient")));
    Ok([values(output)].into_iter().chain(of_leaves).collect())
}

fn compare(place: Place, shapes: &[[usize; 5]], recipe: Recipe) -> Result<()> {
    for dtype in FLOATS {
        let tuned = evaluate(&device(place)?, dtype, shapes, recipe)?;
        let twin = plain(|| evaluate(&device(Place::Cpu)?, dtype, shapes, recipe))?;
        for (index, (tuned, twin)) in tuned.iter().zip(&twin).enumerate() {
            let what = format!("result {index} in {dtype:?} for {shapes:?}");
            assert_close(&what, tuned, twin, 4.0 * rounding(place, dtype));
        }
    }
    Ok(())
}

fn flat(tensor: &Tensor<5>) -> Tensor<1> {
    tensor.clone().flatten(0, 4)
}

fn convolutions_match_their_twin(place: Place) -> Result<()> {
    // Size, kernel, stride, and the padding at both ends.
    let axis = |most: usize| {
        (1..=3usize).prop_flat_map(move |kernel| {
            (kernel..=most, Just(kernel), 1..=2usize, 0..kernel, 0..kernel)
        })
    };
    let cases = ([axis(5), axis(9), axis(19)], 1..=2usize, 1..=19usize, 1..=35usize);
    Ok(properties(24).run(&cases, |(axes, batch, inputs, outputs)| {
        let geometry =
            ConvGeometry::new(axes.map(|axis| axis.2), axes.map(|axis| (axis.3, axis.4)));
        let shapes = [
            [batch, axes[0].0, axes[1].0, axes[2].0, inputs],
            [outputs, inputs, axes[0].1, axes[1].1, axes[2].1],
            [1, 1, 1, 1, outputs],
        ];
        compare(place, &shapes, &|x, weights| {
            x.conv(weights[0].clone(), Some(flat(&weights[1])), geometry)
        })
        .map_err(|error| TestCaseError::fail(error.to_string()))
    })?)
}

fn convolutions_on_a_gpu() -> Result<()> {
    let geometry = ConvGeometry::new([1, 2, 1], [(2, 0), (0, 1), (1, 2)]);
    for channels in [5, 16] {
        let shapes = [[2, 3, 6, 7, channels], [8, channels, 3, 3, 3]];
        compare(Place::Gpu, &shapes, &|x, weights| x.conv(weights[0].clone(), None, geometry))?;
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

fn wide_convolutions_with_a_residual_match_their_twin(place: Place) -> Result<()> {
    for (frames, rows, columns, channels) in
        [(3, 7, 11, 32), (1, 10, 8, 96), (5, 4, 6, 64), (2, 3, 5, 17)]
    {
        let shapes = [
            [2, frames, rows, columns, channels],
            [channels, channels, 3, 3, 3],
            [1, 1, 1, 1, channels],
        ];
        compare(place, &shapes, &|x, weights| {
            x.conv(weights[0].clone() * 0.05, Some(flat(&weights[1])), ConvGeometry::causal([3; 3]))
                + x
        })?;
    }
    Ok(())
}

fn upsampled_convolutions_match_their_twin(place: Place) -> Result<()> {
    let planar = ConvGeometry::causal([1, 3, 3]);
    for (dims @ [.., inputs], outputs) in
        [([2, 3, 5, 7, 64], 32), ([1, 1, 1, 1, 3], 5), ([1, 2, 9, 2, 12], 19)]
    {
        let shapes = [dims, [outputs, inputs, 1, 3, 3], [1, 1, 1, 1, outputs]];
        compare(place, &shapes, &|x, weights| {
            x.upsample().conv(weights[0].clone(), Some(flat(&weights[1])), planar)
        })?;
        // The large tensor has a second reader, whose geometry keeps it out of the pair.
        compare(place, &shapes[..2], &|x, weights| {
            let large = x.upsample();
            let shifted = ConvGeometry::new([1; 3], [(0, 0), (2, 0), (1, 1)]);
            large.conv(weights[0].clone(), None, planar)
                + large.conv(weights[0].clone(), None, shifted)
        })?;
    }
    Ok(())
}

/// Without timing, a Hopper GPU takes our own kernels. The CPU engine stands in for the slow twin.
fn untimed_convolutions_match_the_cpu_for_every_tiling() -> Result<()> {
    let mut tuning = nilas_kernels::Tuning::default();
    tuning.benchmark = false;
    tuning.install();
    convolutions_match_the_cpu(&[
        ([2, 3, 37, 19, 96], 96, (3, (2, 0)), FloatDType::F16),
        ([1, 4, 32, 24, 40], 192, (3, (1, 1)), FloatDType::BF16),
        ([1, 1, 17, 33, 128], 384, (3, (2, 0)), FloatDType::F16),
        ([3, 2, 9, 5, 64], 24, (1, (0, 0)), FloatDType::F16),
        ([1, 5, 70, 41, 6], 3, (2, (0, 0)), FloatDType::BF16),
    ])
}

/// Our own kernels take no `f32`, so the pieces are tried, and wrong ones would be an error.
fn convolutions_of_one_sample_match_the_cpu_in_pieces() -> Result<()> {
    convolutions_match_the_cpu(&[
        ([1, 5, 12, 10, 16], 24, (3, (2, 0)), FloatDType::F32),
        ([1, 3, 8, 6, 8], 8, (3, (1, 1)), FloatDType::F32),
    ])
}

/// The input, the output's channels, the kernel's frames with their padding, and the type.
type Convolution = ([usize; 5], usize, (usize, (usize, usize)), FloatDType);

fn convolutions_match_the_cpu(cases: &[Convolution]) -> Result<()> {
    for &(dims @ [.., inputs], outputs, (depth, padding), dtype) in cases {
        let geometry = ConvGeometry::new([1; 3], [padding, (1, 1), (1, 1)]);
        let frames = dims[1] + padding.0 + padding.1 + 1 - depth;
        let residual = [dims[0], frames, dims[2], dims[3], outputs];
        let shapes = [dims, [outputs, inputs, depth, 3, 3], [1, 1, 1, 1, outputs], residual];
        let recipe: Recipe = &|x, weights| {
            x.conv(weights[0].clone() * 0.05, Some(flat(&weights[1])), geometry)
                + x.pass().input(weights[2].clone())
        };
        let [tuned, expected] =
            [Place::Gpu, Place::Cpu].map(|place| evaluate(&device(place)?, dtype, &shapes, recipe));
        for (index, (tuned, expected)) in tuned?.iter().zip(&expected?).enumerate() {
            assert_close(
                &format!("result {index} for {shapes:?}"),
                tuned,
                expected,
                rounding(Place::Gpu, dtype),
            );
        }
    }
    Ok(())
}

fn a_tensor_above_2_to_the_31_is_refused() -> Result<()> {
    let pass = Pass::new(FloatDType::F16);
    let small = pass.input(Tensor::zeros([1, 1, 8, 8, 8], &device(Place::Gpu)?));
    assert_fails(
        pass.run([(0..11).fold(small, |x, _| x.upsample())]),
        &["2147483648 elements", "smaller"],
    );
    Ok(())
}

fn norms_match_their_twin(place: Place) -> Result<()> {
    for channels in [2, 3, 8, 20, 37, 96, 384] {
        let shapes = [[2, 3, 5, 7, channels], [1, 1, 1, 1, channels]];
        compare(place, &shapes, &|x, weights| x.norm(weights[0].clone()))?;
        compare(place, &shapes, &|x, weights| x.norm_silu(weights[0].clone()) + x)?;
    }
    Ok(())
}

fn attention_matches_its_twin(place: Place) -> Result<()> {
    for shape in [[2, 3, 3, 5, 3 * 7], [1, 2, 8, 8, 3 * 32], [1, 1, 19, 15, 3 * 16]] {
        compare(place, &[shape], &|x, _| x.attention())?;
    }
    Ok(())
}

fn rearrangements_and_dropout_match_their_twin(place: Place) -> Result<()> {
    for channels in [5, 16] {
        let shapes = [[2, 3, 5, 7, channels]];
        compare(place, &shapes, &|x, _| x.upsample())?;
        compare(place, &shapes, &|x, _| x.permute([0, 4, 1, 2, 3]).narrow(1, 1, 3))?;
        compare(place, &shapes, &|x, _| {
            x.narrow(1, 1, 2).concat(x, 1).reshape([1, 10, 7, 5, channels])
        })?;
        compare(place, &shapes, &|x, _| x.dropout(0.3, 9) + x)?;
    }
    Ok(())
}

/// The weights and moments after three updates, of which the second has an infinite gradient.
fn three_updates(device: &Device) -> Result<Vec<f32>> {
    // More parts than one launch takes, and some of several blocks.
    let lens: Vec<_> = (0..70).map(|index| 1 + index * index * 3).collect();
    let layout = Layout::new(lens.iter().map(|&len| Shape::from([len])));
    let mut rng = Seed(2).rng();
    let mut draw = |gain: f32| {
        lens.iter()
            .map(|&len| AnyTensor::from(rng.normal_tensor([len], device) * gain))
            .collect::<Vec<_>>()
    };
    let mut weights = draw(1.0);
    let mut norms = Vec::new();
    let mut moments = Moments { first: layout.zeros(device), second: layout.zeros(device) };
    for (number, gain) in [(1, 8.0), (2, f32::INFINITY), (2, 0.1)] {
        let gradient =
            layout.accumulate(None, draw(gain).into_iter().map(Some).collect(), 2.0, device)?;
        let some =
            draw(1.0).into_iter().enumerate().map(|(index, part)| (index % 2 == 0).then_some(part));
        let gradient = layout.accumulate(Some(gradient), some.collect(), 3.0, device)?;
        let rates = AdamWRates::new(0.1, (0.9, 0.99), 1e-8, 0.05, number);
        let mut step =
            AdamWStep::new((0..lens.len()).map(|index| (index != 5).then_some(rates)).collect());
        step.unscale = 0.25;
        step.max_norm = 500.0;
        let update = adamw(&layout, weights, gradient, moments, &step)?;
        weights = update.weights;
        moments = update.moments;
        norms.push(update.squared_norms.wait()?[lens.len()].is_finite());
    }
    assert_eq!(norms, [true, false, true]);
    let state = [layout.split(moments.first)?, layout.split(moments.second)?, weights].concat();
    Ok(state.into_iter().flat_map(values).collect())
}

fn adamw_matches_its_twin(place: Place) -> Result<()> {
    let twin = plain(|| three_updates(&Device::flex()))?;
    assert_close("the state", &three_updates(&device(place)?.without_autodiff())?, &twin, 1e-5);
    Ok(())
}

fn mistakes_in_a_pass_are_errors() -> Result<()> {
    let attempt = |recipe: Recipe| {
        evaluate(
            &Device::flex().autodiff(),
            FloatDType::F32,
            &[[1, 2, 2, 2, 4], [3, 5, 1, 1, 1]],
            recipe,
        )
    };
    let pointwise = ConvGeometry::causal([1; 3]);
    assert_fails(
        attempt(&|x, weights| x.conv(weights[0].clone(), None, pointwise)),
        &["5 channels", "4"],
    );
    assert_fails(attempt(&|x, weights| x.norm(weights[0].clone())), &["gamma", "15", "4"]);
    assert_fails(attempt(&|x, _| x.narrow(1, 1, 2)), &["axis 1"]);
    assert_fails(attempt(&|x, _| x + x.upsample()), &["can't add"]);
    assert_fails(attempt(&|x, _| x.attention()), &["three"]);
    Ok(())
}

fn a_v100_refuses_bf16() -> Result<()> {
    let v100 = gpu::Description::new("Tesla V100", (7, 0));
    assert_fails(v100.require(FloatDType::BF16), &["V100", "bf16", "16-mixed"]);
    Ok(v100.require(FloatDType::F16)?)
}
