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

type Loss<'a, M> = &'a dyn Fn(&M, Seed, &Device) -> Tensor<1>;

fn gradients_of<M: Module>(
    (new, loss): (fn(&Device) -> M, Loss<M>),
    seed: u64,
    mode: PrecisionMode,
    device: &Device,
) -> Result<Vec<Vec<f64>>> {
    let cpu = Device::flex().autodiff();
    cpu.seed(seed);
    let model = new(&cpu);
    Weights::of(&model);
    gradients(&model, mode, device, |model| loss(model, Seed(seed), device))
}

/// For each seed, how far the worst tensor is from the CPU's in `f32`.
fn errors_in_f32<M: Module>(new: fn(&Device) -> M, loss: Loss<M>) -> Result<Vec<f64>> {
    let devices = [gpu::open(0)?.autodiff(), Device::flex().autodiff()];
    without_tf32();
    let worst = |seed| {
        let [found, expected] = devices
            .each_ref()
            .map(|device| gradients_of((new, loss), seed, PrecisionMode::F32, device));
        Ok(errors(&found?, &expected?)
            .into_iter()
            .map(f64::abs)
            .max_by(f64::total_cmp)
            .unwrap_or(f64::NAN))
    };
    (0..SEEDS).map(worst).collect::<Result<_>>().inspect(|errors| println!("in f32: {errors:?}"))
}

/// `pytorchs` errors of the whole gradient, in `f16` and in `bf16`, are from `peers/measure_zoo_rounding.py`.
fn assert_rounds_no_more<M: Module>(
    new: fn(&Device) -> M,
    loss: Loss<M>,
    pytorchs: [f64; 2],
) -> Result<()> {
    let device = gpu::open(0)?.autodiff();
    let mut ours = [0.0; 2];
    for seed in 0..SEEDS {
        let whole = |mode| -> Result<Vec<f32>> {
            let all = gradients_of((new, loss), seed, mode, &device)?;
            Ok(all[1..].iter().flatten().map(|&value| value as f32).collect())
        };
        let exact = whole(PrecisionMode::F32)?;
        for (sum, mode) in ours.iter_mut().zip([PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed])
        {
            *sum += relative_error(&whole(mode)?, &exact) / SEEDS as f64;
        }
    }
    println!("in half precision: {ours:.6?}");
    assert!(
        ours[0] <= pytorchs[0] && ours[1] <= pytorchs[1],
        "{ours:?} against PyTorch's {pytorchs:?}"
    );
    Ok(())
}

fn check<M: Module>(new: fn(&Device) -> M, loss: Loss<M>, pytorchs: [f64; 2]) -> Result<()> {
    assert!(errors_in_f32(new, loss)?.iter().all(|&error| error <= 1e-4));
    assert_rounds_no_more(new, loss, pytorchs)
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
        &|model: &gpt::Gpt, seed, at| model.loss(tokens(seed, at)),
        [0.000896, 0.00712],
    )
}

fn so_is_the_encoder() -> Result<()> {
    check(
        |at| encoder::Encoder::new([2048, 128, 4, 4], 0.0, at),
        &|model: &encoder::Encoder, seed, at| model.loss(tokens(seed, at)),
        [0.000605, 0.00517],
    )
}

/// A ReLU whose input is 0 but for rounding may go either way. Among millions some do, which takes
/// PyTorch's own `f32` gradients up to 1e-2 from its `f64` ones. With small pictures, most seeds have none.
fn so_is_resnet() -> Result<()> {
    let new = |at: &Device| resnet::ResNet::new(32, [1; 4], at);
    let errors =
        errors_in_f32(new, &|model, seed, at| model.loss(pictures([4, 3, 40, 40], seed, at)))?;
    assert!(errors.iter().any(|&error| error <= 1e-4) && errors.iter().all(|&error| error <= 2e-2));
    assert_rounds_no_more(
        new,
        &|model, seed, at| model.loss(pictures([16, 3, 96, 96], seed, at)),
        [0.115, 0.311],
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
    check(|at| unet::Unet::new(32, at), &loss, [0.00372, 0.0297])
}
