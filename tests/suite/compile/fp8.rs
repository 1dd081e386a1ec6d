//! Products in FP8 give what products of the rounded factors give.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;
use nilas_compile::graph::{Binary, Builder, Op};
use nilas_compile::plan::{Plan, Step};
use nilas_compile::{Fp8, Graph, Options};
use nilas_core::{Compile, Seed, Tuning, Weights, compile, gpu};
use nilas_precision::PrecisionMode;
use nilas_tests::{Need, Place, Result, Suite, assert_fails, program, run, sanitized};

use super::case::{data_of, numbers};
use super::emulator::emulate_plan;
use super::layers::{errors, gradients};
use crate::support::quiet;
use crate::toy::Toy;

pub fn register(suite: &mut Suite) {
    suite.test(a_layers_plan_multiplies_the_rounded_factors);
    suite.test(zeros_stay_zeros_and_an_infinity_reaches_every_result);
    suite.test(small_and_uneven_products_stay_in_bf16);
    suite.test(it_is_refused_where_it_cannot_run);
    suite.test_with(&[Need::Gpu], a_gpu_multiplies_the_rounded_factors);
    suite.test_with(&[Need::Gpu, Need::Sanitizer], its_kernels_are_clean_under_the_sanitizer);
    suite.test_with(&[Need::Gpu], a_step_without_a_large_product_warns);
    suite.program(a_gpu_multiplies_the_rounded_factors);
    suite.program(step_of_a_small_layer);
}

/// As the Open Compute Project's specification defines it.
pub fn fp8_value(format: Fp8, byte: u8) -> f64 {
    let (bits, bias, first_special) = match format {
        Fp8::E4M3 => (3, 7, 0x7f),
        Fp8::E5M2 => (2, 15, 0x7c),
    };
    let magnitude = i32::from(byte & 0x7f);
    if magnitude >= first_special {
        return f64::NAN;
    }
    let (exponent, fraction) = (magnitude >> bits, magnitude % (1 << bits));
    let steps = fraction + if exponent > 0 { 1 << bits } else { 0 };
    let size = f64::from(steps) * 2f64.powi(exponent.max(1) - bias - bits);
    if byte < 0x80 { size } else { -size }
}

/// Each value as the nearest of the format's, when the largest magnitudes agree.
fn rounded(values: &[f64], format: Fp8) -> Vec<f64> {
    let levels: Vec<_> =
        (0..0x80).map(|byte| fp8_value(format, byte)).filter(|level| level.is_finite()).collect();
    let largest = values.iter().fold(0.0, |most, value| value.abs().max(most));
    let step = largest as f32 / levels[levels.len() - 1] as f32;
    let nearest = |value: &f64| {
        let scaled = f64::from(value.abs() as f32 * step.recip());
        let above = levels.partition_point(|&level| level < scaled).clamp(1, levels.len() - 1);
        let lead = (levels[above] - scaled) - (scaled - levels[above - 1]);
        let is_lower = lead > 0.0 || (lead == 0.0 && above % 2 == 1);
        (levels[above - usize::from(is_lower)] * f64::from(step)).copysign(*value)
    };
    values.iter().map(nearest).collect()
}

/// The input, the weight, the bias and the output's gradient.
fn shapes([rows, from, to]: [usize; 3]) -> [[usize; 2]; 4] {
    [[rows, from], [from, to], [1, to], [rows, to]]
}

/// Values for those that `bf16` holds exactly. The gradient's are tiny, and of many sizes.
fn draw(lens: [usize; 3]) -> [TensorData; 4] {
    let mut rng = Seed(0).rng();
    std::array::from_fn(|place| {
        let shape = shapes(lens)[place];
        let value = |_| match place {
            3 => rng.normal() * 1e-7 * (2.0 * rng.normal()).exp(),
            _ => rng.normal(),
        };
        data_of((0..shape[0] * shape[1]).map(value).map(f64::from).collect(), &shape, DType::BF16)
    })
}

/// The output, the input's gradient and the weight's.
fn expected(operands: &[TensorData; 4]) -> Vec<Vec<f64>> {
    let device = Device::flex();
    let formats = [Some(Fp8::E4M3), Some(Fp8::E4M3), None, Some(Fp8::E5M2)];
    let [x, weight, bias, gradient] = std::array::from_fn(|place| {
        let values = numbers(&operands[place]);
        let values = formats[place].map_or(values.clone(), |format| rounded(&values, format));
        Tensor::<2>::from_data(data_of(values, operands[place].shape(), DType::F32), &device)
    });
    let results = [
        x.clone().matmul(weight.clone()) + bias,
        gradient.clone().matmul(weight.transpose()),
        x.transpose().matmul(gradient),
    ];
    results.map(|result| numbers(&result.into_data())).into()
}

/// To within the rounding of a result in `bf16`. Unrounded factors would be ten times as far off.
fn assert_near(found: &[Vec<f64>], expected: &[Vec<f64>]) {
    for (found, expected) in found.chunks(1).zip(expected.chunks(1)) {
        let error = errors(found, expected)[0];
        assert!(error < 1.0 / 256.0, "{error}");
    }
}

/// A linear layer and its backward pass.
pub fn layer(lens: [usize; 3]) -> Result<(Graph, Plan)> {
    let mut builder = Builder::default();
    let [x, weight, bias, gradient] = std::array::from_fn(|place| {
        builder.add(Op::Input(place), &[], &shapes(lens)[place], DType::BF16)
    });
    let x_t = builder.transpose(x);
    // For a batch of sequences, Burn gives the weight a leading axis before it transposes it.
    let batched = builder.reshape(weight, &[1, lens[1], lens[2]]);
    let batched_t = builder.swap(batched, 1, 2);
    let weight_t = builder.reshape(batched_t, &[lens[2], lens[1]]);
    let [product, for_x, for_weight] =
        [[x, weight], [gradient, weight_t], [x_t, gradient]].map(|[left, right]| {
            let shape = [builder.shape(left)[0], builder.shape(right)[1]];
            builder.add(Op::Matmul(DType::BF16), &[left, right], &shape, DType::BF16)
        });
    let output = builder.binary(Binary::Add, product, bias, DType::BF16);
    let graph =
        builder.finish(vec![(output, DType::BF16), (for_x, DType::BF16), (for_weight, DType::F32)]);
    let options = Options { least_fp8_len: Some(32), ..Options::default() };
    let plan = nilas_compile::compile(&graph, options)?;
    Ok((graph, plan))
}

fn emulated(lens: [usize; 3], operands: &[TensorData; 4]) -> Result<Vec<Vec<f64>>> {
    let (graph, plan) = layer(lens)?;
    Ok(emulate_plan(&graph, &plan, operands.to_vec(), &[])?.iter().map(numbers).collect())
}

fn count(plan: &Plan, label: &str) -> usize {
    plan.steps.iter().map(Step::label).filter(|own| own.starts_with(label)).count()
}

fn a_layers_plan_multiplies_the_rounded_factors() -> Result<()> {
    for lens in [[144, 48, 272], [32, 4112, 32]] {
        let operands = draw(lens);
        assert_near(&emulated(lens, &operands)?, &expected(&operands));
        let (_, plan) = layer(lens)?;
        assert_eq!([count(&plan, "quantize"), count(&plan, "FP8 matmul")], [3, 3]);
    }
    Ok(())
}

fn zeros_stay_zeros_and_an_infinity_reaches_every_result() -> Result<()> {
    let lens = [32; 3];
    let with_gradient = |first: f64| {
        let mut operands = draw(lens);
        let values = (0..32 * 32).map(|place| if place == 0 { first } else { 0.0 });
        operands[3] = data_of(values.collect(), &[32, 32], DType::BF16);
        Ok::<_, anyhow::Error>(emulated(lens, &operands)?[1..].concat())
    };
    assert!(with_gradient(0.0)?.iter().all(|&value| value == 0.0));
    for first in [f64::INFINITY, f64::NAN] {
        assert!(with_gradient(first)?.iter().all(|value| value.is_nan()));
    }
    Ok(())
}

fn small_and_uneven_products_stay_in_bf16() -> Result<()> {
    for lens in [[16, 32, 32], [32, 40, 32], [32, 32, 33]] {
        let (_, plan) = layer(lens)?;
        assert_eq!([count(&plan, "quantize"), count(&plan, "matmul")], [0, 3]);
    }
    Ok(())
}

fn it_is_refused_where_it_cannot_run() -> Result<()> {
    let mode = "transformer-engine".parse::<PrecisionMode>()?;
    assert_eq!(mode.to_string(), "fp8-mixed");
    let on_cpu = quiet::<Toy>(Place::Cpu, 1).precision(mode).compile(Compile::Auto);
    assert_fails(on_cpu.build(), &["fp8-mixed needs a GPU", "bf16-mixed"]);
    assert_fails(gpu::Description::new("A100", (8, 0)).require_fp8(), &["A100", "no FP8", "8.9"]);
    Ok(gpu::Description::new("L40", (8, 9)).require_fp8()?)
}

#[derive(Module, Debug)]
struct Layer {
    x: burn::module::Param<Tensor<2>>,
    linear: Linear,
}

/// As [`expected`], and then the bias's gradient.
fn on_gpu(operands: &[TensorData; 4]) -> Result<Vec<Vec<f64>>> {
    let device = gpu::open(0)?.autodiff();
    let mut tuning = Tuning::current();
    tuning.fp8 = true;
    tuning.install();
    let cpu = Device::flex().autodiff();
    let on = |place: usize, device| {
        Tensor::<2>::from_data(operands[place].clone(), (device, DType::F32))
    };
    let param = |place| burn::module::Param::from_tensor(on(place, &cpu));
    let mut linear = LinearConfig::new(1, 1).init(&cpu);
    linear.weight = param(1);
    linear.bias = Some(burn::module::Param::from_tensor(on(2, &cpu).flatten(0, 1)));
    let model = Layer { x: param(0), linear };
    Weights::of(&model);
    let gradient = on(3, &device);
    let output = std::cell::OnceCell::new();
    let mut found = gradients(&model, PrecisionMode::Fp8Mixed, &device, |model| {
        let y = model.linear.forward(model.x.val());
        (output.get_or_init(|| y).clone() * gradient.clone()).sum() / 256.0
    })?;
    assert!(compile::report(&device).fallbacks.is_empty());
    found[0] = numbers(&output.into_inner().expect("the step has run").into_data());
    Ok(found)
}

fn a_gpu_multiplies_the_rounded_factors() -> Result<()> {
    let operands = draw([528, 640, 4112]);
    match gpu::describe(0)?.require_fp8() {
        Ok(()) => assert_near(&on_gpu(&operands)?, &expected(&operands)),
        Err(_) => assert_fails(on_gpu(&operands), &["no FP8"]),
    }
    Ok(())
}

fn its_kernels_are_clean_under_the_sanitizer() -> Result<()> {
    sanitized(&program(a_gpu_multiplies_the_rounded_factors))
}

fn step_of_a_small_layer() -> Result<()> {
    on_gpu(&draw([32; 3])).map(drop)
}

fn a_step_without_a_large_product_warns() -> Result<()> {
    let stderr = run(&mut program(step_of_a_small_layer))?.stderr;
    let has_fp8 = gpu::describe(0)?.require_fp8().is_ok();
    assert!(
        stderr.contains(if has_fp8 { "nothing in the first step" } else { "no FP8" }),
        "{stderr}"
    );
    Ok(())
}
