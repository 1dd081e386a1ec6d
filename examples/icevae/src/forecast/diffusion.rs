//! Diffusion over how the latents will change from the last known date.
//!
//! At the noise level `a`, a change `x` and noise `e` mix to `x·cos a + e·sin a`, and the network predicts
//! the velocity `e·cos a − x·sin a`.

use std::f32::consts::FRAC_PI_2;

use burn::prelude::*;
use burn::tensor::{DType, TensorData};
use nilas_trainer::prelude::{Seed, loss};

use super::design::Design;
use super::network::{Network, Shape};

/// The latents that it is shown: those of the last known dates.
pub const KNOWN_LATENTS: usize = 2;
const OCTAVES: usize = 6;
const BLOCKS: usize = 4;
/// The noise levels at which it trains on each window. They cost little beside the regression.
const DRAWS: usize = 8;

/// All latents here have their dates joined to their channels, and are near 1 in size.
#[derive(Module, Debug)]
pub struct Denoiser {
    network: Network,
    changes: usize,
}

impl Denoiser {
    pub fn new(design: &Design, z_dim: usize, device: &Device) -> Self {
        let changes = z_dim * design.pred_length;
        let shape = Shape {
            inputs: changes + z_dim * KNOWN_LATENTS.min(design.input_length),
            outputs: changes + 1,
            phases: OCTAVES + 1,
            width: design.denoiser_width,
            blocks: BLOCKS,
        };
        Self { network: shape.init(device), changes }
    }

    fn velocity(
        &self,
        noisy: Tensor<4>,
        known: Tensor<4>,
        angle: Tensor<1>,
        season: Tensor<1>,
    ) -> Tensor<4> {
        let phases =
            (0..OCTAVES).map(|octave| angle.clone() * (1 << octave) as f32).chain([season]);
        let planes = Tensor::cat(vec![noisy.clone(), known], 1);
        let output = self.network.forward(planes, Tensor::stack(phases.collect(), 1));
        // Where nothing changes, as on land, the velocity is a multiple of the input. The gain gives that
        // without passing every channel of the noise through the network.
        let gain = output.clone().narrow(1, self.changes, 1);
        output.narrow(1, 0, self.changes) + noisy * gain
    }

    pub fn loss(
        &self,
        known: Tensor<4>,
        change: Tensor<4>,
        season: Tensor<1>,
        seed: Seed,
    ) -> Tensor<1> {
        let (device, mut rng) = (change.device(), seed.rng());
        let change = change.repeat_dim(0, DRAWS);
        let [count, ..] = change.dims();
        let noise = rng.normal_tensor(change.dims(), &device);
        // Evenly spaced levels give a steadier gradient than independent ones.
        let offset = rng.uniform();
        let angles = (0..count).map(|draw| FRAC_PI_2 * (draw as f32 + offset) / count as f32);
        let angle = Tensor::<1>::from_data(
            TensorData::new(angles.collect(), [count]),
            (&device, DType::F32),
        );
        let [cos, sin] =
            [angle.clone().cos(), angle.clone().sin()].map(|part| part.reshape([count, 1, 1, 1]));
        let noisy = change.clone() * cos.clone() + noise.clone() * sin.clone();
        let velocity =
            self.velocity(noisy, known.repeat_dim(0, DRAWS), angle, season.repeat_dim(0, DRAWS));
        loss::mse(velocity, noise * cos - change * sin)
    }

    /// A change for each seed, by DDIM, from one window.
    pub fn sample(
        &self,
        known: Tensor<4>,
        season: Tensor<1>,
        seeds: &[Seed],
        steps: u16,
    ) -> Tensor<4> {
        let [.., rows, columns] = known.dims();
        let draw = |seed: &Seed| {
            seed.rng().normal_tensor([1, self.changes, rows, columns], &known.device())
        };
        let noise = Tensor::cat(seeds.iter().map(draw).collect(), 0);
        let (known, season) = (known.repeat_dim(0, seeds.len()), season.repeat_dim(0, seeds.len()));
        let stride = FRAC_PI_2 / f32::from(steps);
        (1..=steps).rev().fold(noise, |x, step| {
            let angle = season.zeros_like() + stride * f32::from(step);
            x.clone() * stride.cos()
                - self.velocity(x, known.clone(), angle, season.clone()) * stride.sin()
        })
    }
}
