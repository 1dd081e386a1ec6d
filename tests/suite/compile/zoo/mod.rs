//! The benchmark's models, in their small sizes, against the CPU and against PyTorch's rounding.

#[path = "../../../bench/zoo/changing.rs"]
mod changing;
mod changing_steps;
#[allow(dead_code)] // Only the mixture of experts is tested here.
#[path = "../../../bench/zoo/decoder.rs"]
mod decoder;
#[path = "../../../bench/zoo/encoder.rs"]
mod encoder;
#[path = "../../../bench/zoo/gpt.rs"]
mod gpt;
#[path = "../../../bench/zoo/layers.rs"]
mod layers;
#[path = "../../../bench/zoo/stock.rs"]
mod nn;
#[path = "../../../bench/zoo/resnet.rs"]
mod resnet;
#[path = "../../../bench/zoo/task.rs"]
mod task;
#[path = "../../../bench/zoo/unet.rs"]
mod unet;

use burn::prelude::*;
use nilas_core::{Seed, Weights, gpu};
use nilas_precision::PrecisionMode;
use nilas_tests::{Need, Result, Suite};

use self::{encoder::Encoder, gpt::Gpt, resnet::ResNet, unet::Unet};
use super::layers::{errors, gradients, without_tf32};
use crate::support::relative_error;

pub fn register(suite: &mut Suite) {
    changing_steps::register(suite);
    suite.test_with(&[Need::Gpu], in_f32_the_smooth_models_match_the_cpu);
    suite.test_with(&[Need::Gpu], in_f32_resnet_matches_the_cpu_where_no_relu_turns);
    suite.test_with(&[Need::Gpu], encoder_and_unet_round_no_more_than_pytorch);
    suite.test_with(&[Need::Gpu], gpt_and_resnet_round_no_more_than_pytorch);
}

const SEEDS: u64 = 4;
/// As many as PyTorch had.
const HALF_SEEDS: usize = 32;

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

/// The whole gradient's error, over the seeds.
#[derive(Clone, Copy, Debug)]
struct Spread {
    mean: f64,
    deviation: f64,
}

impl Spread {
    fn of(errors: Vec<f64>) -> Self {
        let errors = ndarray::Array1::from(errors);
        Self { mean: errors.mean().unwrap_or(f64::NAN), deviation: errors.std(1.0) }
    }

    /// The two sides draw their own weights and batches, so equal means would differ by chance. This
    /// allows two standard errors of the difference.
    fn is_no_more_than(self, other: Self) -> bool {
        let standard_error = self.deviation.hypot(other.deviation) / (HALF_SEEDS as f64).sqrt();
        self.mean <= other.mean + 2.0 * standard_error
    }
}

/// In `f16` and in `bf16`.
fn errors_in_half<M: Module>(new: fn(&Device) -> M, loss: Loss<M>) -> Result<[Spread; 2]> {
    without_tf32();
    let device = gpu::open(0)?.autodiff();
    let mut errors = [Vec::new(), Vec::new()];
    for seed in 0..HALF_SEEDS as u64 {
        let whole = |mode| -> Result<Vec<f32>> {
            let all = gradients_of((new, loss), seed, mode, &device)?;
            Ok(all[1..].iter().flatten().map(|&value| value as f32).collect())
        };
        let exact = whole(PrecisionMode::F32)?;
        let modes = [PrecisionMode::F16Mixed, PrecisionMode::Bf16Mixed];
        for (errors, mode) in errors.iter_mut().zip(modes) {
            errors.push(relative_error(&whole(mode)?, &exact));
        }
    }
    Ok(errors.map(Spread::of))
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
    (seed.rng().normal_tensor(dims, device), Tensor::arange(0..dims[0] as i64, device))
}

fn small_gpt(device: &Device) -> Gpt {
    Gpt::new([2048, 128, 128, 4], device)
}

fn small_encoder(device: &Device) -> Encoder {
    Encoder::new([2048, 128, 4, 4], 0.0, device)
}

fn small_resnet(device: &Device) -> ResNet {
    ResNet::new(32, [1; 4], device)
}

fn small_unet(device: &Device) -> Unet {
    Unet::new(32, device)
}

fn gpt_loss(model: &Gpt, seed: Seed, device: &Device) -> Tensor<1> {
    model.loss(tokens(seed, device))
}

fn encoder_loss(model: &Encoder, seed: Seed, device: &Device) -> Tensor<1> {
    model.loss(tokens(seed, device))
}

fn unet_loss(model: &Unet, seed: Seed, device: &Device) -> Tensor<1> {
    const DIMS: [usize; 4] = [4, 4, 32, 32];
    let noise = seed.derive("noise", 0).rng().normal_tensor(DIMS, device);
    model.denoising_loss(pictures(DIMS, seed, device), noise)
}

fn in_f32_the_smooth_models_match_the_cpu() -> Result<()> {
    let errors = [
        errors_in_f32(small_gpt, &gpt_loss)?,
        errors_in_f32(small_encoder, &encoder_loss)?,
        errors_in_f32(small_unet, &unet_loss)?,
    ];
    assert!(errors.iter().flatten().all(|&error| error <= 1e-4));
    Ok(())
}

/// A ReLU whose input is 0 but for rounding may go either way. Among millions some do, which takes
/// PyTorch's own `f32` gradients up to 1e-2 from its `f64` ones. With small pictures, most seeds have none.
fn in_f32_resnet_matches_the_cpu_where_no_relu_turns() -> Result<()> {
    let loss = |model: &ResNet, seed, at: &Device| model.loss(pictures([4, 3, 40, 40], seed, at));
    let errors = errors_in_f32(small_resnet, &loss)?;
    assert!(errors.iter().any(|&error| error <= 1e-4) && errors.iter().all(|&error| error <= 2e-2));
    Ok(())
}

fn encoder_and_unet_round_no_more_than_pytorch() -> Result<()> {
    assert_no_more_than_pytorch([
        (
            "encoder",
            errors_in_half(small_encoder, &encoder_loss)?,
            [(6.28e-4, 8.6e-5), (5.08e-3, 7.7e-4)],
        ),
        ("unet", errors_in_half(small_unet, &unet_loss)?, [(3.89e-3, 2.4e-4), (0.0309, 0.0017)]),
    ])
}

fn gpt_and_resnet_round_no_more_than_pytorch() -> Result<()> {
    let resnet_loss =
        |model: &ResNet, seed, at: &Device| model.loss(pictures([16, 3, 96, 96], seed, at));
    assert_no_more_than_pytorch([
        ("gpt", errors_in_half(small_gpt, &gpt_loss)?, [(8.89e-4, 5.8e-5), (7.07e-3, 4.1e-4)]),
        ("resnet", errors_in_half(small_resnet, &resnet_loss)?, [(0.112, 0.0036), (0.313, 0.0047)]),
    ])
}

/// A model's name, our errors, and PyTorch's means and deviations from `peers/measure_zoo_rounding.py`.
type Comparison = (&'static str, [Spread; 2], [(f64, f64); 2]);

fn assert_no_more_than_pytorch(rows: [Comparison; 2]) -> Result<()> {
    let mut holds = true;
    for (name, ours, pytorchs) in rows {
        for (ours, (mean, deviation)) in ours.into_iter().zip(pytorchs) {
            let pytorchs = Spread { mean, deviation };
            println!("{name}: {ours:.6?}, and PyTorch {pytorchs:?}");
            holds &= ours.is_no_more_than(pytorchs);
        }
    }
    assert!(holds);
    Ok(())
}
