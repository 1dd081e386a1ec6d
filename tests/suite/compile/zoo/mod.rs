//! The benchmark's models, in their small sizes, against the CPU and against PyTorch's rounding.

#[path = "../../../bench/zoo/encoder.rs"]
mod encoder;
#[path = "../../../bench/zoo/gpt.rs"]
mod gpt;
#[path = "../../../bench/zoo/layers.rs"]
mod layers;
#[path = "../../../bench/zoo/resnet.rs"]
mod resnet;
#[path = "../../../bench/zoo/task.rs"]
mod task;
#[path = "../../../bench/zoo/unet.rs"]
mod unet;

use burn::prelude::*;
use nilas_core::{Seed, Weights, gpu};
use nilas_precision::{PrecisionMode, cast};
use nilas_tests::{Need, Result, Suite};

use super::layers::{errors, gradients, without_tf32};
use crate::support::relative_error;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], gpt_is_exact_in_f32_and_rounds_no_more_than_pytorch);
    suite.test_with(&[Need::Gpu], so_is_the_encoder);
    suite.test_with(&[Need::Gpu], so_is_resnet);
    suite.test_with(&[Need::Gpu], so_is_the_unet);
}

const SEEDS: u64 = 4;

/// `pytorchs` errors of the whole gradient, in `f16` and in `bf16`, are from `peers/measure_zoo_rounding.py`.
fn check<M: Module>(
    new: impl Fn(&Device) -> M,
    loss: impl Fn(&M, Seed, &Device) -> Tensor<1>,
    pytorchs: [f64; 2],
) -> Result<()> {
    let cpu = Device::flex().autodiff();
    let device = gpu::open(0)?.autodiff();
    without_tf32();
    let mut ours = [0.0; 2];
    let mut worst = 0.0f64;
    for seed in 0..SEEDS {
        cpu.seed(seed);
        let model = new(&cpu);
        Weights::of(&model);
        let at = |mode, device: &Device| {
            gradients(&model, mode, device, |model| loss(model, Seed(seed), device))
        };
        let exact = at(PrecisionMode::F32, &device)?;
        let errors = errors(&exact, &at(PrecisionMode::F32, &cpu)?);
        println!("in f32: {:.2e}", errors.iter().copied().fold(0.0, f64::max));
        worst = errors.into_iter().fold(worst, |a, b| if b <= a { a } else { b });
        let whole = |all: &[Vec<f64>]| {
            all[1..].iter().flatten().map(|&value| value as f32).collect::<Vec<_>>()
        };
        for (sum, mode) in ours.iter_mut().zip([PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed])
        {
            *sum += relative_error(&whole(&at(mode, &device)?), &whole(&exact)) / SEEDS as f64;
        }
    }
    println!("in half precision: {ours:.5?}");
    assert!(worst <= 1e-4, "{worst:e} in f32");
    assert!(
        ours[0] <= pytorchs[0] && ours[1] <= pytorchs[1],
        "{ours:?} against PyTorch's {pytorchs:?}"
    );
    Ok(())
}

fn tokens(seed: Seed, device: &Device) -> task::Tokens {
    let mut rng = seed.rng();
    let mut draw = || {
        Tensor::from_data(
            TensorData::new((0..1024).map(|_| rng.below(2048) as i32).collect(), [8, 128]),
            device,
        )
    };
    (draw(), draw())
}

fn pictures(dims: [usize; 4], seed: Seed, device: &Device) -> task::Pictures {
    (cast(seed.rng().normal_tensor(dims, device)), Tensor::arange(0..dims[0] as i64, device))
}

fn gpt_is_exact_in_f32_and_rounds_no_more_than_pytorch() -> Result<()> {
    check(
        |at| gpt::Gpt::new([2048, 128, 128, 4], at),
        |model, seed, at| model.loss(tokens(seed, at)),
        [0.0, 0.0],
    )
}

fn so_is_the_encoder() -> Result<()> {
    check(
        |at| encoder::Encoder::new([2048, 128, 4, 4], 0.0, at),
        |model, seed, at| model.loss(tokens(seed, at)),
        [0.0, 0.0],
    )
}

fn so_is_resnet() -> Result<()> {
    check(
        |at| resnet::ResNet::new(32, [1; 4], at),
        |model, seed, at| model.loss(pictures([16, 3, 96, 96], seed, at)),
        [0.0, 0.0],
    )
}

fn so_is_the_unet() -> Result<()> {
    const DIMS: [usize; 4] = [4, 4, 32, 32];
    let loss = |model: &unet::Unet, seed: Seed, at: &Device| {
        model.denoising_loss(
            pictures(DIMS, seed, at),
            seed.derive("noise", 0).rng().normal_tensor(DIMS, at),
        )
    };
    check(|at| unet::Unet::new(32, at), loss, [0.0, 0.0])
}
